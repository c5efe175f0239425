"""What the fork server does once, so that the processes that it starts need not each do it."""

import gc
from contextlib import ExitStack
from importlib import import_module

import chardet

from tests.hydra_memo import remembering
from zoo.cli.train_plan import plan_run

for module in ("tests.training.harness", "zoo.cli.train", "zoo.cli.eval", "zoo.cli.text"):
    import_module(module)
gc.set_threshold(100_000)
(patches := ExitStack()).enter_context(remembering())
for keys in (["model=qrnn"], ["model=shufflenet_v2", "data.root=."]):
    plan_run(keys)
chardet.detect(b"text")
gc.freeze()
