"""What the kernels and their routes need to know of a GPU."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    #: The compute capability as one number, such as 90.
    architecture: int
    multiprocessors: int
    #: The most shared memory that one block may have. A multiprocessor has 1 KB more.
    shared_bytes: int


@cache
def of(device: torch.device) -> Card:
    gpu = torch.cuda.get_device_properties(device)
    architecture = 10 * gpu.major + gpu.minor
    return Card(architecture, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
