"""How a program's regions run in one call: replayed, launched from Python, or as they were written.

The first call with a shape launches the kernels, and the second does so under the probe. Between
them they tune cuDNN, and show which regions get a gradient. The third is captured. A call that
can't be replayed launches the kernels only where that pays. No clock has a say, so runs repeat.
"""

import atexit
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from zoo.fusion.replay.graphs import Graphs
from zoo.fusion.replay.region import Region
from zoo.ops.runtime import backend, capture, torch_private
from zoo.ops.runtime.probe import Probe

#: The share of a GPU's memory that all models' graphs may hold together.
MEMORY_SHARE = 1 / 3
# What a training step needs without graphs must still fit beside them, with this share to spare.
_SPARE_SHARE = 0.1
# A backward pass takes about this much more than the forward pass leaves allocated.
_BACKWARD_GROWTH = 1.25
#: Of one program. Each has its own activations, and so has each call that awaits its backward pass.
MOST_SHAPES, MOST_WAITING = 4, 8
_WARM_UP = 2
_SHAPES_REMEMBERED = 64
# Graphs give way to others only after so many calls of others, so that shapes that take turns are
# not captured again and again.
_IDLE_CALLS = 512
# Fewer replays than this did not pay for their capture.
_WORTHWHILE = 8


class _Thread(threading.local):
    paused = False
    direct = False
    #: The accelerated module whose call is under way.
    caller: Any = None


_thread = _Thread()
_clock = count()
_lock = threading.RLock()


@contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    before = getattr(_thread, name)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


def no_replay() -> AbstractContextManager[None]:
    """In this block, this thread's accelerated models neither capture nor replay graphs."""
    return _setting("paused", True)


def direct_launches() -> AbstractContextManager[None]:
    """In this block every call launches the kernels, for a caller that captures its whole step."""
    return _setting("direct", True)


def calling(caller: Any) -> AbstractContextManager[None]:
    """In this block `caller.replay` holds, and `caller.last` gets the program that is noted."""
    return _setting("caller", caller)


def note(program: Any) -> None:
    if _thread.caller is not None:
        _thread.caller.last = program


@dataclass(eq=False)
class _Recording:
    """The graphs of all regions, with room for the activations of one call."""

    session: capture.Session
    graphs: dict[Region, Graphs] = field(default_factory=dict)

    @property
    def busy(self) -> bool:
        return any(graphs.waiting for graphs in self.graphs.values())


@dataclass(eq=False)
class _Shape:
    device: torch.device
    #: Tells apart the copies of a model, which share their programs.
    owner: int | None
    calls: int = 0
    #: How many of them launched the kernels in order to warm up, and whether this one is probed.
    warm: int = 0
    probes: bool = False
    #: The call at which to capture. It comes later after each capture that did not pay.
    due: int = 0
    replays: int = 0
    last_call: int = 0
    #: What a recording took, when one was last captured.
    bytes: int = 0
    recordings: list[_Recording] = field(default_factory=list)
    #: The regions that have had a backward pass.
    differentiated: set[Region] = field(default_factory=set)
    #: Of the parameters and buffers that the graphs read, and the first of those tensors.
    addresses: list[int] = field(default_factory=list)
    first: Callable[[], Tensor | None] | None = None

    def release(self) -> None:
        self.due = self.calls + 1 if self.replays >= _WORTHWHILE else 2 * self.calls
        self.recordings, self.replays, self.first = [], 0, None
        _captured.discard(self)

    def lacks_backward(self, region: Region) -> None:
        self.differentiated.add(region)
        self.recordings = []


_captured: "weakref.WeakSet[_Shape]" = weakref.WeakSet()
#: The most memory that a training step without graphs has needed, on each device.
_needed: dict[torch.device, float] = {}


def _held(device: torch.device) -> int:
    return sum(s.bytes * len(s.recordings) for s in list(_captured) if s.device == device)


