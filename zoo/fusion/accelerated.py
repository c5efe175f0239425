"""`accelerate`, and what then stands for a module's call: its graph, or else its parts'."""

import copy
import importlib
import operator
import sys
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from zoo.fusion.program import Program, compile_graph
from zoo.fusion.replay import policy
from zoo.fusion.tracing import NotYet, Tracer, Untraceable, mode_of
from zoo.ops.runtime import torch_private
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.torch_private import CALL, call_as_written, compile_callback

Model = TypeVar("Model", bound=nn.Module)

_SAVED = "_zoo_accelerated"


def accelerate(model: Model, replay: bool = True) -> Model:
    """Run `model`'s convolutions, norms, activations and pools on the fused kernels.

    It changes the model in place and returns it: the parameters, buffers, keys and classes stay.
    What has no kernel runs as it was written, and so does everything on a CPU.

    Args:
        model: Any module. Its parts are accelerated too, for when they are called alone.
        replay: Whether to replay the forward and backward passes from CUDA graphs once a shape
            of input has come back.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes an nn.Module, not a {type(model).__name__}.")
    _install(model, replay)
    return model


def accelerated(module: nn.Module) -> "Accelerated | None":
    call = vars(module).get(CALL)
    return call if isinstance(call, Accelerated) else None


def decelerate(model: Model) -> Model:
    """Undo `accelerate`, in place."""
    for module in filter(accelerated, model.modules()):
        _strip(vars(module))
    return model


def is_fusable_layer(module: nn.Module) -> bool:
    """Whether it has a convolution's weight, or a norm's statistics."""
    weight = dict(module._parameters.items()).get("weight")
    filters = isinstance(module, nn.Conv2d) or (type(weight) is nn.Parameter and weight.dim() == 4)
    return filters or "running_var" in module._buffers


def _install(module: nn.Module, replay: bool) -> bool:
    """Returns whether `module` is or holds such a layer."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    wanted = any([_install(child, replay) for child in module.children()])
    if call := accelerated(module):
        call.replay = replay
    elif wanted and vars(module).get(CALL) is None and not _copies_itself(module):
        Accelerated(module, replay)
    return wanted or is_fusable_layer(module)


def _copies_itself(module: nn.Module) -> bool:
    """Code of its own would take our entries in its `__dict__` for the module's state."""
    return hasattr(module, "__deepcopy__") and not isinstance(module, fx.GraphModule)


class Accelerated:
    """Stands in a module's `__dict__` where `Module.compile` puts its call.

    It refers to the module weakly, so that a model and its graphs are freed with the model's last
    reference. Deep copies of a module share its traces.
    """

    def __init__(self, module: nn.Module, replay: bool, traces: list[Tracer] | None = None) -> None:
        self.module: Any = weakref.ref(module)
        self.replay = replay
        # Empty until a call on the kernels, since making a tracer imports Dynamo.
        self._traces = [] if traces is None else traces
        #: Why it is not one graph, by its mode and whether gradients are on.
        self.refusals: dict[Hashable, str] = {}
        #: What its last call on the kernels ran, or why that ran as written.
        self.last: Program | str | None = None
        vars(module).update({name: MethodType(f, self) for name, f in _OVERRIDES.items()})
        vars(module)[CALL] = self

    @property
    def tracer(self) -> Tracer:
        if not self._traces:
            self._traces.append(Tracer(call_as_written, compile_graph))
        return self._traces[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        # The user's own `torch.compile` gets the plain model.
        if torch.compiler.is_dynamo_compiling() or compile_callback() is not None:
            return call_as_written(module, *args, **kwargs)
        # A wrapper may have taken over the module's `__dict__`, and this entry with it.
        module = sys._getframe(1).f_locals.get("self", module)
        if module is not self.module() or not _takes_kernels(args, kwargs):
            return call_as_written(module, *args, **kwargs)
        mode = mode_of(module)
        with policy.calling(self):
            try:
                return self.tracer(module, args, kwargs, mode not in self.refusals)
            except Untraceable as error:
                refusal, lasts = self.refusals.get(mode, str(error)), type(error) is not NotYet
        if self.last != refusal:
            _install(module, self.replay)  # Its parts may be new, and have to stand in for it.
        # A call that fails as written says nothing of the next.
        result = call_as_written(module, *args, **kwargs)
        self.last = refusal
        if lasts:
            self.refusals[mode] = refusal
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerated | None":
        twin = memo.get(id(self.module()))
        return None if twin is None else Accelerated(twin, self.replay, self._traces)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle is accelerated again where `zoo` has been imported, and loads anywhere."""
        if self.module() is None:  # A shallow copy has outlived its original.
            return bool, ()
        modules = _Later([getattr, _Later([importlib.import_module, "sys"]), "modules"])
        found = _Later([operator.methodcaller("get", "zoo"), modules])
        for name in ("fusion", "accelerated", "Accelerated"):
            found = _Later([getattr, found, name, operator.is_])
        return operator.call, (found, self.module(), self.replay)


torch_private.skip_frame(Accelerated.__call__)


class _Later(tuple[Any, ...]):
    """Unpickles as the result of its first item, called with the others."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self[0], self[1:]


def _takes_kernels(args: Any, kwargs: Any) -> bool:
    leaves = args if args and type(args[0]) is Tensor else torch_private.tree_leaves((args, kwargs))
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    first = next((x for x in tensors if x.is_floating_point()), tensors[0] if tensors else None)
    if first is None or torch_private.is_observed() or torch.compiler.is_exporting():
        return False
    return use_kernels(first)


def _strip(state: dict[str, Any]) -> dict[str, Any]:
    for name in (CALL, _SAVED, *_OVERRIDES):
        state.pop(name, None)
    return state


def _state(call: Accelerated) -> dict[str, Any]:
    """A shallow copy is a plain module around accelerated parts."""
    state: Any = type(call.module()).__getstate__(call.module())  # type: ignore[call-arg]
    return {**_strip(dict(state)), _SAVED: call} if isinstance(state, dict) else state


def _reduce(call: Accelerated, protocol: int) -> Any:
    """A `GraphModule` passes a copy of its `__dict__` to the function that makes it again."""
    kind: Any = type(call.module())
    make, args, *rest = kind.__reduce_ex__(call.module(), protocol)
    return make, tuple(_strip(x) if isinstance(x, dict) else x for x in args), *rest


def _replica(call: Accelerated) -> nn.Module:
    """`DataParallel` copies a module's `__dict__`, and its replicas last for one call."""
    replica = type(call.module())._replicate_for_data_parallel(call.module())
    _strip(vars(replica))
    return replica


def _convert(call: Accelerated, *args: Any, **kwargs: Any) -> nn.Module:
    """Behind `.to()` and its like. Graphs would keep the old tensors on the GPU."""
    result = type(call.module())._apply(call.module(), *args, **kwargs)
    policy.release_moved()
    return result


def _scriptable(call: Accelerated) -> nn.Module:
    """TorchScript compiles the plain model, around the same tensors."""
    plain = copy.copy(call.module())
    _strip(vars(plain)).update(_modules=dict(plain._modules))
    return plain


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "__getstate__": _state,
    "__reduce_ex__": _reduce,
    "_replicate_for_data_parallel": _replica,
    "_apply": _convert,
    "__prepare_scriptable__": _scriptable,
}
