"""Time the text classifier's graphed step against a cuDNN LSTM's, on the same batches.

    python scripts/time_text_classifier.py aclImdb

Both have the same embedding, pooling, head, optimiser and number of recurrent parameters. The LSTM
has no dropout and reads the padding, which only makes it faster, and its best precision counts.
"""

import sys
import time
from itertools import islice, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.data.text.labelled import LabelledTextData
from zoo.models.qrnn_classifier import QRNNClassifier
from zoo.schema import our_config
from zoo.training.distributed import Ranks
from zoo.training.optimizer import build_optimizer
from zoo.training.recipe import Optim, Recipe
from zoo.training.step import TrainStep

BATCHES = 50
LSTM_WIDTH = 112


class LSTMClassifier(nn.Module):
    def __init__(self, words: int, embedding: int, layers: int, classes: int) -> None:
        super().__init__()
        self.encoder = nn.Embedding(words, embedding)
        self.rnn = nn.LSTM(embedding, LSTM_WIDTH, layers, bidirectional=True)
        self.head = nn.Linear(6 * LSTM_WIDTH, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        x, _ = self.rnn(self.encoder(tokens.T.clamp(min=0)))
        return self.head(torch.cat([x.mean(0), x.max(0).values, x[-1]], 1))


def milliseconds(model: nn.Module, batches: list, dtype: torch.dtype) -> float:
    """The mean of a step in the fastest pass, after three that warm up and capture."""

    def loss(tokens: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        value = F.cross_entropy(model(tokens).float(), labels)
        return value, {"loss": value}

    recipe = Recipe(Optim("adamw", lr=1e-3), dtype=dtype, cuda_graph=True, clip=1.0)
    optimizer = build_optimizer(list(model.cuda().parameters()), (), recipe.optim)
    step, ends = TrainStep(loss, optimizer, recipe, Ranks()), []
    for _ in range(6):
        for batch in batches:
            step(batch, update=True)
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    assert step.graph_count == len({tokens.shape for tokens, _ in batches})
    return 1000 * min(end - start for start, end in pairwise(ends[2:])) / len(batches)


def main(root: str) -> None:
    options = our_config("for_task/text_classification")["model"]
    options = {key: value for key, value in options.items() if value is not None}
    data = LabelledTextData(root=root, max_tokens=options["max_tokens"])
    batches = [(x.cuda(), y.cuda()) for x, y in islice(data.train_dataloader(), BATCHES)]
    words, classes = len(data.vocabulary), len(data.classes)
    ours = QRNNClassifier(classes, vocabulary_size=words, **options)
    contenders: list[tuple[nn.Module, torch.dtype]] = [(ours, torch.bfloat16)]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        peer = LSTMClassifier(words, options["embedding_size"], options["num_layers"], classes)
        contenders.append((peer, dtype))
    for model, dtype in contenders:
        count = sum(parameter.numel() for parameter in model.parameters())
        taken = milliseconds(model, batches, dtype)
        print(f"{type(model).__name__}, {count:,} parameters, {dtype}: {taken:.3f} ms", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