def _budget(device: torch.device) -> float:
    total = capture.total_memory(device)
    return min(MEMORY_SHARE * total, (1 - _SPARE_SHARE) * total - _needed.get(device, 0))


# At exit too: a parameter that outlives this module's names must not call `release_moved`.
@atexit.register
def _release_all() -> None:
    for shape in list(_captured):
        shape.release()


def release_moved(_: Any = None) -> None:
    """Free the graphs whose parameters have gone, or now lie elsewhere."""
    for shape in list(_captured):
        if shape.first and ((x := shape.first()) is None or x.data_ptr() != shape.addresses[0]):
            shape.release()


def _must_launch() -> bool:
    """Whether the results may not depend on which calls are replayed."""
    repeats = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return repeats or backend.current_mode() == "cuda"


class Replayer:
    """`held` and `given` are the places of the parameters and buffers, and of other tensors."""

    def __init__(
        self, regions: Sequence[Region], held: list[int], given: list[int], device: torch.device
    ) -> None:
        self._regions, self._held, self._given, self._device = regions, held, given, device
        self._shapes: dict[Hashable, _Shape] = {}
        self._trains = any(region.trained for region in regions)

    @property
    def replayed_shapes(self) -> int:
        return sum(bool(shape.recordings) for shape in self._shapes.values())

    def run(self, between: Callable[..., Any], args: Sequence[Any]) -> Any:
        caller, device = _thread.caller, self._device
        if _thread.direct or capture.is_under_way(device):
            return between(partial(self._directly, True), *args)
        # A checkpointed block must take the same path when it is computed again.
        if torch_private.has_saved_tensor_hooks() or torch_private.in_backward():
            return between(partial(self._directly, _must_launch()), *args)
        replays = not (_thread.paused or torch.is_anomaly_enabled()) and capture.is_possible(device)
        replays = replays and (caller is None or caller.replay)
        with _lock:
            shape = self._shape_of(args)
            recording = self._recording(shape, args) if replays else None
            warms = recording is None and self._warms_up(shape, replays)
        shape.probes = warms and replays and shape.warm == _WARM_UP
        try:
            results = between(partial(self._call, shape, recording, warms), *args)
        except torch.OutOfMemoryError:
            # Whoever catches this to try a smaller batch needs the memory more.
            _release_all()
            raise
        if recording is None and self._trains and capture.is_possible(device):
            own = max(capture.allocated_memory(device) - _held(device), 0)
            _needed[device] = max(_needed.get(device, 0), _BACKWARD_GROWTH * own)
        grown = _captured and (recording is None or shape.replays == 1)
        if grown and _held(device) > max(_budget(device), 0):
            _release_all() if recording is None else shape.release()
        return results

    def _directly(self, always: bool, number: int, *inputs: Any) -> Sequence[Tensor]:
        region = self._regions[number]
        launches = (always or region.pays(inputs)) and not region.second_order
        return region.plan(*inputs) if launches else region.plain.forward(*inputs)

    def _call(
        self, shape: _Shape, recording: _Recording | None, warms: bool, number: int, *inputs: Any
    ) -> Sequence[Tensor]:
        region = self._regions[number]
        graphs = recording and recording.graphs.get(region)
        if graphs is None or region.second_order:
            wanted = _must_launch() or region.pays(inputs)
            replayable = region.refusal is None and (wanted or not region.small)
            if recording and replayable and not region.second_order:
                graphs = self._capture(shape, recording, region, inputs)
            if region.second_order or not (graphs or wanted or (warms and replayable)):
                return region.plain.forward(*inputs)
        if graphs:
            return graphs(inputs, partial(shape.lacks_backward, region))
        with Probe(self._device) if shape.probes else nullcontext() as probe:
            outputs = region.launch(inputs, partial(shape.differentiated.add, region))
        if probe and probe.waits_in:
            region.refusal = f"it waits for the GPU, in {probe.waits_in}"
        return outputs

    def _shape_of(self, args: Sequence[Any]) -> _Shape:
        forms = [(args[place].shape, args[place].stride()) for place in self._given]
        owner = id(args[self._held[0]]) if self._held else None
        # cuDNN keeps its choices of algorithm for each thread.
        settings = capture.settings(self._device) if capture.is_possible(self._device) else None
        key = (*forms, owner, settings, threading.get_ident())
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) >= _SHAPES_REMEMBERED:
                worth = {k: (bool(s.recordings), s.last_call) for k, s in self._shapes.items()}
                del self._shapes[min(worth, key=worth.__getitem__)]
            shape = self._shapes[key] = _Shape(self._device, owner)
        shape.calls += 1
        shape.last_call = next(_clock)
        return shape

    def _warms_up(self, shape: _Shape, replays: bool) -> bool:
        """Where shapes keep changing, only one that has come back and has room is worth it."""
        # Without replay, the caller may be warming up for a capture of its own.
        if shape.warm >= _WARM_UP + (not replays):
            return False
        strangers = sum(s.calls == 1 and s.owner == shape.owner for s in self._shapes.values())
        if strangers > MOST_SHAPES and not (replays and shape.calls > 1 and self._has_room(shape)):
            return False
        # Nobody knows yet how much this step needs, and it may be all that there is.
        device, unknown = self._device, self._trains and len(self._shapes) == shape.calls == 1
        if unknown and replays and _held(device) > _SPARE_SHARE * capture.total_memory(device):
            _release_all()
        shape.warm += 1
        return True

    def _recording(self, shape: _Shape, args: Sequence[Any]) -> _Recording | None:
        if shape.warm < _WARM_UP:
            return None
        addresses = [args[place].data_ptr() for place in self._held]
        if shape.recordings and addresses != shape.addresses:
            shape.release()
        free = next((each for each in shape.recordings if not each.busy), None)
        if free is None:
            hopeless = all(region.refusal or region.second_order for region in self._regions)
            if hopeless or shape.calls < shape.due or len(shape.recordings) >= MOST_WAITING:
                return None
            try:
                free = _Recording(capture.Session(self._device)) if self._has_room(shape) else None
            except torch.OutOfMemoryError:
                shape.due = 2 * shape.calls
            if free is None:
                return None
            shape.recordings.append(free)
            shape.addresses = addresses
            shape.first = weakref.ref(args[self._held[0]], release_moved) if self._held else None
            _captured.add(shape)
        shape.replays += 1
        return free

    def _has_room(self, shape: _Shape) -> bool:
        """Release idle graphs until one more of `shape`'s fit, as far as their size is known."""
        budget = _budget(self._device)
        own = {other for other in self._shapes.values() if other.owner == shape.owner}
        others = [s for s in _captured if s.device == self._device and s is not shape]
        for other in [*sorted(others, key=lambda s: s.last_call), None]:
            full = shape.bytes + _held(self._device) > budget
            crowded = sum(s in own and bool(s.recordings) for s in others) >= MOST_SHAPES
            if not (full or crowded):
                return True
            if other is None or shape.bytes > budget:
                break
            if shape.last_call - other.last_call > _IDLE_CALLS and (full or other in own):
                other.release()
        return False

    def _capture(
        self, shape: _Shape, recording: _Recording, region: Region, inputs: Sequence[Any]
    ) -> Graphs | None:
        """A capture that fails has run nothing, so the region can run in another way."""
        try:
            graphs = Graphs(recording.session, region, inputs, region in shape.differentiated)
        except torch.OutOfMemoryError:
            shape.release()
        except RuntimeError as error:
            region.refusal = f"its capture failed: {str(error).splitlines()[0]}"
            shape.recordings = []
        else:
            shape.bytes, recording.graphs[region] = recording.session.bytes, graphs
            return graphs
        # The error's frames form a cycle, which holds all that the capture had allocated.
        with capture.CAPTURE_LOCK:
            gc.collect()
        return None
