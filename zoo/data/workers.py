"""Worker processes that read batches, and last from one epoch to the next."""

import gc
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from zoo.data.reading import Parcel, Reader

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class Workers:
    """Runs `reader` on lists of samples, in order. With `count` 0 it runs in this process."""

    def __init__(self, reader: Reader, count: int) -> None:
        self._reader, self._count = reader, count
        self._requests: list[np.ndarray] = []
        self._loader: DataLoader[Parcel] | None = None

    def read(self, requests: list[np.ndarray]) -> Iterator[Parcel]:
        if not requests:
            self.stop()
        if not requests or not self._count:
            return map(self._reader.__getitem__, requests)
        self._requests[:] = requests
        with warnings.catch_warnings():
            # The count is the user's own choice, or fits the cores already.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if self._loader is None:
                self._loader = DataLoader(
                    cast("Dataset[Parcel]", self._reader),
                    batch_size=None,
                    sampler=self._requests,
                    num_workers=min(self._count, len(requests)),
                    collate_fn=_unchanged,
                    worker_init_fn=_prepare_worker,
                    persistent_workers=True,
                    # Or it would draw from the global one, and a resumed run would differ.
                    generator=torch.Generator(),
                )
            return iter(self._loader)

    def stop(self) -> None:
        self._loader = None


def _unchanged(parcel: Any) -> Any:
    return parcel


def _prepare_worker(_: int) -> None:
    # Collecting the parent's garbage could free CUDA objects, which a forked process can't do.
    gc.freeze()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_exit_when_parent_asks, daemon=True).start()


def _exit_when_parent_asks() -> None:
    """Outlive a signal sent to the whole job, so that training can finish its step and save."""
    while signal.sigwaitinfo(_STOP_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)
