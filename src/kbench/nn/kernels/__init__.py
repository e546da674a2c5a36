"""The CPU kernels: when they are used, and how they are compiled and spread over threads."""

import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from torch import Tensor

from kbench.nn.kernels import simd

MOST_PARTS = 8
PART_TOKENS = 256  # Fewer take less time than waking a thread does.
CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_plain = ContextVar("plain", default=False)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Use no CPU kernel, but the torch code that other devices run. `KBENCH_PLAIN_TORCH=1` does so always."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


def usable(*tensors: Tensor) -> bool:
    forced = _plain.get() or os.environ.get("KBENCH_PLAIN_TORCH", "") not in ("", "0")
    return not forced and all(x.is_cpu and x.dtype == torch.float32 and x.numel() for x in tensors)


def apply(function: Any, *inputs: Any) -> tuple[Tensor, ...]:
    """The results of a torch.autograd.Function."""
    results = function.apply(*inputs)
    return results if isinstance(results, tuple) else (results,)


def padded(size: int) -> int:
    """Kernels work on whole vectors of eight."""
    return -(-size // 8) * 8


def pad(x: Tensor, *sizes: int) -> Tensor:
    """`x`, contiguous, with its last axes brought to `sizes`: by zeros, or cut short."""
    if x.shape[-len(sizes) :] == sizes:
        return x.contiguous()
    extra = [n for axis, size in enumerate(reversed(sizes)) for n in (0, size - x.shape[-1 - axis])]
    return torch.nn.functional.pad(x, extra).contiguous()


def split(rows: int, tokens: int) -> list[tuple[int, int]]:
    """Ranges of rows. They don't depend on the number of threads, so neither does the order of any sum."""
    most = max(1, min(MOST_PARTS, rows, tokens // PART_TOKENS))
    count = 1 << (most.bit_length() - 1)
    return [(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def launch(
    kernel: Callable[..., None],
    lanes: int,
    parts: list[tuple[int, int]],
    scratch: int,
    tensors: tuple[Tensor, ...],
    sizes: tuple[int, ...],
) -> None:
    """Call `kernel(part, start, stop, scratch, tensors, sizes, Vector(lanes))` for each part, on threads.

    `tensors`, which must be contiguous float32, are passed as pointers, and `sizes` are integers. Each
    thread has `scratch` numbers of its own.
    """
    compiled = _compiled(kernel, lanes, len(tensors), type(sizes), len(sizes))
    pointers = tuple(map(_address, tensors))
    waiting = iter(list(enumerate(parts)))

    def work() -> None:
        memory = torch.empty(scratch, dtype=torch.float32, device="cpu")
        with _flushing_denormals():
            for part, (start, stop) in waiting:
                compiled(part, start, stop, memory.data_ptr(), pointers, sizes, None)

    if len(parts) == 1 or torch.get_num_threads() == 1:
        work()
    elif openmp := _openmp():
        _on_openmp(openmp, work)
    else:
        _on_pool(work, min(torch.get_num_threads(), len(parts)) - 1)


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


def _address(tensor: Tensor) -> int:
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()):
        raise ValueError(
            f"A kernel takes contiguous float32 on the CPU, not {tensor.dtype} on {tensor.device}."
        )
    return tensor.data_ptr()


@contextmanager
def _flushing_denormals() -> Iterator[None]:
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


@functools.cache
def _compiled(kernel: Any, lanes: int, tensors: int, record: type, sizes: int) -> Any:
    """Machine code, from Numba's cache on disk if it is there."""
    # glibc returns freed memory to the system, and each step would fault it back in, unless it has once
    # seen a larger block freed. This one is never touched.
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
    types = numba.types
    pointers, integers = types.UniTuple(simd.POINTER, tensors), [types.int64] * sizes
    signature = (
        *[types.int64] * 3,
        simd.POINTER,
        pointers,
        types.BaseTuple.from_types(integers, record),
        types.TypeRef(simd.Vector(lanes)),
    )
    # Numba names cache files after the function, and overlooks changes to the files that it calls into.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    named = FunctionType(kernel.__code__, kernel.__globals__)
    named.__qualname__ = f"{kernel.__name__}_{lanes}_{hashlib.sha256(sources).hexdigest()[:12]}"
    try:
        dispatcher = numba.njit(nogil=True, cache=True, **simd.OPTIONS)(named)
    except RuntimeError:  # No folder can be written to.
        dispatcher = numba.njit(nogil=True, **simd.OPTIONS)(named)
    return dispatcher.compile(signature)
