"""Language modelling by truncated backpropagation through time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zoo.models.qrnn import QRNNLanguageModel
from zoo.ops.sequence.token_loss import NO_TARGET
from zoo.tasks.generation import continue_text
from zoo.training.recipe import Recipe
from zoo.training.task import Task
from zoo.weights.vocabulary import Vocabulary

_SAMPLE_TOKENS = {"chars": 120, "words": 40, "subwords": 50}


class LanguageTask(Task):
    """Trains on batches that continue each other, and carries the model's state between them."""

    model: QRNNLanguageModel
    unit = "tokens"
    monitor = "val/perplexity"

    def __init__(
        self, model: nn.Module, recipe: Recipe, vocabulary: Vocabulary, batch_size: int
    ) -> None:
        super().__init__(model, recipe)
        self._vocabulary = vocabulary
        self._batch_size = batch_size
        self._carried: list[Tensor] = []
        self._evaluation_state: list[Tensor] | None = None
        self._sample = ""

    def begin(self) -> None:
        self._carried = self.model.initial_state(self._batch_size)

    def carried(self) -> list[Tensor]:
        return self._carried

    def loss(self, *batch: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
        tokens, targets = batch
        # Backward needs the old state after it has been overwritten.
        state = [torch.empty_like(tensor) for tensor in self._carried]
        torch._foreach_copy_(state, self._carried)
        scored = self.model.score(tokens, targets, state)
        torch._foreach_copy_(self._carried, scored.state)
        loss = scored.losses.mean()
        return loss + scored.penalty, {"loss": loss, "penalty": scored.penalty}

    def score(self, *batch: Tensor) -> Mapping[str, Tensor | float]:
        tokens, targets = batch
        losses, _, self._evaluation_state = self.model.score(
            tokens, targets, self._evaluation_state
        )
        unknown = self._vocabulary.unknown
        return {
            "loss": losses.sum(dtype=torch.float64),
            "count": (targets != NO_TARGET).sum(),
            "unknown": 0 if unknown is None else (targets == unknown).sum(),
        }

    def summarise(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        metrics = {"perplexity": (sums["loss"] / sums["count"]).exp().item()}
        # Unknown tokens are easy to predict, so a large share of them flatters the perplexity.
        share = float(sums["unknown"] / sums["count"])
        return metrics | ({"unknown_share": share} if share else {})

    def describe(self) -> dict[str, Any]:
        return {"vocabulary": self._vocabulary.to_dict()}

    def texts(self) -> dict[str, str]:
        return {"val/sample": self._sample}

    def start_evaluation(self) -> None:
        super().start_evaluation()
        self._evaluation_state = None

    def on_validation_epoch_end(self) -> None:
        # First, while the averaged weights are still in the model.
        if self.fitting and self.ranks.rank == 0:
            with self.precision():
                length = _SAMPLE_TOKENS[self._vocabulary.unit]
                self._sample = continue_text(self.model, self._vocabulary, "", length)
        super().on_validation_epoch_end()
