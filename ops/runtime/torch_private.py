"""Every private name of torch's that the ops and the fuser use.

A new release of torch may move any of them, and then this is the one file to mend.
"""

import copy
import inspect
import logging
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.nn.modules import module as module_globals
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

#: The tables in which a module keeps its hooks.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
#: What a module calls in place of its hooks and `forward`, if it has one. `Module.compile` sets it.
CALL = "_compiled_call_impl"
_GLOBAL_HOOKS = [getattr(module_globals, f"_global{name}") for name in HOOKS]


def call_as_written(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The module's hooks and `forward`, whatever its `CALL` is."""
    return module._call_impl(*args, **kwargs)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would import it, which takes seconds.


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_observed() -> bool:
    """Whether something is recording or transforming torch's calls, and must see the plain ones."""
    modes = torch._C._len_torch_function_stack()
    if modes > 1 or (modes and type(torch._C._get_function_stack_at(0)) is not DeviceContext):
        return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or fx._symbolic_trace.is_fx_symbolic_tracing()
        or any(_GLOBAL_HOOKS)
    )


def storage_id(tensor: Tensor) -> int:
    """The same for tensors that share their memory, fake ones too."""
    return tensor.untyped_storage()._cdata


def version(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


@contextmanager
def modes_restored_on_error(device_type: str) -> Iterator[None]:
    """A graph switches modes with bare calls, and has no `finally` that would switch them back."""

    def depth() -> int:
        torch.autocast_increment_nesting()
        return torch.autocast_decrement_nesting()

    gradients, nesting = torch.is_grad_enabled(), depth()
    casts, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(gradients)
        torch.set_autocast_enabled(device_type, casts)
        torch.set_autocast_dtype(device_type, dtype)
        while depth() > nesting:
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        raise


# Autograd


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def retains_graph() -> bool:
    """Inside a backward pass, whether another may follow."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_run(node: Node) -> bool:
    """Inside a backward pass, whether it reaches `node`."""
    return torch._C._will_engine_execute_node(node)


def run_last(node: Any) -> None:
    """Of the nodes that are ready, autograd runs the one with the lowest number last."""
    node._set_sequence_nr(0)


def remake_saved_input(node: Any, remake: Callable[[], Tensor]) -> None:
    """Drop the input that a backward node has saved first. It calls `remake` for it."""
    saved = getattr(node, "_raw_saved_input", None) or node._raw_saved_tensors[0]
    saved.register_hooks(lambda _: None, lambda _: remake())


def is_vectorised(gradient: Tensor) -> bool:
    """Whether it stands for a batch of gradients, as in a vectorised Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)


def apply_directly(function: type[torch.autograd.Function], *args: Any) -> Any:
    """Python's part of `apply` only serves torch.func, and costs time for every argument."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Clones, in a few launches for all."""
    return torch._foreach_mul(list(tensors), 1) if tensors else ()


# CUDA


def raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def math_switches() -> Hashable:
    """The switches that decide which kernels torch launches."""
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_deterministic(),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
    )


def set_autotuning(on: bool) -> None:
    """`cudnn.benchmark = on`, which is refused where the flags are frozen."""
    torch._C._set_cudnn_benchmark(on)


def leave_pool(index: int, pool: Any) -> None:
    """Stop allocating from the pool of a capture that has failed."""
    torch._C._cuda_endAllocateToPool(index, pool)


# Dynamo. It is imported on first use, which takes seconds.

_LOGS = (
    "torch._dynamo",
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.utils._sympy.interp",
)
_TORCHS_BASES = {*torch.nn.Module.__mro__, *torch.nn.Parameter.__mro__}
_DYNAMO = {
    # By default it overlooks hooks that are added later, and changes of `requires_grad`.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    # It would replace NumPy by torch, whose random numbers differ.
    "trace_numpy": False,
    # A counter on a module must not cost a trace for each value.
    "allow_unspec_int_on_nn_module": True,
    # A failed `assert` would become a fault on the GPU, which ends the process.
    "rewrite_assert_with_torch_assert": False,
    "optimize_ddp": False,
    "suppress_errors": False,
    "run_gc_after_compile": False,
    # The caller has a limit of its own.
    "recompile_limit": 1 << 20,
    "accumulated_recompile_limit": 1 << 20,
}


