"""CUDA graphs on a CPU: a capture notes torch's calls on a tape, and a replay makes them again.

As on a GPU, a capture changes no tensor that existed before, and a replay works on the same memory.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo.fusion.replay import policy
from zoo.ops.runtime import capture
from zoo.ops.runtime.torch_private import DispatchMode


class Tape(DispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.bytes = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, args, kwargs, []))
            return args[0] if func._schema.returns else None
        # Torch's batch norm updates its statistics, though its schema doesn't say so.
        stand_ins = (
            tree_map_only(torch.Tensor, torch.clone, args) if "batch_norm" in func.name() else args
        )
        result = func(*stand_ins, **kwargs)
        aliases = any(value.alias_info for value in func._schema.returns)
        made = [] if aliases else tree_leaves(result)
        self.bytes += sum(x.nbytes for x in made if isinstance(x, torch.Tensor))
        if made and "empty" not in func.name():
            self.calls.append((func, args, kwargs, made))
        return result

    def replay(self):
        below_autograd = torch._C._AutoDispatchBelowADInplaceOrView()
        with torch.no_grad(), torch.autocast("cpu", enabled=False), below_autograd:
            for func, args, kwargs, made in self.calls:
                for old, new in zip(made, tree_leaves(func(*args, **kwargs)), strict=False):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)


class Session:
    def __init__(self, device):
        self.bytes = 0

    @contextmanager
    def capturing(self, group):
        with torch.random.fork_rng([]), Tape() as tape:
            yield tape
        self.bytes += tape.bytes


@contextmanager
def taped():
    with ExitStack() as stack:
        for name, value in {
            "Session": Session,
            "is_possible": lambda _: True,
            "settings": lambda _: None,
            "allocated_memory": lambda _: 0,
            "total_memory": lambda _: 1 << 32,
        }.items():
            stack.enter_context(patch.object(capture, name, value))
        stack.callback(policy._release_all)
        yield
