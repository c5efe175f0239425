"""Runs a module with this GPU made to take an older card's paths: NAME MODULE ARGUMENT...

    python -m tests.ops.older_card T4 zoo doctor

The sources are built from that card's PTX, and a launch with more than its shared memory fails.
That shows that the paths are right, and says nothing of that card's speed or machine code.
"""

import os
import runpy
import sys
from pathlib import Path

import torch

from zoo.ops.runtime import build, card, families

# The architecture, and the shared memory of a block.
CARDS = {"T4": (75, 64 << 10), "A100": (80, 163 << 10), "RTX4090": (89, 99 << 10)}


def pretend(name):
    (architecture, shared_bytes), real = CARDS[name], card.of(torch.device("cuda"))
    card.of = lambda _: card.Card(architecture, real.multiprocessors, shared_bytes)
    torch.cuda.get_device_capability = lambda *_: divmod(architecture, 10)
    build.targets = lambda *_: [f"-gencode=arch=compute_{architecture},code=sm_{real.architecture}"]
    header = Path(__file__).with_name("capped_memory.h")
    # The last flag only keeps real cards' libraries apart in the cache.
    flags = f"-include {header} -DSHARED_BYTES={shared_bytes} -DON_SM_{real.architecture}"
    os.environ["NVCC_APPEND_FLAGS"] = flags
    families._COMMAND = (sys.executable, "-m", __spec__.name, name, families._COMMAND[-1])


if __name__ == "__main__":
    _, name, *sys.argv = sys.argv
    pretend(name)
    runpy.run_module(sys.argv[0], run_name="__main__")
