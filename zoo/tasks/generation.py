"""Text from a language model, one token at a time."""

import torch
from torch import Tensor

from zoo.models.qrnn import QRNNLanguageModel
from zoo.weights.vocabulary import Vocabulary

_PROMPT_STEPS = 256


@torch.no_grad()
def continue_text(
    model: QRNNLanguageModel,
    vocabulary: Vocabulary,
    prompt: str,
    length: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
) -> str:
    """Return `prompt` and `length` more tokens from `model`, which must be in eval mode.

    Temperature 0 takes the likeliest token. `top_p` draws from the fewest of the `top_k` likeliest
    that together have that probability. The unknown token is never drawn, and torch's global
    generator is left alone.
    """
    generator = torch.Generator().manual_seed(seed)
    device = model.decoder.bias.device
    context = [vocabulary.start, *vocabulary.encode(vocabulary.split(prompt)).tolist()]
    state = None
    drawn: list[int] = []
    for _ in range(length):
        for piece in torch.tensor(drawn[-1:] or context, device=device).split(_PROMPT_STEPS):
            logits, state = model(piece[:, None], state)
        scores = logits[-1, 0].cpu().double()
        if vocabulary.unknown is not None and len(vocabulary) > 1:
            scores[vocabulary.unknown] = -torch.inf
        drawn.append(_draw(scores, temperature, top_k, top_p, generator))
    text = vocabulary.decode(drawn)
    apart = vocabulary.unit == "words" and prompt[-1:].strip() and text[:1].strip()
    return f"{prompt} {text}" if apart else prompt + text


def _draw(
    scores: Tensor,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    generator: torch.Generator,
) -> int:
    if temperature == 0:
        return int(scores.argmax())
    # The likeliest token after Gumbel noise is a draw from the softmax.
    scores, ids = scores.topk(min(top_k or len(scores), len(scores)))
    if top_p is not None:
        chances = ((scores - scores[0]) / temperature).softmax(0)
        scores[chances.cumsum(0) - chances >= top_p] = -torch.inf
    noise = -torch.empty_like(scores).exponential_(generator=generator).log()
    return int(ids[(scores + temperature * noise).argmax()])
