"""Running a kernel on torch's threads."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

import numpy as np
import torch

MOST_PARTS = 8
CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# Older NumPys measure these at first use, and would find no denormals while they are flushed.
for _kind in (np.float32, np.float64):
    np.finfo(_kind)


def share(work: Callable[[Iterator[int]], None], parts: int) -> None:
    """Call `work` on each thread, with one iterator of the parts' indices for all of them."""
    waiting = iter(list(range(parts)))

    def flushing() -> None:
        with flushing_denormals():
            work(waiting)

    if parts == 1 or torch.get_num_threads() == 1:
        flushing()
    elif openmp := _openmp():
        _on_openmp(openmp, flushing)
    else:
        _on_pool(flushing, min(torch.get_num_threads(), parts) - 1)


@functools.cache
def _openmp() -> ctypes.CDLL | None:
    """The OpenMP that torch uses, if it has GNU's interface."""
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(torch._C.__file__)
        library.GOMP_parallel_start.argtypes = CALLBACK, ctypes.c_void_p, ctypes.c_uint
        return library if sys.platform == "linux" else None
    return None


def _on_openmp(openmp: ctypes.CDLL, work: Callable[[], None]) -> None:
    """torch's threads spin for a while after each operation, so others would have to share their cores."""
    errors = []

    def other(_: object) -> None:
        try:
            work()
        except BaseException as error:  # ctypes would only print it.
            errors.append(error)

    callback = CALLBACK(other)
    begun: list[int] = []
    try:
        # One call into C both starts the team and records that, so Ctrl-C can't come in between.
        begun.extend(map(openmp.GOMP_parallel_start, [callback], [None], [torch.get_num_threads()]))
        work()
    finally:
        if begun:
            openmp.GOMP_parallel_end()
    if errors:
        raise errors[0]


def _on_pool(work: Callable[[], None], count: int) -> None:
    others = [_pool(os.getpid()).submit(work) for _ in range(count)]
    try:
        work()
    finally:
        started = [other for other in others if not other.cancel()]
        wait(started)  # Even on Ctrl-C: they write to tensors that are about to be freed.
    for other in started:
        other.result()


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """A decaying state passes through denormals, which are many times slower. The setting is per thread."""
    before = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads don't survive a fork."""
    return ThreadPoolExecutor(MOST_PARTS - 1, "kbench.nn")
