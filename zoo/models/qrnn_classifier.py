"""A QRNN that classifies texts (Bradbury et al., 2016), with the pooling of ULMFiT."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import UserError
from zoo.layers.projection import fit_width
from zoo.layers.qrnn import QRNNLayer, check_rates
from zoo.models.qrnn import check_sizes
from zoo.ops.sequence.embed_tokens import embed_tokens
from zoo.ops.sequence.hashed_mask import draw_seeds
from zoo.ops.sequence.scan import widen

#: Fills a row of tokens from the end of its text on.
PADDING = -1
# Each pooled vector gets this length, so that one rate suits the head whatever the layers' scale.
_POOLED_NORM = 4.0


class QRNNClassifier(nn.Module):
    """An embedding, QRNN layers, and a head on the last layer's mean, maximum and final cell.

    `encoder` and `rnns` are those of the language model with the same options.

    Args:
        window: The first layer's. The others see one step.
        tied: Make the last layer as wide as the embedding, as a tied language model's is.
        bidirectional: Give each layer a second direction of the same size.
        max_tokens: Of a longer text, `transform` keeps the start and the end.
        word_dropout: Drops whole rows of the embedding.
        input_dropout, hidden_dropout: Each has one mask for all steps.
        output_dropout: Drops pooled features.
    """

    #: From texts to padded tokens. It comes with the vocabulary of trained weights.
    transform: Callable[[Sequence[str]], Tensor] | None = None

    def __init__(
        self,
        num_classes: int = 2,
        *,
        vocabulary_size: int = 16_000,
        embedding_size: int = 128,
        hidden_size: int = 128,
        num_layers: int = 2,
        window: int = 3,
        pooling: str = "fo",
        tied: bool = False,
        bidirectional: bool = False,
        max_tokens: int = 1024,
        zoneout: float = 0.0,
        word_dropout: float = 0.0,
        input_dropout: float = 0.0,
        hidden_dropout: float = 0.0,
        output_dropout: float = 0.0,
        weight_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_sizes(
            vocabulary_size=vocabulary_size,
            embedding_size=embedding_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            window=window,
            max_tokens=max_tokens,
        )
        check_rates(
            word_dropout=word_dropout,
            input_dropout=input_dropout,
            hidden_dropout=hidden_dropout,
            output_dropout=output_dropout,
        )
        self.max_tokens = max_tokens
        self.embedding_dropouts = word_dropout, input_dropout
        self.hidden_dropouts = [hidden_dropout] * (num_layers - 1) + [0.0]

        directions = 2 if bidirectional else 1
        outputs = [hidden_size] * (num_layers - 1) + [embedding_size if tied else hidden_size]
        inputs = [embedding_size] + [directions * width for width in outputs[:-1]]

        def stack(reverse: bool) -> nn.ModuleList:
            return nn.ModuleList(
                QRNNLayer(
                    *widths,
                    window=1 if depth else window,
                    pooling=pooling,
                    reverse=reverse,
                    zoneout=zoneout,
                    weight_dropout=weight_dropout,
                )
                for depth, widths in enumerate(zip(inputs, outputs, strict=True))
            )

        self.encoder = nn.Embedding(vocabulary_size, embedding_size)
        self.rnns = stack(reverse=False)
        self.reverse_rnns = stack(reverse=True) if bidirectional else nn.ModuleList()
        self.dropout = nn.Dropout(output_dropout)
        self.head = nn.Linear(3 * directions * outputs[-1], num_classes)
        nn.init.uniform_(self.encoder.weight, -0.1, 0.1)
        nn.init.zeros_(self.head.bias)

    def forward(self, texts: Tensor | Sequence[str]) -> Tensor:
        """The (B, classes) logits of B strings, or of (B, T) tokens that end in `PADDING`."""
        tokens = (texts if isinstance(texts, Tensor) else self._tokens(texts)).T.contiguous()
        live = tokens != PADDING
        lengths = live.sum(0)
        seeds: Any = [None] * (4 * len(self.rnns) + 1)
        seeds = iter(draw_seeds(tokens.device, len(seeds)) if self.training else seeds)

        # Any token can fill in. If all were the same, one block would have to sum their gradients.
        fillers = torch.arange(tokens.numel(), device=tokens.device) % len(self.encoder.weight)
        tokens = tokens.where(live, fillers.view_as(tokens))
        x = embed_tokens(self.encoder.weight, tokens, *self.embedding_dropouts, next(seeds))
        if self.reverse_rnns:  # Their window looks ahead, into the padding.
            x = x * live[..., None]

        for depth, dropout in enumerate(self.hidden_dropouts):
            outputs, cells = [], []
            for stack in filter(len, (self.rnns, self.reverse_rnns)):
                layer, own = cast(QRNNLayer, stack[depth]), (next(seeds), next(seeds))
                output, cell, _ = layer.advance(x, None, None, lengths, dropout, own)
                outputs.append(output)
                cells.append(cell)
            x = outputs[0]
            if self.reverse_rnns:
                x = torch.cat([fit_width(output, layer.hidden_size) for output in outputs], 2)

        # The outputs are zero in the padding, which changes neither a sum nor a maximum above zero.
        final = torch.cat(cells, 1)
        x = fit_width(x, final.shape[1])
        mean = x.sum(0, dtype=final.dtype) / lengths.clamp(min=1)[:, None]
        pooled = torch.stack([mean, widen(x.max(0).values).relu(), final], 1)
        return self.head(self.dropout(_POOLED_NORM * F.normalize(pooled, dim=2).flatten(1)))

    def _tokens(self, texts: Sequence[str]) -> Tensor:
        if self.transform is None:
            raise UserError("This model has no vocabulary. Give it tokens, or use zoo.load.")
        return self.transform(texts).to(self.head.weight.device)
