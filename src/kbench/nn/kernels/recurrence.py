"""The recurrence on the CPU: one row's state at a time, so that it stays in the first-level cache.

A row of the state is one vector, of type `Row`. `inputs` point at a sequence's q, k, v, decay and erase, and
`sizes` are K and the distances from one token to the next among keys and among values. Only tokens from
`first` on have an output.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kbench.nn import kernels
from kbench.nn.kernels.simd import (
    EIGHT,
    Floats,
    Lanes,
    Values,
    copy,
    dot,
    inlined,
    load,
    partial_dot,
    routine,
    row_sums,
    size,
    store,
    zeros,
)

CHUNK = 96  # The backward pass recomputes this many states at a time, from one that it kept.


def scratch_size(length: int, keys: int, values: int) -> int:
    """What `differentiate` needs. `advance` needs less."""
    return 33 * keys + CHUNK * values + (min(length, CHUNK) + length // CHUNK + 1) * keys * values


@inlined
def _read(state: Floats, key: Floats, keys: int, Row: Lanes) -> Values:
    """Sᵀ key, in two sums so that neither waits for the other."""
    even, odd = zeros(Row), zeros(Row)
    for i in range(0, keys, 2):
        even += key[i] * load(state + i * size(Row), Row)
        odd += key[i + 1] * load(state + (i + 1) * size(Row), Row)
    return even + odd


@inlined
def _multiply(a: Floats, b: Floats, product: Floats, count: int) -> None:
    for i in range(0, count, 8):
        store(product + i, load(a + i, EIGHT) * load(b + i, EIGHT))


@routine
def advance(
    inputs: Any,
    sizes: Any,
    start: int,
    stop: int,
    first: int,
    out: Floats,
    source: Floats,
    target: Floats,
    keep: int,
    scratch: Floats,
    Row: Lanes,
) -> None:
    """Go from the state `source` through tokens `start` to `stop`, at least one, to the state `target`.

    If `keep` is 1, every state is kept, one after another, and each v − Sᵀ erase too, from `scratch + 33 K`.
    """
    q, k, v, decay, erase = inputs
    keys, key_stride, value_stride = sizes
    _multiply(erase + start * key_stride, decay + start * key_stride, scratch, keys)
    erased = _read(source, scratch, keys, Row)
    for t in range(start, stop):
        here, ahead = t * key_stride, min(t + 1, stop - 1) * key_stride
        written = load(v + t * value_stride, Row) - erased
        store(scratch + 33 * keys + keep * (t - start) * size(Row), written)
        # The next token's Sᵀ erase is summed while each row is in registers.
        _multiply(erase + ahead, decay + ahead, scratch, keys)
        erased = zeros(Row)
        for i in range(keys):
            row = decay[here + i] * load(source + i * size(Row), Row) + k[here + i] * written
            store(target + i * size(Row), row)
            erased += scratch[i] * row
        if t >= first:
            store(out + (t - first) * value_stride, _read(target, q + here, keys, Row))
        source, target = target, target + keep * keys * size(Row)


@inlined
def _step_back(
    inputs: Any,
    grads: Any,
    keys: int,
    here: int,
    before: Floats,
    written: Values,
    has_out: bool,
    d_out: Values,
    d_state: Floats,
    sums: Floats,
    Row: Lanes,
) -> Values:
    """One token's gradients, given the state `before` it. Returns v's."""
    q, k, _, decay, erase = inputs
    d_q, d_k, _, d_decay, d_erase = grads
    for_q, for_k, for_decay, for_erase = sums, sums + 8 * keys, sums + 16 * keys, sums + 24 * keys
    d_v = zeros(Row)
    for i in range(keys):
        d_row = load(d_state + i * size(Row), Row)
        if has_out:
            d_row += q[here + i] * d_out
            store(d_state + i * size(Row), d_row)
        d_v += k[here + i] * d_row
        store(for_k + 8 * i, partial_dot(d_row, written))
    for i in range(keys):
        row = load(before + i * size(Row), Row)
        d_row = load(d_state + i * size(Row), Row) - erase[here + i] * d_v
        store(d_state + i * size(Row), decay[here + i] * d_row)
        store(for_decay + 8 * i, partial_dot(row, d_row))
        store(for_erase + 8 * i, partial_dot(row, d_v))
        if has_out:
            store(for_q + 8 * i, partial_dot(row, d_out))
    overlap = dot(written, d_out)
    for i in range(0, keys, 8):
        at, factor = here + i, load(decay + here + i, EIGHT)
        store(d_k + at, row_sums(for_k + 8 * i))
        store(d_decay + at, row_sums(for_decay + 8 * i))
        store(d_erase + at, 0 - factor * row_sums(for_erase + 8 * i))
        if has_out:
            store(d_q + at, factor * row_sums(for_q + 8 * i) + overlap * load(k + at, EIGHT))
    return d_v


@routine
def differentiate(
    inputs: Any,
    grads: Any,
    sizes: Any,
    length: int,
    first: int,
    d_out: Floats,
    state: Floats,
    d_state: Floats,
    scratch: Floats,
    Row: Lanes,
) -> None:
    """Fill `grads`, q's from `first` on, and turn `d_state` from the last state's gradient into `state`'s."""
    keys, key_stride, value_stride = sizes
    area, chunks = keys * size(Row), (length - 1) // CHUNK + 1
    sums, writes = scratch + keys, scratch + 33 * keys
    history = writes + CHUNK * size(Row)
    kept = history + min(length, CHUNK) * area
    copy(state, kept, area)
    for chunk in range(chunks - 1):
        start, source = chunk * CHUNK, kept + chunk * area
        advance(inputs, sizes, start, start + CHUNK, length, d_out, source, source + area, 0, scratch, Row)
    for chunk in range(chunks - 1, -1, -1):
        start, source = chunk * CHUNK, kept + chunk * area
        stop = min(start + CHUNK, length)
        advance(inputs, sizes, start, stop, length, d_out, source, history, 1, scratch, Row)
        for t in range(stop - 1, start - 1, -1):
            before = history + (t - start - 1) * area if t > start else source
            written, here = load(writes + (t - start) * size(Row), Row), t * key_stride
            if t >= first:  # Two calls, so that each is compiled without the other's branches.
                d = load(d_out + (t - first) * value_stride, Row)
                d_v = _step_back(inputs, grads, keys, here, before, written, True, d, d_state, sums, Row)
            else:
                d = zeros(Row)
                d_v = _step_back(inputs, grads, keys, here, before, written, False, d, d_state, sums, Row)
            store(grads[2] + t * value_stride, d_v)


