"""The QRNN language model of "Regularizing and Optimizing LSTM Language Models" (Merity et al.)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from zoo.errors import UserError
from zoo.layers.projection import fit_width, project
from zoo.layers.qrnn import QRNNLayer, check_rates
from zoo.ops.sequence.embed_tokens import embed_tied, embed_tokens
from zoo.ops.sequence.hashed_mask import draw_seeds
from zoo.ops.sequence.penalised_dropout import penalised_dropout
from zoo.ops.sequence.scan import widen
from zoo.ops.sequence.token_loss import token_loss

# The options that a set of weights leaves no choice in.
SHAPE_OPTIONS = ("embedding_size", "hidden_size", "num_layers", "window", "pooling", "tied")


class Scored(NamedTuple):
    """A batch's (T, B) cross-entropies, its activation penalties, and the state after it."""

    losses: Tensor
    penalty: Tensor
    state: list[Tensor]


class QRNNLanguageModel(nn.Module):
    """Embedding, QRNN layers and a decoder. The defaults are the Penn Treebank recipe.

    The state is explicit and flat: each layer's (B, H) cell, then the first layer's last
    `window - 1` inputs if it has a window. It comes back detached, ready for the next batch.

    Args:
        num_classes: The size of the vocabulary.
        window: The first layer's. The others see one step.
        tied: Share the embedding with the decoder, which makes the last layer as wide as it.
        word_dropout: Drops whole rows of the embedding.
        input_dropout, hidden_dropout, output_dropout: Each has one mask for all steps.
        activation_penalty: The weight on the mean square of the dropped output.
        slowness_penalty: The weight on the mean square of the output's change per step.
    """

    def __init__(
        self,
        num_classes: int = 10_000,
        *,
        embedding_size: int = 400,
        hidden_size: int = 1550,
        num_layers: int = 4,
        window: int = 2,
        pooling: str = "fo",
        tied: bool = True,
        zoneout: float = 0.0,
        word_dropout: float = 0.1,
        input_dropout: float = 0.4,
        hidden_dropout: float = 0.3,
        output_dropout: float = 0.4,
        weight_dropout: float = 0.1,
        activation_penalty: float = 2.0,
        slowness_penalty: float = 1.0,
    ) -> None:
        super().__init__()
        check_sizes(
            num_classes=num_classes,
            embedding_size=embedding_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            window=window,
        )
        check_rates(
            word_dropout=word_dropout,
            input_dropout=input_dropout,
            hidden_dropout=hidden_dropout,
            output_dropout=output_dropout,
        )
        self.word_dropout = word_dropout
        self.input_dropout = input_dropout
        self.hidden_dropouts = [hidden_dropout] * (num_layers - 1) + [0.0]
        self.output_dropout = output_dropout
        self.activation_penalty = activation_penalty
        self.slowness_penalty = slowness_penalty

        widths = [embedding_size] + [hidden_size] * num_layers
        if tied:
            widths[-1] = embedding_size
        self.encoder = nn.Embedding(num_classes, embedding_size)
        self.rnns = nn.ModuleList(
            QRNNLayer(
                width_in,
                width_out,
                window=1 if depth else window,
                pooling=pooling,
                zoneout=zoneout,
                weight_dropout=weight_dropout,
            )
            for depth, (width_in, width_out) in enumerate(pairwise(widths))
        )
        self.decoder = nn.Linear(widths[-1], num_classes)
        if tied:
            self.decoder.weight = self.encoder.weight
        nn.init.uniform_(self.encoder.weight, -0.1, 0.1)
        nn.init.uniform_(self.decoder.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def initial_state(self, batch: int) -> list[Tensor]:
        """The state at the start of a text: zeros, in fp32."""
        layers = cast(Sequence[QRNNLayer], self.rnns)
        shapes: list[tuple[int, ...]] = [(batch, layer.hidden_size) for layer in layers]
        if layers[0].window > 1:
            shapes.append((layers[0].window - 1, batch, layers[0].input_size))
        return [widen(self.decoder.bias.new_zeros(shape)) for shape in shapes]

    def forward(
        self, tokens: Tensor, state: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the (T, B, vocabulary) logits that follow the (T, B) `tokens`, and the state."""
        logits, _, state = self._run(tokens, state)
        return fit_width(logits, self.decoder.out_features), state

    def score(
        self, tokens: Tensor, targets: Tensor, state: Sequence[Tensor] | None = None
    ) -> Scored:
        """Score `targets`, the tokens that follow `tokens`. A target of -1 has no loss.

        The training loss is `losses.mean() + penalty`. The penalty is zero in evaluation.
        """
        logits, penalty, state = self._run(tokens, state)
        losses = token_loss(logits.flatten(0, 1), targets.flatten(), self.decoder.out_features)
        return Scored(losses.view(targets.shape), penalty, state)

    def _run(
        self, tokens: Tensor, state: Sequence[Tensor] | None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The logits with the padding of `project`, the penalty, and the new state."""
        layers = cast(Sequence[QRNNLayer], self.rnns)
        count = 2 * len(layers) + 2
        seeds: Any = draw_seeds(tokens.device, count) if self.training else [None] * count
        rates = self.word_dropout, self.input_dropout
        if (weight := self.decoder.weight) is self.encoder.weight:
            x, weight = embed_tied(weight, tokens, *rates, seeds[-2])
        else:
            x = embed_tokens(self.encoder.weight, tokens, *rates, seeds[-2])
        given: Any = [None] * (len(layers) + 1) if state is None else state
        cells, pasts = [], []
        for depth, layer in enumerate(layers):
            past = given[len(layers)] if layer.window > 1 else None
            dropout, own = self.hidden_dropouts[depth], seeds[2 * depth : 2 * depth + 2]
            x, cell, past = layer.advance(x, given[depth], past, None, dropout, own)
            cells.append(cell.detach())
            if past is not None:
                pasts.append(widen(past.detach()))

        x = fit_width(x, self.decoder.in_features)
        if self.training:
            weights = self.activation_penalty, self.slowness_penalty
            x, penalty = penalised_dropout(x, seeds[-1], self.output_dropout, *weights)
        else:
            penalty = cells[0].new_zeros(())
        return project(x, self.decoder, weight=weight), penalty, cells + pasts


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise UserError(f"A QRNN's sizes are whole numbers above 0, and {name} is {size}.")
