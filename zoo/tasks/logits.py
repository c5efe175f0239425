"""Get logits from a user's model that ends in a softmax or a sigmoid."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.ops import kernels
from zoo.weights.networks import heads

log = logging.getLogger(__name__)


def ensure_logits(
    model: nn.Module, shape: tuple[int, int], undone: Collection[str], in_training: bool = False
) -> None:
    """Undo an ending that the scores would apply again. One that is not `undone` is refused.

    Training mode is probed apart, since many models give probabilities only in eval mode.
    """
    endings = {mode: _ending(model, shape, mode) for mode in {False, in_training}}
    if not (found := set(filter(None, endings.values()))):
        return
    for ending in found.difference(undone):
        raise UserError(
            f"The model ends in a {ending}, which does not suit this task. "
            "Remove it, and return the last layer's outputs."
        )
    log.info("The model ends in a %s, so its outputs are taken as probabilities.", min(found))
    model.register_forward_hook(_Inverse(endings))


class _Inverse:
    def __init__(self, endings: dict[bool, str | None]) -> None:
        self._endings = endings

    def __call__(self, model: nn.Module, inputs: Any, output: Any) -> Any:
        ending = self._endings.get(model.training)
        if ending is None or output is None:
            return output
        if not isinstance(output, Tensor):
            return tuple(self(model, inputs, head) for head in output)
        if ending == "sigmoid":
            return output.float().logit(torch.finfo().eps)
        return output.float().clamp(min=torch.finfo().tiny).log()


@torch.no_grad()
def _ending(model: nn.Module, shape: tuple[int, int], training: bool) -> str | None:
    """A head of large weights, and then its negative, can't both give logits from 0 to 1."""
    modes = {module: module.training for module in model.modules()}
    like, outputs = next(model.parameters(), torch.empty(0)), []
    try:
        with torch.random.fork_rng([like.device] if like.is_cuda else []), kernels("reference"):
            torch.default_generator.manual_seed(0)
            images = torch.randn(2, 3, *shape).to(like)
            named = (model.get_submodule(h).named_parameters(h) for h in heads(model)[:1])
            large = {key: 100 * torch.randn(p.shape).to(p) for some in named for key, p in some}
            for sign in (1, -1):
                tensors = {key: buffer.clone() for key, buffer in model.named_buffers()}
                tensors |= {key: sign * value for key, value in large.items()}
                output = torch.func.functional_call(model.train(training), tensors, images)
                outputs.append(output if isinstance(output, Tensor) else output[0])
                if not (outputs[-1].min() >= 0 and 0 < outputs[-1].max() <= 1):
                    return None
    except Exception:  # Whatever is wrong shows with the real pictures.
        return None
    finally:
        for module, mode in modes.items():
            module.training = mode
    return "softmax" if (torch.cat(outputs).sum(1) - 1).abs().max() < 1e-3 else "sigmoid"
