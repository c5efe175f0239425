"""An embedding lookup with a language model's two input dropouts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels
from zoo.ops.runtime.binding import Kernel
from zoo.ops.sequence.hashed_mask import check_seed, keep_mask, rescale, threshold
from zoo.ops.sequence.scan import widen

_forward = Kernel("embed_tokens", "embed_tokens_forward")
_backward = Kernel("embed_tokens", "embed_tokens_backward")


def embed_tokens(
    weight: Tensor,
    tokens: Tensor,
    word_dropout: float = 0.0,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """`weight[tokens]` for a (V, E) weight and (T, B) int64 tokens, in autocast's dtype.

    With a `seed`, one int64 on the device, `word_dropout` drops whole rows of the weight, and
    `dropout` drops columns with one mask for all the steps of a sequence. The rest is rescaled.
    A token that is no row gives NaN on the kernel path, and an error in the reference.
    """
    return _embed(weight, tokens, (word_dropout, dropout), seed, shares=False)[0]


def embed_tied(
    weight: Tensor,
    tokens: Tensor,
    word_dropout: float = 0.0,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`embed_tokens`, and `weight` again for a decoder that shares it.

    The embedding's gradient is added to the decoder's in place, so nothing else may hold that one.
    """
    shares = weight.dtype == torch.float32 and not torch.compiler.is_compiling()
    return _embed(weight, tokens, (word_dropout, dropout), seed, shares)


def _embed(
    weight: Tensor, tokens: Tensor, rates: tuple[float, float], seed: Tensor | None, shares: bool
) -> tuple[Tensor, Tensor]:
    fits = (tokens.dim(), tokens.dtype, tokens.device) == (2, torch.int64, weight.device)
    if weight.dim() != 2 or not fits or tokens.numel() >= 2**30:
        raise ValueError(
            f"Need a matrix and under 2^30 int64 tokens of shape (steps, batch) on {weight.device},"
            f" got {tuple(weight.shape)} and {tuple(tokens.shape)} {tokens.dtype} on "
            f"{tokens.device}."
        )
    check_seed(seed, weight.device, *rates)
    rates = (0.0, 0.0) if seed is None else rates
    dtype = compute_dtype(weight)
    if not use_kernels(weight):
        return _reference(weight, tokens, seed, *rates).to(dtype), weight
    out, *shared = _EmbedTokens.apply(weight.float(), tokens, seed, rates, dtype, shares)
    return out, shared[0] if shares else weight


def _reference(
    weight: Tensor, tokens: Tensor, seed: Tensor | None, word_dropout: float, dropout: float
) -> Tensor:
    out = F.embedding(tokens, widen(weight))
    if seed is None:
        return out
    words = keep_mask(seed, 1, len(weight), word_dropout)[0, tokens, None]
    columns = keep_mask(seed + 1, tokens.shape[1], weight.shape[1], dropout)
    return out * (rescale(word_dropout) * rescale(dropout)) * (words & columns)


def _fields(
    weight: Tensor, tokens: Tensor, seed: Tensor | None, word_dropout: float, dropout: float
) -> dict[str, Any]:
    """The arguments that both kernels take."""
    return {
        "tokens": tokens,
        "seed": seed,
        "word_threshold": threshold(word_dropout),
        "dropout_threshold": threshold(dropout),
        "scale": rescale(word_dropout) * rescale(dropout),
        "words": weight.shape[0],
        "width": weight.shape[1],
        "count": tokens.numel(),
        "batch": tokens.shape[1],
    }


class _EmbedTokens(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        tokens: Tensor,
        seed: Tensor | None,
        rates: tuple[float, float],
        dtype: torch.dtype,
        shares: bool,
    ) -> tuple[Tensor, ...]:
        out = weight.new_empty((*tokens.shape, weight.shape[1]), dtype=dtype)
        _forward(dtype, weight=weight, out=out, **_fields(weight, tokens, seed, *rates))
        ctx.save_for_backward(tokens, seed)
        ctx.shape, ctx.rates = weight.shape, rates
        return (out, weight) if shares else (out,)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *shared: Tensor) -> tuple[Tensor | None, ...]:
        tokens, seed = ctx.saved_tensors
        grad_weight = shared[0] if shared else grad.new_zeros(ctx.shape, dtype=torch.float32)
        fields = _fields(grad_weight, tokens, seed, *ctx.rates)
        _backward(grad.dtype, grad=grad, grad_weight=grad_weight, **fields)
        return grad_weight, None, None, None, None, None
