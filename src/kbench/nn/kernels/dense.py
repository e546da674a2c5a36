"""Matrix products, RMSNorm, and from them a layer's second half: x + SwiGLU(RMSNorm(x)).

The products here are small, and a BLAS library spends much of its time packing them. The hidden units are
taken a few tokens and a few units at a time, so that they stay in the first-level cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kbench.nn import kernels
from kbench.nn.kernels.simd import (
    AVX512,
    EIGHT,
    SIXTEEN,
    THIRTY_TWO,
    Floats,
    Lanes,
    add_to,
    copy,
    inlined,
    inverse_root,
    load,
    routine,
    sigmoid,
    store,
    total,
    zeros,
)

RMS_EPSILON = 1e-5
TOKENS, UNITS = 48, 32  # Of the hidden layer, at a time.
MOST_KEPT = 6 << 20  # Numbers for the backward pass. More are slower to keep than to compute again.


@inlined
def _start(c: Floats, add: bool, Wide: Lanes) -> Any:
    return load(c, Wide) if add else zeros(Wide)


@inlined
def _columns(a: Any, b: Any, c: Any, rows: int, inner: int, add: bool, Wide: Lanes) -> None:
    """One vector's width of a product. Six rows of two registers each keep the multipliers busy."""
    (left, down, across), (right, right_row), (out, out_row) = a, b, c
    while rows >= 6 and rows != 8:
        c0, c1, c2 = out, out + out_row, out + 2 * out_row
        c3, c4, c5 = out + 3 * out_row, out + 4 * out_row, out + 5 * out_row
        s0, s1, s2 = _start(c0, add, Wide), _start(c1, add, Wide), _start(c2, add, Wide)
        s3, s4, s5 = _start(c3, add, Wide), _start(c4, add, Wide), _start(c5, add, Wide)
        for k in range(inner):
            x, y = left + k * across, load(right + k * right_row, Wide)
            s0 += x[0] * y
            s1 += x[down] * y
            s2 += x[2 * down] * y
            s3 += x[3 * down] * y
            s4 += x[4 * down] * y
            s5 += x[5 * down] * y
        store(c0, s0)
        store(c1, s1)
        store(c2, s2)
        store(c3, s3)
        store(c4, s4)
        store(c5, s5)
        left, out, rows = left + 6 * down, out + 6 * out_row, rows - 6
    while rows > 0:
        # Past the end, the last row is computed again.
        r1, r2, r3 = min(1, rows - 1), min(2, rows - 1), min(3, rows - 1)
        c0, c1, c2, c3 = out, out + r1 * out_row, out + r2 * out_row, out + r3 * out_row
        s0, s1 = _start(c0, add, Wide), _start(c1, add, Wide)
        s2, s3 = _start(c2, add, Wide), _start(c3, add, Wide)
        for k in range(inner):
            x, y = left + k * across, load(right + k * right_row, Wide)
            s0 += x[0] * y
            s1 += x[r1 * down] * y
            s2 += x[r2 * down] * y
            s3 += x[r3 * down] * y
        store(c0, s0)
        store(c1, s1)
        store(c2, s2)
        store(c3, s3)
        left, out, rows = left + 4 * down, out + 4 * out_row, rows - 4


@routine
def multiply(a: Any, b: Any, c: Any, rows: int, inner: int, columns: int, add: bool) -> None:
    """c [rows, columns] = a [rows, inner] b [inner, columns], plus c if `add`. `columns` is a multiple of 8.

    Each matrix is a pointer and the distance between its rows. `a` has that between its columns too, so it
    can be a transpose.
    """
    wide = columns - columns % 32 if AVX512 else 0
    for j in range(0, wide, 32):
        _columns(a, (b[0] + j, b[1]), (c[0] + j, c[1]), rows, inner, add, THIRTY_TWO)
    for j in range(wide, columns - 8, 16):
        _columns(a, (b[0] + j, b[1]), (c[0] + j, c[1]), rows, inner, add, SIXTEEN)
    if columns % 16:
        _columns(a, (b[0] + (columns - 8), b[1]), (c[0] + (columns - 8), c[1]), rows, inner, add, EIGHT)


@routine
def normalise(x: Floats, weight: Floats, normed: Floats, scales: Floats, rows: int, width: int) -> None:
    """RMSNorm. `scales` gets each row's 1 / RMS."""
    for t in range(rows):
        squares = zeros(EIGHT)
        for i in range(t * width, (t + 1) * width, 8):
            squares += load(x + i, EIGHT) * load(x + i, EIGHT)
        scales[t] = inverse_root(total(squares) / width + RMS_EPSILON)
    for t in range(rows):
        for i in range(0, width, 8):
            store(
                normed + t * width + i, load(x + t * width + i, EIGHT) * scales[t] * load(weight + i, EIGHT)
            )


