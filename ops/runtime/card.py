"""What the kernels and their routes need to know of a GPU."""

from functools import cache
from typing import NamedTuple

import torch

# Of a multiprocessor's shared memory, for each block.
_RESERVED_BYTES = 1 << 10


class Card(NamedTuple):
    #: The compute capability as one number, such as 90.
    architecture: int
    multiprocessors: int
    #: The most shared memory that one block may have.
    shared_bytes: int

    @property
    def is_timed(self) -> bool:
        """Whether the routes were measured on its kind. On others they follow from counts."""
        return self.architecture == 90

    def blocks(self, shared_bytes: int) -> int:
        """How many blocks with that much shared memory a multiprocessor has room for."""
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


@cache
def of(device: torch.device) -> Card:
    gpu = torch.cuda.get_device_properties(device)
    architecture = 10 * gpu.major + gpu.minor
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(architecture, gpu.multi_processor_count, shared_bytes)
