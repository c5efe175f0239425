"""Token arrays as time-major batches of (tokens, the tokens that follow)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zoo.data.randomness import derive, uniform
from zoo.ops.sequence.token_loss import NO_TARGET
from zoo.weights.vocabulary import Vocabulary

Batch = tuple[Tensor, Tensor]

_UPLOAD_TOKENS = 1 << 20
_EVALUATION_LOGITS = 1 << 25


@dataclass
class TrainingStreams:
    """The text cut into `world_size * batch_size` stretches, of which each rank reads its own.

    Each column of a batch continues the same column of the batch before. Every epoch starts
    at another offset, so that the cuts between batches, and the few tokens left over, move.
    `stand_ins` gives for each id the one that replaces it in half of the epochs.
    """

    ids: np.ndarray
    batch_size: int
    steps: int
    device: torch.device
    rank: int = 0
    world_size: int = 1
    epoch: int = 0
    first_batch: int = 0
    stand_ins: np.ndarray | None = None

    def __len__(self) -> int:
        return self._stretch // self.steps

    def __iter__(self) -> Iterator[Batch]:
        offset = np.random.default_rng(self.epoch).integers(self._stretch % self.steps + 1)
        columns = self.rank * self.batch_size + np.arange(self.batch_size)
        starts = columns * self._stretch + offset
        # Many batches go to the device at once, which leaves a step nothing to do but slice.
        per_upload = max(1, _UPLOAD_TOKENS // (self.steps * self.batch_size))
        for first in range(self.first_batch, len(self), per_upload):
            last = min(first + per_upload, len(self))
            rows = np.arange(first * self.steps, last * self.steps + 1)
            block = _upload(self._take(rows[:, None] + starts), self.device)
            yield from zip(block[:-1].split(self.steps), block[1:].split(self.steps), strict=True)

    def _take(self, places: np.ndarray) -> np.ndarray:
        ids = self.ids[places]
        if self.stand_ins is None:
            return ids
        others = self.stand_ins[ids]
        rare = others != ids
        rare[rare] = uniform(derive(self.epoch, "unknown"), places[rare], 1)[0] < 0.5
        return np.where(rare, others, ids)

    @property
    def _stretch(self) -> int:
        return max(len(self.ids) - 1, 0) // (self.batch_size * self.world_size)


@dataclass
class EvaluationStream:
    """A split as one unbroken column, in which every token is a target exactly once.

    Those that are `left_out` are read, but have no target.
    """

    ids: np.ndarray
    vocabulary: Vocabulary
    device: torch.device
    left_out: np.ndarray | None = None

    def __len__(self) -> int:
        return -(-len(self.ids) // self._steps)

    def __iter__(self) -> Iterator[Batch]:
        previous = self.vocabulary.start
        for start in range(0, len(self.ids), self._steps):
            targets = self.ids[start : start + self._steps]
            pair = np.stack([np.append(previous, targets[:-1]), targets]).astype(np.int64)
            if self.left_out is not None:
                pair[1, self.left_out[start : start + self._steps]] = NO_TARGET
            inputs, scored = _upload(pair[..., None], self.device)
            yield inputs, scored
            previous = targets[-1]

    @property
    def _steps(self) -> int:
        return min(max(_EVALUATION_LOGITS // len(self.vocabulary), 64), 4096)


def _upload(ids: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(ids.astype(np.int64)).to(device)