def cached_only(function: FunctionType) -> Callable[..., Any]:
    """`function`, run from a trace whose guards hold, and as it is if there is none."""
    import torch._dynamo

    return torch._dynamo.run(function)


@contextmanager
def tracing_whole(
    function: FunctionType,
    backend: Callable[..., Any],
    batches: Sequence[Tensor],
    gaps: "Gaps",
    first: bool,
) -> Iterator[Callable[..., Any]]:
    """Inside the block, `function` is traced into one graph, or raises before anything has run.

    The first size of each of `batches` is left open. So is any other that has changed, unless this
    trace is the `first` of its kind. A warning of Dynamo's is an error too, since it warns where it
    may be wrong, as when it looks through `lru_cache`.
    """
    import torch._dynamo

    def refuse(message: str, stacklevel: int = 1) -> None:
        raise torch._dynamo.exc.Unsupported(message)

    def build(builder: Any, value: Any) -> Any:
        if type(value) is deque and value.maxlen is not None:
            refuse("It would ignore a deque's maxlen")
        gaps.note(value)
        return unwatched(builder, value)

    builder = torch._dynamo.variables.builder.VariableBuilder
    unwatched = builder.__call__
    before = [{k: {*v} if type(v) is set else v for k, v in vars(x).items()} for x in batches]
    # Its advice on a graph break is not for our users, unless they have asked for its logs.
    quiet = [
        log for log in map(logging.getLogger, _LOGS) if log.getEffectiveLevel() == logging.WARNING
    ]
    levels = [log.level for log in quiet]
    try:
        for log in quiet:
            log.setLevel(logging.CRITICAL)
        for x in batches:
            torch._dynamo.maybe_mark_dynamic(x, 0)
            if first:
                torch._dynamo.mark_static(x, [*range(1, x.dim())])
        with (
            torch._dynamo.config.patch(_DYNAMO),
            patch.object(torch._dynamo.utils, "warn_once", refuse),
            _guarding_class_constants(),
            _autocasting_upsampling(),
            # SymPy takes minutes over sizes that are rounded up in layer after layer.
            patch.object(
                torch.SymFloat, "__ceil__", lambda _: refuse("A changing size is rounded up")
            ),
            patch.object(builder, "__call__", build),
        ):
            yield torch._dynamo.optimize(backend, error_on_graph_break=True)(function)
    finally:
        for log, level in zip(quiet, levels, strict=True):
            log.setLevel(level)
        for x, kept in zip(batches, before, strict=True):
            vars(x).clear()
            vars(x).update(kept)


class Gaps:
    """What traced code has read, and Dynamo's guards overlook.

    That is a method that is redefined, a function's defaults, an attribute that is added to a
    function or a Python module, an enumeration's member on a class, and the environment.
    """

    def __init__(self) -> None:
        self._classes: dict[type, None] = {}
        self._functions: dict[FunctionType, None] = {}
        self._tables: dict[int, Any] = {}
        self._reads_environment = False

    def copy(self) -> "Gaps":
        """Another thread may be reading this one."""
        twin = Gaps()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def note(self, value: Any) -> None:
        kind = value if isinstance(value, type) else type(value)
        self._classes.update({base: None for base in kind.__mro__ if _may_change(base)})
        self._reads_environment |= value is os.environ or value is os.getenv
        if type(value) is FunctionType and not str(value.__module__).startswith("torch."):
            self._functions[value] = None
            self._tables[id(value)] = vars(value)
        elif type(value) is ModuleType and value.__name__.partition(".")[0] != "torch":
            self._tables[id(value)] = vars(value)

    def state(self) -> list[Any]:
        """It is equal to an earlier one if none of that has changed."""
        members = [each for kind in self._classes for each in vars(kind).values()]
        methods = [each for each in members if type(each) is FunctionType]
        return [
            [(each, each.__code__, id(each.__defaults__)) for each in (*methods, *self._functions)],
            [each for each in members if isinstance(each, Enum)],
            list(map(len, self._tables.values())),
            self._reads_environment and dict(os.environ),
        ]


