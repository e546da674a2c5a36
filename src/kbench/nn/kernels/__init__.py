"""The CPU kernels: when they are used, and how they are compiled and spread over threads."""

import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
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


def padded(size: int) -> int:
    """Kernels work on whole vectors of eight."""
    return -(-size // 8) * 8


def pad(x: Tensor, *sizes: int) -> Tensor:
    """`x`, contiguous, with zeros that bring its last axes to `sizes`."""
    extra = [n for axis, size in enumerate(reversed(sizes)) for n in (0, size - x.shape[-1 - axis])]
    return (torch.nn.functional.pad(x, extra) if any(extra) else x).contiguous()


def split(rows: int, tokens: int) -> list[tuple[int, int]]:
    """Ranges of rows. They don't depend on the number of threads, so neither does the order of any sum."""
    most = max(1, min(MOST_PARTS, rows, tokens // PART_TOKENS))
    count = 1 << (most.bit_length() - 1)
    return [(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def launch(
    kernel: Callable[..., None], lanes: int, parts: list[tuple[int, int]], scratch: int, *arguments: Any
) -> None:
    """Call `kernel(part, start, stop, scratch, *arguments, Vector(lanes))` for each part, on torch's threads.

    A tensor, which must be contiguous float32, is passed as a pointer. Each thread has `scratch` numbers.
    """
    compiled = _compiled(kernel, lanes)
    values = [_address(x) if isinstance(x, Tensor) else x for x in arguments]
    waiting = iter(list(enumerate(parts)))

    def work() -> None:
        memory = torch.empty(scratch, dtype=torch.float32, device="cpu")
        with _flushing_denormals():
            for part, (start, stop) in waiting:
                compiled(part, start, stop, memory.data_ptr(), *values, None)

    others = [_pool(os.getpid()).submit(work) for _ in range(min(torch.get_num_threads(), len(parts)) - 1)]
    try:
        work()
    finally:
        if started := [other for other in others if not other.cancel()]:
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
def _compiled(kernel: FunctionType, lanes: int) -> Callable[..., None]:
    """Machine code, from Numba's cache on disk if it is there. The annotations give the signature."""
    known = {"Floats": simd.POINTER, "int": numba.int64, "float": numba.float32}
    known["Lanes"] = numba.types.TypeRef(simd.Vector(lanes))
    signature = tuple(known[kind] for name, kind in kernel.__annotations__.items() if name != "return")
    # Numba names cache files after the function, and overlooks changes to the files that it calls into.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    named = FunctionType(kernel.__code__, kernel.__globals__)
    named.__qualname__ = f"{kernel.__name__}_{lanes}_{hashlib.sha256(sources).hexdigest()[:12]}"
    try:
        dispatcher = numba.njit(nogil=True, cache=True, **simd.OPTIONS)(named)
    except RuntimeError:  # No folder can be written to.
        dispatcher = numba.njit(nogil=True, **simd.OPTIONS)(named)
    return dispatcher.compile(signature)
