"""The `model.*` keys of our own models. Each model says which of them it takes."""

from dataclasses import dataclass
from typing import Annotated, Literal

from zoo.schema import Count, Range, Share
from zoo.training.settings import Amount


@dataclass
class Options:
    num_classes: Count
    dropout: Share
    stem: Literal["imagenet", "small"]
    # GoogLeNet
    aux_logits: bool
    transform_input: bool
    dropout_aux: Share
    # The ShuffleNets
    groups: Count
    width: Annotated[float, Range(above=0)]
    # The QRNN
    embedding_size: Count
    hidden_size: Count
    num_layers: Count
    window: Count
    pooling: Literal["f", "fo", "ifo"]
    tied: bool
    zoneout: Share
    word_dropout: Share
    input_dropout: Share
    hidden_dropout: Share
    output_dropout: Share
    weight_dropout: Share
    activation_penalty: Amount
    slowness_penalty: Amount
