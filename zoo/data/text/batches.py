"""Labelled texts as batches of (padded tokens, labels), in few lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from zoo.data.images.pipeline.transfer import upload
from zoo.data.randomness import derive, uniform
from zoo.weights.transform import pad_tokens

#: A training batch is padded to one of these, and each that occurs has its own CUDA graph.
LENGTHS = np.array([16, *(step << power for power in range(4, 30) for step in (2, 3))])
# The steps of each length that run before its graph is captured.
_WARM_UP = 2


@dataclass
class TrainingBatches:
    """Texts of a like length together, in an order that depends only on the seed and the epoch.

    The ranks' batches, joined, are those of one process with `world_size` times the batch size.
    What does not fill a last batch sits the epoch out.
    """

    tokens: Sequence[np.ndarray]
    labels: np.ndarray
    batch_size: int
    seed: int
    device: torch.device
    rank: int = 0
    world_size: int = 1
    epoch: int = 0
    first_batch: int = 0

    def __post_init__(self) -> None:
        self.batch_size = min(self.batch_size, max(len(self.labels) // self.world_size, 1))
        self._lengths = LENGTHS[LENGTHS.searchsorted(list(map(len, self.tokens)))]

    def __len__(self) -> int:
        return max(len(self.labels) // (self.batch_size * self.world_size), 1)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for joined in self._batches()[self.first_batch :]:
            rows, length = joined[self.rank :: self.world_size], self._lengths[joined].max()
            tokens = pad_tokens([self.tokens[row] for row in rows], length)
            yield upload(tokens, self.device), upload(self.labels[rows], self.device)

    def _batches(self) -> np.ndarray:
        draws, turns = uniform(derive(self.seed, self.epoch), np.arange(len(self.labels)), 2)
        size = self.batch_size * self.world_size
        rows = np.resize(draws.argsort(kind="stable"), len(self) * size)
        batches = rows[self._lengths[rows].argsort(kind="stable")].reshape(len(self), size)
        turns = turns[: len(self)]
        if not self.epoch:
            # A length that first came late would have all the graphs captured again.
            lengths = self._lengths[batches[:, -1]]
            turns -= np.arange(len(self)) - lengths.searchsorted(lengths) < _WARM_UP
        return batches[turns.argsort(kind="stable")]


@dataclass
class EvaluationBatches:
    """Every text once, on exactly one rank. `served` lists the texts of each batch so far."""

    tokens: Sequence[np.ndarray]
    labels: np.ndarray
    batch_size: int
    device: torch.device
    rank: int = 0
    world_size: int = 1
    served: list[np.ndarray] = field(default_factory=list)

    def __len__(self) -> int:
        return -(-len(range(self.rank, len(self.tokens), self.world_size)) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = np.argsort(list(map(len, self.tokens)), kind="stable")[self.rank :: self.world_size]
        self.served = []
        for start in range(0, len(order), self.batch_size):
            self.served.append(rows := order[start : start + self.batch_size])
            tokens = pad_tokens([self.tokens[row] for row in rows])
            yield upload(tokens, self.device), upload(self.labels[rows], self.device)
