"""Small calls of the ops behind the QRNN."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.sequence.embed_tokens import embed_tied, embed_tokens
from zoo.ops.sequence.forget_mult import forget_mult
from zoo.ops.sequence.pad_weight import pad_weight
from zoo.ops.sequence.padded_linear import padded_linear
from zoo.ops.sequence.penalised_dropout import penalised_dropout
from zoo.ops.sequence.qrnn_pool import GATE_COUNTS, qrnn_pool
from zoo.ops.sequence.token_loss import token_loss


def _seed() -> Tensor:
    return torch.randint(2**31, (1,))


def forget_mult_case(
    shape: tuple[int, int, int], top: float = 1.0, h0: bool = True, reverse: bool = False
) -> Case:
    """Gates are drawn below `top`. Only small ones remember long enough to show a wrong carry."""
    return Case(
        f"forget_mult {shape} gates<{top}{' h0' * h0}{' reverse' * reverse}",
        partial(forget_mult, reverse=reverse),
        lambda: (torch.rand(shape) * top, torch.randn(shape) + 0.5),
        lambda: [torch.randn(shape[1:])] if h0 else [],
    )


def qrnn_pool_case(
    shape: tuple[int, int, int],
    pooling: str = "fo",
    shift: float = 0.0,
    ragged: bool = False,
    seeded: bool = False,
    **options: Any,
) -> Case:
    """`shift` is added to F and I, and a negative one makes the cells remember."""
    steps, batch, width = shape
    count = GATE_COUNTS[pooling]

    def gates() -> list[Tensor]:
        values = torch.randn(steps, batch, count, width)
        values[:, :, 1::2] += shift
        return [values.flatten(2)]

    def call(gates: Tensor, c0: Tensor, lengths: Tensor, seed: Tensor) -> tuple[Tensor, Tensor]:
        return qrnn_pool(
            gates,
            c0,
            pooling=pooling,
            lengths=lengths if ragged else None,
            seed=seed if seeded else None,
            **options,
        )

    notes = [*options, *["ragged"] * ragged, *["seeded"] * seeded]
    return Case(
        " ".join([f"qrnn_pool {shape} {pooling}", *notes]),
        call,
        gates,
        lambda: [torch.randn(batch, width)],
        lambda: [torch.linspace(steps, 0, batch).long(), _seed()],
    )


def pad_weight_case(shape: tuple[int, int, int], rows: int, columns: int, dropout: float) -> Case:
    return Case(
        f"pad_weight {shape} to {rows}x{columns}",
        lambda weight, seed: pad_weight(weight, rows, columns, None, dropout, seed),
        lambda: [torch.randn(shape)],
        constants=lambda: [_seed()],
    )


def padded_linear_case() -> Case:
    def call(x: Tensor, weight: Tensor, bias: Tensor, seed: Tensor) -> Tensor:
        with torch.autocast(x.device.type, x.dtype, enabled=x.element_size() == 2):
            return padded_linear(x, weight, bias, 3, 8, 0.2, seed)

    return Case(
        "padded_linear",
        call,
        lambda: [torch.randn(7, 3, 16)],
        lambda: [torch.randn(15, 14), torch.randn(15)],
        lambda: [_seed()],
    )


def token_loss_case(rows: int, columns: int, classes: int) -> Case:
    return Case(
        f"token_loss {rows}x{columns} of {classes}",
        partial(token_loss, classes=classes),
        lambda: [3 * torch.randn(rows, columns)],
        constants=lambda: [torch.linspace(-1, classes - 1, rows).long()],
    )


def embed_tokens_case(words: int, width: int, steps: int, batch: int) -> Case:
    return Case(
        f"embed_tokens {steps}x{batch} of {words}x{width}",
        lambda weight, tokens, seed: embed_tokens(weight, tokens, 0.2, 0.3, seed),
        lambda: [torch.randn(words, width)],
        # A few words are frequent, as in a text.
        constants=lambda: [(words * torch.rand(steps, batch) ** 4).long(), _seed()],
    )


def embed_tied_case() -> Case:
    def call(weight: Tensor, tokens: Tensor, seed: Tensor) -> tuple[Tensor, Tensor]:
        out, shared = embed_tied(weight, tokens, 0.2, 0.3, seed)
        return out, 2 * shared

    return replace(embed_tokens_case(9, 21, 4, 3), name="embed_tokens tied", function=call)


def penalised_dropout_case(shape: tuple[int, int, int]) -> Case:
    # Weights this large make the penalties' gradients as large as the output's.
    weight = torch.Size(shape).numel() / 4
    return Case(
        f"penalised_dropout {shape}",
        partial(penalised_dropout, dropout=0.4, activation=weight, slowness=weight / 2),
        lambda: [torch.randn(shape)],
        constants=lambda: [_seed()],
    )


CASES = [
    forget_mult_case((70, 3, 12), top=0.05),
    forget_mult_case((37, 2, 58), h0=False, reverse=True),
    forget_mult_case((1, 5, 1)),
    qrnn_pool_case((70, 3, 12), shift=-3, seeded=True, zoneout=0.2, dropout=0.3),
    qrnn_pool_case((29, 4, 7), "f", ragged=True, zoneout=0.2),
    qrnn_pool_case((29, 4, 8), "ifo", shift=-1, ragged=True, reverse=True),
    pad_weight_case((3, 5, 550), 8, 552, dropout=0.1),
    pad_weight_case((1, 3, 7), 3, 8, dropout=0.0),
    padded_linear_case(),
    embed_tokens_case(9, 530, 4, 3),
    embed_tied_case(),
    penalised_dropout_case((9, 3, 13)),
    penalised_dropout_case((1, 2, 5)),
    token_loss_case(3, 2104, 2101),
    token_loss_case(4, 7, 7),
]