@routine
def normalise_back(
    x: Floats, weight: Floats, scales: Floats, grad: Floats, d_weight: Floats, rows: int, width: int
) -> None:
    """Turn `grad` from the gradient of the normed rows into that of `x`, and add to the weight's."""
    for t in range(rows):
        row, d_row, scale, overlap = x + t * width, grad + t * width, scales[t], zeros(EIGHT)
        for i in range(0, width, 8):
            product = load(d_row + i, EIGHT) * load(row + i, EIGHT) * scale
            add_to(d_weight + i, product, EIGHT)
            overlap += product * load(weight + i, EIGHT)
        along = total(overlap) * scale / width
        for i in range(0, width, 8):
            d_unit = load(d_row + i, EIGHT) * load(weight + i, EIGHT)
            store(d_row + i, (d_unit - along * load(row + i, EIGHT)) * scale)


@routine
def accumulate(source: Floats, target: Floats, count: int) -> None:
    for i in range(0, count, 8):
        add_to(target + i, load(source + i, EIGHT), EIGHT)


@inlined
def _carve(scratch: Floats) -> Any:
    """The scales, room for gates and values, their product [TOKENS, UNITS], and the normed input."""
    spare = scratch + TOKENS
    return scratch, spare, spare + 2 * TOKENS * UNITS, spare + 3 * TOKENS * UNITS


@inlined
def _project(normed: Floats, up: Floats, unit: int, hidden: int, out: Floats, rows: int, width: int) -> None:
    """Gates and then values, from `up` in blocks of [width, UNITS]."""
    for half in range(2):
        block = up + (half * hidden + unit) * width
        target = out + half * rows * UNITS
        multiply((normed, width, 1), (block, UNITS), (target, UNITS), rows, width, UNITS, False)


def _forward(_: int, start: int, stop: int, scratch: Floats, tensors: Any, sizes: Any, Wide: Lanes) -> None:
    (x, norm, up_blocks, down_transposed, y, kept), (width, hidden, keeps) = tensors, sizes
    scales, spare, product, normed = _carve(scratch)
    for first in range(start, stop, TOKENS):
        rows, at = min(TOKENS, stop - first), first * width
        normalise(x + at, norm, normed, scales, rows, width)
        copy(x + at, y + at, rows * width)
        for unit in range(0, hidden, UNITS):
            gates = kept + 2 * (first * hidden + unit * rows) if keeps else spare
            _project(normed, up_blocks, unit, hidden, gates, rows, width)
            for i in range(0, rows * UNITS, UNITS):
                gate = load(gates + i, Wide)
                store(product + i, gate * load(gates + rows * UNITS + i, Wide) * sigmoid(gate))
            down = down_transposed + unit * width
            multiply((product, UNITS, 1), (down, width), (y + at, width), rows, UNITS, width, True)


def _backward(
    part: int, start: int, stop: int, scratch: Floats, tensors: Any, sizes: Any, Wide: Lanes
) -> None:
    (x, norm, up_blocks, up, down_blocks, kept, d_y, d_x, sums), (width, hidden, keeps) = tensors, sizes
    scales, spare, product, normed = _carve(scratch)
    d_norm = sums + part * (1 + 3 * hidden) * width
    d_up, d_down = d_norm + width, d_norm + (1 + 2 * hidden) * width
    for first in range(start, stop, TOKENS):
        rows, at = min(TOKENS, stop - first), first * width
        normalise(x + at, norm, normed, scales, rows, width)
        for unit in range(0, hidden, UNITS):
            gates, area = kept + 2 * (first * hidden + unit * rows) if keeps else spare, rows * UNITS
            if not keeps:
                _project(normed, up_blocks, unit, hidden, gates, rows, width)
            down = down_blocks + unit * width
            multiply((d_y + at, width, 1), (down, UNITS), (product, UNITS), rows, width, UNITS, False)
            # `spare` gets the gradients of gates and values, and the product replaces its own gradient.
            for i in range(0, area, UNITS):
                gate = load(gates + i, Wide)
                opening = sigmoid(gate)
                silu, value, d_product = gate * opening, load(gates + area + i, Wide), load(product + i, Wide)
                store(spare + i, d_product * value * (opening + silu * (1 - opening)))
                store(spare + area + i, d_product * silu)
                store(product + i, silu * value)
            target = d_down + unit * width
            multiply((product, 1, UNITS), (d_y + at, width), (target, width), UNITS, rows, width, True)
            for half in range(2):
                grad, block = spare + half * area, (half * hidden + unit) * width
                multiply((grad, 1, UNITS), (normed, width), (d_up + block, width), UNITS, rows, width, True)
                add = unit + half > 0
                multiply((grad, UNITS, 1), (up + block, width), (d_x + at, width), rows, UNITS, width, add)
        normalise_back(x + at, norm, scales, d_x + at, d_norm, rows, width)
        accumulate(d_y + at, d_x + at, rows * width)