def _may_change(kind: type) -> bool:
    return kind.__module__ not in ("builtins", "collections") and kind not in _TORCHS_BASES


def _guarding_class_constants() -> AbstractContextManager[Any]:
    """The Dynamo of torch 2.11 takes a number that is read from a class for a constant."""
    from torch._dynamo import source, variables

    kind: Any = variables.UserDefinedClassVariable
    if "var_getattr" not in vars(kind):
        return nullcontext()
    read = kind.var_getattr

    def guarded(self: Any, tx: Any, name: str) -> Any:
        found = read(self, tx, name)
        value = inspect.getattr_static(self.value, name, read)
        constant = variables.ConstantVariable.is_literal(value) and not name.startswith("__")
        if constant and self.source and not found.source:
            return variables.VariableTracker.build(tx, value, source.AttrSource(self.source, name))
        return found

    return patch.object(kind, "var_getattr", guarded)


@contextmanager
def _autocasting_upsampling() -> Iterator[None]:
    """Dynamo's examples come from Python's versions of these ops, which pass autocast by."""

    def widened(
        name: str, kernel: Callable[..., Tensor], x: Tensor, *args: Any, **more: Any
    ) -> Any:
        kind = x.device.type
        casts = x.itemsize == 2 and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        if casts and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, f"Autocast{kind.upper()}"
        ):
            x = x.float()
        return kernel(x, *args, **more)

    with ExitStack() as stack:
        for name in [name for name in torch.ops.aten if "upsample" in name]:
            if (op := getattr(getattr(torch.ops.aten, name), "vec", None)) is not None:
                kernels = {
                    k: partial(widened, f"aten::{name}", f) for k, f in op.py_kernels.items()
                }
                stack.enter_context(patch.dict(op.py_kernels, kernels))
                stack.callback(op._dispatch_cache.clear)
                op._dispatch_cache.clear()
        yield


def forget_traces(code: CodeType) -> None:
    from torch._dynamo import pgo
    from torch._dynamo.eval_frame import reset_code

    reset_code(code)
    pgo.get_code_state().pop(pgo.CodeId.make(code), None)


#: Returns None unless a function under `torch.compile` is running.
compile_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def skip_frame(function: Callable[..., Any]) -> None:
    """Under `torch.compile`, a call of `function` that isn't inlined gets no graph of its own."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


skip_frame(call_as_written)


def _trace_output() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def trace_draws_in_python() -> bool:
    """Inside a backend, whether the traced code took numbers from Python's `random`."""
    return bool(_trace_output().random_calls)


def trace_has_side_effects() -> bool:
    """Inside a backend, whether the traced code changed an object that was there before it."""
    changed = _trace_output().side_effects._get_modified_vars()
    return any(variable.source is not None and not _is_new(variable) for variable in changed)


def _is_new(variable: Any) -> bool:
    return type(variable.mutation_type).__name__.endswith("New")


def is_module_tensor(node: fx.Node) -> bool:
    """Whether it is a graph's input, and a parameter or a buffer, which stays at its address."""
    is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
    return is_static and node.op == "placeholder"


def mark_module_tensor(placeholder: fx.Node) -> None:
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


@contextmanager
def fake_tensors(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Inside the block, calls on these stand-ins work out shapes, and compute nothing."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode() as mode:
        yield [mode.from_tensor(tensor) for tensor in tensors]


def size_expression(size: Any) -> Any:
    """A number, or the SymPy expression behind a symbolic one. Looking adds no guard."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    expression = size.node.expr
    return size.node.pytype(expression) if expression.is_number else expression


def size_hint(size: Any) -> Any:
    """The value that a size had in the traced call."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def evaluate_size(expression: Any, symbols: dict[Any, Any]) -> Any:
    """`expression` in Python's own arithmetic, on these values or proxies for its symbols."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, symbols, expression)
