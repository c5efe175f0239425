"""TorchDynamo as the front end: it captures one whole graph, and guards all that the code read."""

import gc
import re
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from zoo.ops.runtime import torch_private
from zoo.ops.runtime.capture import CAPTURE_LOCK, without_collection

Backend = Callable[[fx.GraphModule], Callable[..., Any]]

# Code that changes at every call would spend its time in tracing. So there are limits on traces in
# all, and on those in a row of which none has served again. Each so many calls earn one more.
_FREE_TRACES, _TRACES_IN_A_ROW, _CALLS_A_TRACE = 24, 3, 500
_MISSED = object()
_OURS = re.compile(r"/torch/|/fusion/tracing.py|/torch_private.py")
_NUMBERS = count()
# Dynamo's settings belong to the process.
_TRACING = threading.RLock()
_thread = threading.local()


class Untraceable(Exception):
    """The code is not one graph. None of it has run."""


class NotYet(Untraceable):
    """A later call may be one graph."""


class _Inspected(Exception):
    """Carries a value out of a traced call, in place of running its graph."""


class _Traced(Exception):
    """Ends the call that made a trace, so that the graph runs outside our settings."""


def _entry(function: Any, subject: Any, args: Any, kwargs: Any) -> Any:
    return function(subject, *args, **kwargs) if torch.compiler.is_dynamo_compiling() else _MISSED


def mode_of(module: Any) -> Hashable:
    return module.training, torch.is_grad_enabled()


class Tracer:
    """Keeps the traces of one `function(subject, ...)`, for a module and its copies."""

    def __init__(self, function: Callable[..., Any], backend: Backend) -> None:
        self._function, self._backend = function, backend
        # Dynamo's cache, and what it learns of changing sizes, belong to a code object by name.
        code = _entry.__code__.replace(co_name=f"zoo_entry_{next(_NUMBERS)}")
        self._entry = FunctionType(code, dict(globals()))
        self._cached = torch_private.cached_only(self._entry)
        self._gaps = torch_private.Gaps()
        self._unguarded = self._gaps.state()
        self._calls = self.traces = 0
        #: For each mode, the calls at which it has been traced since a trace last served it.
        self._misses: dict[Hashable, list[int]] = {}
        weakref.finalize(self, torch_private.forget_traces, code).atexit = False

    def __call__(self, subject: Any, args: Any, kwargs: Any, may_trace: bool = True) -> Any:
        if (state := self._gaps.state()) != self._unguarded:
            with _TRACING:
                torch_private.forget_traces(self._entry.__code__)
                self._unguarded = state
        call = (self._function, subject, args, kwargs)
        self._calls += 1
        mode = mode_of(subject)
        first, misses = mode not in self._misses, self._misses.get(mode, [])
        self._misses[mode] = []
        result = self._cached(*call)
        if result is _MISSED and may_trace:
            self._misses[mode] = misses
            in_a_row = len(misses) >= _TRACES_IN_A_ROW and self._calls < misses[-1] + _CALLS_A_TRACE
            if in_a_row or self.traces >= _FREE_TRACES + self._calls // _CALLS_A_TRACE:
                raise NotYet("it changes from one call to the next")
            misses.append(self._calls)
            # A trace makes many objects that live on, and collecting them takes a quarter of it.
            # Dynamo also puts back the GPU's random state, which a capture must not see.
            with _TRACING, without_collection(), CAPTURE_LOCK.shared():
                result = self._trace(call, first)
                gc.collect(1)  # Its cycles hold the model and the arguments.
            result = self._cached(*call) if result is _Traced else result
        if result is _MISSED:
            raise Untraceable("Dynamo is switched off")
        return result

    def _trace(self, call: tuple[Any, ...], first: bool) -> Any:
        # Dynamo would initialise it from a copy of the random generator.
        if any(map(nn.parameter.is_lazy, call[1].parameters())):
            raise NotYet("it has lazy layers, which have not been called")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise NotYet("its first call was inside a CUDA graph's capture")
        # Dynamo keeps the backend for as long as the traces, which must not keep this tracer.
        compile, gaps = self._backend, self._gaps.copy()

        def backend(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
            # Dynamo would draw from a copy of the generator, or not replay a draw at all.
            if torch_private.trace_draws_in_python():
                raise Untraceable("it draws Python's random numbers")
            return partial(_unless_tracing, compile(graph))

        leaves = torch_private.tree_leaves(call[2:])
        batches = [x for x in leaves if type(x) is Tensor and x.dim() > 0]
        _thread.tracing = True
        try:
            with torch_private.tracing_whole(self._entry, backend, batches, gaps, first) as traced:
                return traced(*call)
        except _Traced:
            return _Traced
        except Exception as error:
            raise Untraceable(_reason(error)) from None
        finally:
            _thread.tracing = False
            self.traces += 1
            self._gaps, self._unguarded = gaps, gaps.state()


class Inspector:
    """Evaluates a call's guards, tracing it if need be, and runs none of it.

    It gives what `read` made of the graph when that was traced, and the graph's present inputs.
    """

    def __init__(self, function: Callable[..., Any], read: Callable[[fx.GraphModule], Any]) -> None:
        def stop(made: Any, *inputs: Any) -> None:
            raise _Inspected(made, inputs)

        self._tracer = Tracer(function, lambda graph: partial(stop, read(graph)))

    def __call__(self, subject: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        try:
            self._tracer(subject, args, kwargs)
        except _Inspected as found:
            return found.args
        raise Untraceable("it computes nothing")


def _unless_tracing(compiled: Callable[..., Any], *args: Any) -> Any:
    if getattr(_thread, "tracing", False):
        raise _Traced
    return compiled(*args)


def _reason(error: Any) -> str:
    """Dynamo's headline, and the line of the user's code."""
    error = getattr(error, "inner_exception", error)
    headline = str(error).strip().partition("\n")[0][:120].rstrip(".")
    if isinstance(error, Untraceable):
        return headline
    frames = [f for f in getattr(error, "real_stack", None) or () if not _OURS.search(f.filename)]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else ""
    return f"Dynamo stops{where} ({headline})"
