"""NVIDIA's nvJPEG library, through ctypes."""

import ctypes
import ctypes.util
import sys
import threading
from contextlib import suppress
from ctypes import c_int, c_uint, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zoo.data.images.pipeline.packs import HEIGHT, OFFSET, WIDTH

# Without this, colour is upsampled by repeating it, and not as Pillow's libjpeg does.
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5
_OUTPUT_INTERLEAVED_RGB = 5
_SUBSAMPLING_444 = 0
_ALLOCATOR_FAILURE = 5
# An nvjpegImage_t is four pointers and then four pitches. Interleaved output uses the first ones.
_IMAGE_WORDS, _POINTER, _PITCH = 8, 0, 4
_SIGNATURES = {
    "nvjpegCreateEx": (c_int, c_void_p, c_void_p, c_uint, c_void_p),
    "nvjpegJpegStateCreate": (c_void_p, c_void_p),
    "nvjpegDecodeBatchedInitialize": (c_void_p, c_void_p, c_int, c_int, c_int),
    "nvjpegDecodeBatchedPreAllocate": (c_void_p, c_void_p, *(c_int,) * 5),
    "nvjpegDecodeBatched": (c_void_p,) * 6,
}
# torchvision's wheel brings a copy that suits torch's CUDA. NVIDIA's own wheels have the others.
_WHEEL_COPIES = (
    "torchvision.libs/libnvjpeg*.so*",
    "torchvision/nvjpeg*.dll",
    "nvidia/*/lib/libnvjpeg.so*",
)


class Backend(IntEnum):
    """`HYBRID` decodes on the GPU's cores, and `HARDWARE` on JPEG engines that few cards have."""

    HYBRID = 2
    HARDWARE = 3


class Unavailable(Exception):
    """The library is missing, or does not offer a backend on this card."""


@cache
def _library() -> ctypes.CDLL:
    copies = (
        file for name in _WHEEL_COPIES for folder in sys.path for file in Path(folder).glob(name)
    )
    path = next(copies, None) or ctypes.util.find_library("nvjpeg")
    if path is None:
        raise Unavailable("libnvjpeg was not found (pip install nvidia-nvjpeg)")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(str(error)) from error
    for name, arguments in _SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    return library


class NvJpeg:
    """A decoder on the current device. Each thread gets a session of its own, which is never freed.

    Many jobs on one card use up its sessions. A thread that gets none shares the first thread's.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._first = backend, _Session(backend)
        self._sessions = {threading.get_ident(): self._first}

    def __call__(self, files: Tensor, lengths: np.ndarray, out: Tensor, table: np.ndarray) -> bool:
        """Decode `files`, which lie end to end on the host, to the table's places in `out`.

        Returns once they are done. One file that the library refuses makes the result False.
        """
        thread = threading.get_ident()
        with suppress(Unavailable, torch.OutOfMemoryError):
            if thread not in self._sessions:
                self._sessions[thread] = _Session(self._backend)
            with self._sessions[thread].lock:
                return self._sessions[thread].decode(files, lengths, out, table)
        self._sessions[thread] = self._first
        with self._first.lock:
            return self._first.decode(files, lengths, out, table)


class _Session:
    def __init__(self, backend: Backend) -> None:
        self._library, self._handle, self._state = _library(), c_void_p(), c_void_p()
        self._batch_size, self.lock = 0, threading.Lock()
        status = self._library.nvjpegCreateEx(
            backend, None, None, _UPSAMPLING_WITH_INTERPOLATION, ctypes.byref(self._handle)
        ) or self._library.nvjpegJpegStateCreate(self._handle, ctypes.byref(self._state))
        if not status and backend is Backend.HARDWARE:
            # Whatever the sizes, this makes it keep a pool, and not allocate for each picture.
            self._library.nvjpegDecodeBatchedPreAllocate(
                self._handle, self._state, 1, 1, 1, _SUBSAMPLING_444, _OUTPUT_INTERLEAVED_RGB
            )
        _check_memory(status)
        if status:
            raise Unavailable(f"nvJPEG has no {backend.name.lower()} decoder (status {status})")

    def decode(self, files: Tensor, lengths: np.ndarray, out: Tensor, table: np.ndarray) -> bool:
        sizes = lengths.astype(np.int64)
        addresses = files.data_ptr() + sizes.cumsum() - sizes
        images = np.zeros((len(table), _IMAGE_WORDS), np.int64)
        images[:, _POINTER] = out.data_ptr() + table[:, OFFSET]
        images[:, _PITCH] = 3 * table[:, WIDTH]
        assert (table[:, OFFSET] + images[:, _PITCH] * table[:, HEIGHT] <= len(out)).all()
        library, stream = self._library, torch.cuda.current_stream()
        # The hardware writes at once, and not in the stream's order. `out` may be a block that
        # the allocator has freed on this stream, and that queued work still reads.
        stream.synchronize()
        status = 0
        if self._batch_size != len(table):
            status = library.nvjpegDecodeBatchedInitialize(
                self._handle, self._state, len(table), 1, _OUTPUT_INTERLEAVED_RGB
            )
        arrays = (array.ctypes.data for array in (addresses, sizes, images))
        status = status or library.nvjpegDecodeBatched(
            self._handle, self._state, *arrays, stream.cuda_stream
        )
        # The state can't take another batch before this one is done, nor after a failure until
        # it is initialised again.
        stream.synchronize()
        self._batch_size = 0 if status else len(table)
        _check_memory(status)
        return not status


def _check_memory(status: int) -> None:
    if status == _ALLOCATOR_FAILURE:
        raise torch.OutOfMemoryError("nvJPEG ran out of memory. data.decoder=cpu needs none.")