def _norm_forward(_: int, start: int, stop: int, __: Floats, tensors: Any, sizes: Any, ___: Lanes) -> None:
    (x, weight, y, scales), at = tensors, start * sizes[0]
    normalise(x + at, weight, y + at, scales + start, stop - start, sizes[0])


def _norm_backward(part: int, start: int, stop: int, _: Floats, tensors: Any, sizes: Any, __: Lanes) -> None:
    (x, weight, scales, grad, sums), at = tensors, start * sizes[0]
    normalise_back(x + at, weight, scales + start, grad + at, sums + part * sizes[0], stop - start, sizes[0])


def _parts(x: Tensor) -> list[tuple[int, int]]:
    tokens = x.numel() // x.shape[-1]
    return kernels.split(tokens, tokens)


def _launch(kernel: Any, hidden: int, keeps: bool, x: Tensor, *tensors: Tensor) -> None:
    width = x.shape[-1]
    scratch = TOKENS * (1 + 3 * UNITS + width)
    kernels.launch(kernel, UNITS, _parts(x), scratch, (x, *tensors), (width, hidden, int(keeps)))


def _blocks(matrix: Tensor) -> Tensor:
    """[units, width] as [units / UNITS, width, UNITS]."""
    return torch.unflatten(matrix, 0, (-1, UNITS)).mT.contiguous()


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: bool, x: Tensor, norm: Tensor, up: Tensor, down: Tensor) -> Tensor:
        y, up_blocks, count = torch.empty_like(x), _blocks(up), x.numel() // len(down) * len(up)
        kept = x.new_empty(count if training and count <= MOST_KEPT else 0)
        ctx.save_for_backward(x, norm, up_blocks, up, down, kept)
        _launch(_forward, down.shape[1], len(kept) > 0, x, norm, up_blocks, down.T.contiguous(), y, kept)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, norm, up_blocks, up, down, kept = ctx.saved_tensors
        width, hidden = down.shape
        d_x, sums = torch.empty_like(x), x.new_zeros(len(_parts(x)), 1 + 3 * hidden, width)
        weights = norm, up_blocks, up, _blocks(down.T)
        _launch(_backward, hidden, len(kept) > 0, x, *weights, kept, d_y.contiguous(), d_x, sums)
        d_norm, d_up, d_down = sums.sum(0).split_with_sizes([1, 2 * hidden, hidden])
        return None, d_x, d_norm[0], d_up, d_down.T


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        y, scales = torch.empty_like(x), x.new_empty(x.shape[:-1])
        ctx.save_for_backward(x, weight, scales)
        kernels.launch(_norm_forward, 8, _parts(x), 0, (x, weight, y, scales), (len(weight),))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, weight, scales = ctx.saved_tensors
        d_x, sums = d_y.clone(memory_format=torch.contiguous_format), x.new_zeros(len(_parts(x)), len(weight))
        kernels.launch(_norm_backward, 8, _parts(x), 0, (x, weight, scales, d_x, sums), (len(weight),))
        return d_x, sums.sum(0)


class RMSNorm(torch.nn.RMSNorm):
    """torch's, which on the CPU takes a dozen passes over its input, in one."""

    def __init__(self, width: int) -> None:
        super().__init__(width, RMS_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] == self.weight.shape and x.shape[-1] % 8 == 0 and kernels.usable(x, self.weight):
            return kernels.apply(_Norm, x.contiguous(), self.weight)[0]
        return super().forward(x)


def fits(x: Tensor, norm: Tensor, up: Tensor, down: Tensor) -> bool:
    width, hidden = down.shape
    shapes = x.shape[-1:] == norm.shape == (width,) and up.shape == (2 * hidden, width)
    return shapes and width % 8 == 0 and hidden % UNITS == 0 and kernels.usable(x, norm, up, down)


def add_swiglu(x: Tensor, norm: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """For x [..., width] and weights that `fits` accepts. `up` has the gates' rows, then the values'."""
    tensors = (tensor.contiguous() for tensor in (x, norm, up, down))
    return kernels.apply(_SwiGLU, torch.is_grad_enabled(), *tensors)[0]