def _forward(_: int, start: int, stop: int, scratch: Floats, tensors: Any, shape: Any, Row: Lanes) -> None:
    (q, k, v, decay, erase, state, out, last), (length, heads, keys) = tensors, shape
    sizes = keys, heads * keys, heads * size(Row)
    for row in range(start, stop):
        token = row // heads * length * heads + row % heads
        i, j, s = token * keys, token * size(Row), row * keys * size(Row)
        inputs = q + i, k + i, v + j, decay + i, erase + i
        advance(inputs, sizes, 0, length, 0, out + j, state + s, last + s, 0, scratch, Row)


def _backward(_: int, start: int, stop: int, scratch: Floats, tensors: Any, shape: Any, Row: Lanes) -> None:
    q, k, v, decay, erase, state, d_q, d_k, d_v, d_decay, d_erase, d_state, d_out = tensors
    length, heads, keys = shape
    sizes = keys, heads * keys, heads * size(Row)
    for row in range(start, stop):
        token = row // heads * length * heads + row % heads
        i, j, s = token * keys, token * size(Row), row * keys * size(Row)
        inputs = q + i, k + i, v + j, decay + i, erase + i
        grads = d_q + i, d_k + i, d_v + j, d_decay + i, d_erase + i
        differentiate(inputs, grads, sizes, length, 0, d_out + j, state + s, d_state + s, scratch, Row)


def _launch(kernel: Any, *tensors: Tensor) -> None:
    (batch, length, heads, keys), values = tensors[0].shape, tensors[2].shape[3]
    parts = kernels.split(batch * heads, batch * heads * length)
    kernels.launch(kernel, values, parts, scratch_size(length, keys, values), tensors, (length, heads, keys))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        out, last = torch.empty_like(inputs[2]), torch.empty_like(inputs[5])
        _launch(_forward, *inputs, out, last)
        return out, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        grads = *map(torch.empty_like, inputs[:5]), d_last.clone(memory_format=torch.contiguous_format)
        _launch(_backward, *inputs, *grads, d_out.contiguous())
        return grads


def scan(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, erase: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """`kbench.nn.scan`, for checked float32 arguments."""
    keys, values = state.shape[2:]
    sizes = kernels.padded(keys), kernels.padded(values)
    q, k, decay, erase = (kernels.pad(x, sizes[0]) for x in (q, k, decay, erase))
    out, state = kernels.apply(
        _Scan, q, k, kernels.pad(v, sizes[1]), decay, erase, kernels.pad(state, *sizes)
    )
    return kernels.pad(out, values), kernels.pad(state, keys, values)
