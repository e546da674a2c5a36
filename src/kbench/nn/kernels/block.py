"""A layer's first half, x + mixer(RMSNorm(x)), for the six recurrent mixers: one sample at a time.

All that lies between x and the result stays in the cache, and the backward pass computes it again. One
product gives z, whose columns are in groups of one `Row`: the step's, up to two sigmoid gates', k, v, q and
the output gate's. The first three rows of z are the convolution's carried inputs.

In the first layer x, and so z, depends on the token alone. There each part of the batch computes a table
of z for the tokens that it has, which are few.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kbench.nn import kernels
from kbench.nn.kernels import recurrence
from kbench.nn.kernels.dense import RMS_EPSILON, accumulate, multiply, normalise, normalise_back
from kbench.nn.kernels.recurrence import advance, differentiate
from kbench.nn.kernels.simd import (
    EIGHT,
    Floats,
    Lanes,
    add_to,
    copy,
    dot,
    exp,
    fill,
    inlined,
    inverse_root,
    load,
    routine,
    sigmoid,
    size,
    softplus,
    store,
    zeros,
)

L2_EPSILON = 1e-6

# Scratch memory has planes of [T, Row]. The first five are the scan's inputs, and the last five their
# gradients. SILU and SLOPE are three each, for k, v and q.
Q, K, V, DECAY, ERASE, SILU, SLOPE, STEP, GATED, D_OUT, GRAD, PLANES = 0, 1, 2, 3, 4, 5, 8, 11, 12, 13, 14, 19


class Weights(NamedTuple):
    """A layer's weights. A gate that has one row, not n, is one a head."""

    norm: Tensor  # [width]
    kvq: Tensor  # [3n, width]
    taps: Tensor  # [4, 3n]
    gate: Tensor  # [n, width]
    gate_bias: Tensor  # [n]
    out_norm: Tensor  # [n]
    output: Tensor  # [width, n]
    sigmoids: list[Tensor]  # Each [n, width]: none, one that both erases and writes, or one for each.
    decay: tuple[Tensor, Tensor, Tensor] | None  # The step's map [n, width] and bias [n], and the rate [1].
    step_writes: bool
    keys: int  # q is scaled by its inverse root.


class Plan(NamedTuple):
    length: int
    first: int  # The first token that has an output.
    width: int
    channels: int  # n, without padding.
    keys: int
    decays: int
    sigmoids: int
    step_writes: int
    repeats: int  # Rows of x to a row of the state.
    resumes: int  # 0 if there is no state yet, and one row of zeros stands for it.
    carries: int  # 0 if the next state isn't wanted.
    vocabulary: int  # 0 unless x is an embedding.
    table_rows: int  # The most distinct tokens that a part can have.


@inlined
def _columns(plan: Plan, Row: Lanes) -> tuple[int, int]:
    """Where k's columns begin in z, and how many columns there are."""
    before = (plan.decays + plan.sigmoids) * size(Row)
    return before, before + 4 * size(Row)


@inlined
def _spans(plan: Plan, Row: Lanes) -> Any:
    """What is needed of z, as (first token, first column, columns): only outputs need q and their gate."""
    late = _columns(plan, Row)[0] + 2 * size(Row)
    return (0 * late, 0 * late, late), (max(0, plan.first - 3), late, 2 * size(Row))


@inlined
def _unpack(packed: Floats, plan: Plan, Row: Lanes) -> Any:
    """The pointers into what `pack` made: the matrix, the output map, the norm, the taps, four vectors."""
    output = packed + _columns(plan, Row)[1] * plan.width
    norm = output + plan.width * size(Row)
    return packed, output, norm, norm + plan.width, norm + plan.width + 12 * size(Row)


@inlined
def _carve(scratch: Floats, plan: Plan, Row: Lanes) -> Any:
    """The planes, the normed input, its scales, z, z's gradient, a state, and the scan's own scratch."""
    area = (plan.length + 3) * _columns(plan, Row)[1]
    normed = scratch + PLANES * plan.length * size(Row)
    scales = normed + plan.length * plan.width
    z = scales + (plan.length + 15) // 16 * 16
    return scratch, normed, scales, z, z + area, z + 2 * area, z + 2 * area + size(Row) * size(Row)


@inlined
def _carve_table(scratch: Floats, plan: Plan, Row: Lanes) -> Any:
    """For distinct tokens: z, its gradient, x, x normed, the gradient of both, the scales and where the token
    first comes. Then each token's row among these, and the end. Floats hold these integers exactly.
    """
    rows = plan.table_rows
    large, small = rows * _columns(plan, Row)[1], rows * plan.width
    x = scratch + 2 * large
    scales = x + 3 * small
    places = scales + 2 * rows
    end = places + (plan.vocabulary + 15) // 16 * 16
    return scratch, scratch + large, x, x + small, x + 2 * small, scales, scales + rows, places, end


def _scratch_size(plan: Plan, lanes: int) -> int:
    table = plan.table_rows * (14 * lanes + 3 * plan.width + 2) + plan.vocabulary + 16
    sample = (plan.length + 16) * ((PLANES + 14) * lanes + plan.width + 1) + lanes * lanes
    return table + sample + recurrence.scratch_size(plan.length, lanes, lanes)


@inlined
def _five(planes: Floats, plane: int) -> Any:
    return planes, planes + plane, planes + 2 * plane, planes + 3 * plane, planes + 4 * plane


@routine
def _tabulate(
    x: Floats, ids: Floats, count: int, norm: Floats, transposed: Floats, table: Any, plan: Plan, Row: Lanes
) -> int:
    """Fill the table from `count` tokens. Returns how many are distinct."""
    z, _, distinct, normed, _, scales, origins, places, _ = table
    width, columns, rows = plan.width, _columns(plan, Row)[1], 0
    fill(places, -1.0, plan.vocabulary)
    for t in range(count):
        if places[int(ids[t])] < 0:
            places[int(ids[t])], origins[rows] = rows, t
            copy(x + t * width, distinct + rows * width, width)
            rows += 1
    normalise(distinct, norm, normed, scales, rows, width)
    multiply((normed, width, 1), (transposed, columns), (z, columns), rows, width, columns, False)
    fill(table[1], 0.0, rows * columns)
    return rows


@routine
def _tabulate_back(
    d_x: Floats, rows: int, packed: Floats, d_packed: Floats, table: Any, plan: Plan, Row: Lanes
) -> None:
    """A token's whole gradient goes to where it first comes: the embedding would add them up anyway."""
    _, d_z, distinct, normed, grad, scales, origins, _, _ = table
    width, columns = plan.width, _columns(plan, Row)[1]
    norm, d_norm = _unpack(packed, plan, Row)[2], _unpack(d_packed, plan, Row)[2]
    multiply((d_z, 1, columns), (normed, width), (d_packed, width), columns, rows, width, True)
    multiply((d_z, columns, 1), (packed, width), (grad, width), rows, columns, width, False)
    normalise_back(distinct, norm, scales, grad, d_norm, rows, width)
    for i in range(rows):
        accumulate(grad + i * width, d_x + int(origins[i]) * width, width)


@routine
def _project(
    x: Floats, ids: Floats, norm: Floats, transposed: Floats, table: Any, plan: Plan, Row: Lanes
) -> None:
    """From a sample's x to z."""
    length, width, columns = plan.length, plan.width, _columns(plan, Row)[1]
    _, normed, scales, z, _, _, _ = _carve(table[8], plan, Row)
    if plan.vocabulary:
        for t in range(length):
            source = table[0] + int(table[7][int(ids[t])]) * columns
            for i in range(0, columns, size(Row)):
                store(z + (t + 3) * columns + i, load(source + i, Row))
        return
    normalise(x, norm, normed, scales, length, width)
    for t, column, count in _spans(plan, Row):
        source, target = (normed + t * width, width, 1), (z + (t + 3) * columns + column, columns)
        multiply(source, (transposed + column, columns), target, length - t, width, count, False)


@routine
def _project_back(
    x: Floats, ids: Floats, d_x: Floats, packed: Floats, d_packed: Floats, table: Any, plan: Plan, Row: Lanes
) -> None:
    length, width, columns = plan.length, plan.width, _columns(plan, Row)[1]
    _, normed, scales, _, d_z, _, _ = _carve(table[8], plan, Row)
    for start, column, count in _spans(plan, Row):
        grad, at, i, rows = (
            d_z + (start + 3) * columns + column,
            column * width,
            start * width,
            length - start,
        )
        if plan.vocabulary:
            for t in range(rows):
                target = table[1] + int(table[7][int(ids[start + t])]) * columns + column
                for j in range(0, count, size(Row)):
                    add_to(target + j, load(grad + t * columns + j, Row), Row)
        else:
            multiply(
                (grad, 1, columns), (normed + i, width), (d_packed + at, width), count, rows, width, True
            )
            multiply(
                (grad, columns, 1), (packed + at, width), (d_x + i, width), rows, count, width, column > 0
            )
    if plan.vocabulary:
        fill(d_x, 0.0, length * width)
    else:
        norm, d_norm = _unpack(packed, plan, Row)[2], _unpack(d_packed, plan, Row)[2]
        normalise_back(x, norm, scales, d_x, d_norm, length, width)


@routine
def _prepare(recent: Floats, packed: Floats, scratch: Floats, plan: Plan, Row: Lanes) -> None:
    """From z to the scan's inputs. The gates' columns of z are left as their sigmoids."""
    length, first, n = plan.length, plan.first, size(Row)
    (kvq, columns), plane = _columns(plan, Row), length * n
    _, _, _, taps, vectors = _unpack(packed, plan, Row)
    planes, _, _, z, _, _, _ = _carve(scratch, plan, Row)
    tokens = z + 3 * columns
    for i in range(3):
        copy(recent + i * 3 * n, z + i * columns + kvq, 3 * n)
    for group in range(3):
        tap = taps + group * n
        for t in range(first if group == 2 else 0, length):
            at = z + t * columns + kvq + group * n
            y = load(at, Row) * load(tap, Row) + load(at + columns, Row) * load(tap + 3 * n, Row)
            y += load(at + 2 * columns, Row) * load(tap + 6 * n, Row)
            y += load(at + 3 * columns, Row) * load(tap + 9 * n, Row)
            opening = sigmoid(y)
            store(planes + (SILU + group) * plane + t * n, y * opening)
            store(planes + (SLOPE + group) * plane + t * n, opening + y * opening * (1 - opening))
    _to_unit(planes + SILU * plane, planes + K * plane, 0, length, 1, Row)
    _to_unit(planes + (SILU + 2) * plane, planes + Q * plane, first, length, plan.keys, Row)
    for t in range(first, length):
        gate = tokens + t * columns + (columns - n)
        store(gate, sigmoid(load(gate, Row) + load(vectors, Row)))
    if plan.decays:
        for t in range(length):
            step = softplus(load(tokens + t * columns, Row) + load(vectors + 2 * n, Row))
            store(planes + STEP * plane + t * n, step)
        for i in range(0, plane, n):
            step = load(planes + STEP * plane + i, Row)
            store(planes + DECAY * plane + i, exp(step * load(vectors + 3 * n, Row)))
    else:
        fill(planes + DECAY * plane, 1.0, plane)
    for column in range(plan.decays * n, kvq, n):
        for t in range(length):
            store(tokens + t * columns + column, sigmoid(load(tokens + t * columns + column, Row)))
    for t in range(length):
        at, value, erase = planes + t * n, load(planes + (SILU + 1) * plane + t * n, Row), zeros(Row)
        if plan.sigmoids:
            erase = load(at + K * plane, Row) * load(tokens + t * columns + plan.decays * n, Row)
            value = value * load(tokens + t * columns + (kvq - n), Row)
        if plan.step_writes:
            value = value * load(at + STEP * plane, Row)
        store(at + V * plane, value)
        store(at + ERASE * plane, erase)


@routine
def _to_unit(x: Floats, unit: Floats, start: int, stop: int, keys: int, Row: Lanes) -> None:
    """Rows of length `keys` to the power −½."""
    for i in range(start * size(Row), stop * size(Row), size(Row)):
        row = load(x + i, Row)
        store(unit + i, row * inverse_root((dot(row, row) + L2_EPSILON) * keys))


@routine
def _to_unit_back(
    x: Floats, grad: Floats, slope: Floats, start: int, stop: int, keys: int, Row: Lanes
) -> None:
    """Multiply `slope` by the gradient of `x`, given `grad`, that of `_to_unit`'s result."""
    for i in range(start * size(Row), stop * size(Row), size(Row)):
        row, d_unit = load(x + i, Row), load(grad + i, Row)
        square = dot(row, row) + L2_EPSILON
        d_row = (d_unit - row * (dot(row, d_unit) / square)) * inverse_root(square * keys)
        store(slope + i, load(slope + i, Row) * d_row)


@routine
def _convolve_back(
    grad: Floats,
    z: Floats,
    d_z: Floats,
    taps: Floats,
    d_taps: Floats,
    start: int,
    stop: int,
    columns: int,
    n: int,
) -> None:
    """For one of k, v and q, from the gradient `grad` [T, n] of tokens `start` to `stop`."""
    for j in range(0, n, 8):
        w0, w1 = load(taps + j, EIGHT), load(taps + 3 * n + j, EIGHT)
        w2, w3 = load(taps + 6 * n + j, EIGHT), load(taps + 9 * n + j, EIGHT)
        s0 = s1 = s2 = s3 = g1 = g2 = g3 = zeros(EIGHT)
        for t in range(start, stop + 3):
            g0 = load(grad + t * n + j, EIGHT) if t < stop else zeros(EIGHT)
            store(d_z + t * columns + j, w0 * g0 + w1 * g1 + w2 * g2 + w3 * g3)
            y = load(z + t * columns + j, EIGHT)
            s0, s1, s2, s3 = s0 + y * g0, s1 + y * g1, s2 + y * g2, s3 + y * g3
            g1, g2, g3 = g0, g1, g2
        add_to(d_taps + j, s0, EIGHT)
        add_to(d_taps + 3 * n + j, s1, EIGHT)
        add_to(d_taps + 6 * n + j, s2, EIGHT)
        add_to(d_taps + 9 * n + j, s3, EIGHT)


@routine
def _prepare_back(packed: Floats, d_packed: Floats, scratch: Floats, plan: Plan, Row: Lanes) -> None:
    """From the gradients of the scan's inputs to that of z, but for the output gate's columns."""
    length, first, n = plan.length, plan.first, size(Row)
    (kvq, columns), plane = _columns(plan, Row), length * n
    _, _, _, taps, vectors = _unpack(packed, plan, Row)
    _, _, _, d_taps, d_vectors = _unpack(d_packed, plan, Row)
    planes, _, _, z, d_z, _, _ = _carve(scratch, plan, Row)
    grads = planes + GRAD * plane
    for t in range(length):
        at, d_at, row, d_row = planes + t * n, grads + t * n, z + (t + 3) * columns, d_z + (t + 3) * columns
        value, d_value = load(at + (SILU + 1) * plane, Row), load(d_at + V * plane, Row)
        if plan.decays:
            step = load(at + STEP * plane, Row)
            d_log = load(d_at + DECAY * plane, Row) * load(at + DECAY * plane, Row)
            add_to(d_vectors + 3 * n, d_log * step, Row)
            d_step = d_log * load(vectors + 3 * n, Row)
            if plan.step_writes:
                d_step, d_value = d_step + d_value * value, d_value * step
            store(d_row, d_step)
        if plan.sigmoids:
            erase, d_erase = load(row + plan.decays * n, Row), load(d_at + ERASE * plane, Row)
            add_to(d_at + K * plane, d_erase * erase, Row)
            # One gate may do both jobs, so the second gradient is added.
            store(d_row + (kvq - n), zeros(Row))
            store(d_row + plan.decays * n, d_erase * load(at + ERASE * plane, Row) * (1 - erase))
            write = load(row + (kvq - n), Row)
            d_value = d_value * write
            add_to(d_row + (kvq - n), d_value * value * (1 - write), Row)
        store(at + (SLOPE + 1) * plane, load(at + (SLOPE + 1) * plane, Row) * d_value)
    if plan.decays:
        for i in range(3 * columns, (length + 3) * columns, columns):
            d_input = sigmoid(load(z + i, Row) + load(vectors + 2 * n, Row)) * load(d_z + i, Row)
            store(d_z + i, d_input)
            add_to(d_vectors + 2 * n, d_input, Row)
    silu, slope = planes + SILU * plane, planes + SLOPE * plane
    _to_unit_back(silu, grads + K * plane, slope, 0, length, 1, Row)
    _to_unit_back(silu + 2 * plane, grads + Q * plane, slope + 2 * plane, first, length, plan.keys, Row)
    for group in range(3):
        i, j, start = kvq + group * n, group * n, first if group == 2 else 0
        _convolve_back(slope + group * plane, z + i, d_z + i, taps + j, d_taps + j, start, length, columns, n)


def _forward(_: int, start: int, stop: int, scratch: Floats, tensors: Any, plan: Plan, Row: Lanes) -> None:
    x, ids, recent, memory, packed, transposed, output_transposed, out, y, next_recent, next_memory = tensors
    length, first, width, n = plan.length, plan.first, plan.width, size(Row)
    (kvq, columns), plane, wanted = _columns(plan, Row), length * n, length - first
    _, _, norm, _, vectors = _unpack(packed, plan, Row)
    table, begin, end = _carve_table(scratch, plan, Row), start * plan.repeats, stop * plan.repeats
    planes, _, _, z, _, spare, rest = _carve(table[8], plan, Row)
    gated = planes + GATED * plane
    if plan.vocabulary:
        at = begin * length
        _tabulate(x + at * width, ids + at, end * length - at, norm, transposed, table, plan, Row)
    for row in range(begin, end):
        own, shared = x + row * length * width, row // plan.repeats * plan.resumes
        _project(own, ids + row * length, norm, transposed, table, plan, Row)
        _prepare(recent + shared * 9 * n, packed, planes, plan, Row)
        read, target = out + row * wanted * n, next_memory + row * n * n if plan.carries else spare
        source = memory + shared * n * n
        advance(_five(planes, plane), (n, n, n), 0, length, first, read, source, target, 0, rest, Row)
        for t in range(wanted):
            value, gate = load(read + t * n, Row), load(z + ((first + t + 4) * columns - n), Row)
            scale = inverse_root(dot(value, value) / plan.channels + RMS_EPSILON)
            store(gated + t * n, value * gate * load(vectors + n, Row) * scale)
        result = y + row * wanted * width
        copy(own + first * width, result, wanted * width)
        multiply((gated, n, 1), (output_transposed, width), (result, width), wanted, n, width, True)
        for i in range(3 * plan.carries):
            copy(z + (length + i) * columns + kvq, next_recent + (3 * row + i) * 3 * n, 3 * n)


@routine
def _output_back(
    read: Floats, d_y: Floats, packed: Floats, d_packed: Floats, scratch: Floats, plan: Plan, Row: Lanes
) -> None:
    """From the result's gradient to those of the scan's output `read` and of the output gate's columns."""
    first, width, n, columns = plan.first, plan.width, size(Row), _columns(plan, Row)[1]
    plane, wanted = plan.length * n, plan.length - first
    _, output, _, _, vectors = _unpack(packed, plan, Row)
    _, d_output, _, _, d_vectors = _unpack(d_packed, plan, Row)
    planes, _, _, z, d_z, _, _ = _carve(scratch, plan, Row)
    gated, d_read = planes + GATED * plane, planes + D_OUT * plane
    multiply((d_y, width, 1), (output, n), (d_read, n), wanted, width, n, False)
    for t in range(wanted):
        at, value = (first + t + 4) * columns - n, load(read + t * n, Row)
        scale = inverse_root(dot(value, value) / plan.channels + RMS_EPSILON)
        unit, gate, weight = value * scale, load(z + at, Row), load(vectors + n, Row)
        d_normed = load(d_read + t * n, Row) * gate
        d_gate, d_unit = d_normed * unit * weight * (1 - gate), d_normed * weight
        store(gated + t * n, unit * weight * gate)
        store(d_z + at, d_gate)
        add_to(d_vectors, d_gate, Row)
        add_to(d_vectors + n, d_normed * unit, Row)
        store(d_read + t * n, (d_unit - unit * (dot(d_unit, unit) / plan.channels)) * scale)
    multiply((d_y, 1, width), (gated, n), (d_output, n), width, wanted, n, True)


def _backward(
    part: int, start: int, stop: int, scratch: Floats, tensors: Any, plan: Plan, Row: Lanes
) -> None:
    x, ids, recent, memory, packed, transposed, out, d_y, d_next_recent, d_next_memory = tensors[:10]
    d_x, d_recent, d_memory, sums = tensors[10:]
    length, first, width, n = plan.length, plan.first, plan.width, size(Row)
    (kvq, columns), plane, wanted = _columns(plan, Row), length * n, length - first
    norm, d_packed = _unpack(packed, plan, Row)[2], sums + part * ((columns + n + 1) * width + 16 * n)
    table, begin, end = _carve_table(scratch, plan, Row), start * plan.repeats, stop * plan.repeats
    planes, _, _, _, d_z, d_state, rest = _carve(table[8], plan, Row)
    inputs, grads, d_read = _five(planes, plane), _five(planes + GRAD * plane, plane), planes + D_OUT * plane
    (early, late, _), at, distinct = _spans(plan, Row)[1], begin * length, 0
    if plan.vocabulary:
        distinct = _tabulate(x + at * width, ids + at, end * length - at, norm, transposed, table, plan, Row)
    for row in range(begin, end):
        own, d_own, d_result = (
            x + row * length * width,
            d_x + row * length * width,
            d_y + row * wanted * width,
        )
        shared = row // plan.repeats * plan.resumes
        _project(own, ids + row * length, norm, transposed, table, plan, Row)
        _prepare(recent + shared * 9 * n, packed, planes, plan, Row)
        # The rows that are read below, and that have no gradient for q or for the output gate.
        fill(d_z, 0.0, 3 * columns)
        for t in range(early + 3, first + 3):
            fill(d_z + t * columns + late, 0.0, 2 * n)
        _output_back(out + row * wanted * n, d_result, packed, d_packed, planes, plan, Row)
        if plan.carries:
            copy(d_next_memory + row * n * n, d_state, n * n)
        else:
            fill(d_state, 0.0, n * n)
        source = memory + shared * n * n
        differentiate(inputs, grads, (n, n, n), length, first, d_read, source, d_state, rest, Row)
        _prepare_back(packed, d_packed, planes, plan, Row)
        for i in range(3 * plan.carries):
            accumulate(d_next_recent + (3 * row + i) * 3 * n, d_z + (length + i) * columns + kvq, 3 * n)
        if plan.resumes:
            accumulate(d_state, d_memory + shared * n * n, n * n)
            for i in range(3):
                accumulate(d_z + i * columns + kvq, d_recent + (3 * shared + i) * 3 * n, 3 * n)
        _project_back(own, ids + row * length, d_own, packed, d_packed, table, plan, Row)
        accumulate(d_result, d_own + first * width, wanted * width)
    if plan.vocabulary:
        _tabulate_back(d_x + at * width, distinct, packed, d_packed, table, plan, Row)


class Packed(NamedTuple):
    """`Weights` as the kernel takes them. They serve until a weight changes."""

    vector: Tensor  # All in one, so that one holds their gradients. Autograd takes it apart again.
    transposed: Tensor  # The two matrices again, for the forward pass.
    output_transposed: Tensor
    rule: tuple[int, int, int, int, int, int]  # A plan's fields from `width` to `step_writes`.


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: Any, x: Tensor, recent: Tensor, memory: Tensor, vector: Tensor) -> Any:
        ctx.plan, ctx.parts, ids, packed = setting
        plan, batch, n = ctx.plan, len(x), memory.shape[2]
        wanted, rows = plan.length - plan.first, batch * plan.carries
        out = x.new_empty(batch, wanted, n)
        results = x.new_empty(batch, wanted, plan.width), x.new_empty(rows, 3, 3 * n), x.new_empty(rows, n, n)
        inputs = x, ids, recent, memory, vector, packed.transposed
        tensors = *inputs, packed.output_transposed, out, *results
        kernels.launch(_forward, n, ctx.parts, _scratch_size(plan, n), tensors, plan)
        ctx.save_for_backward(*inputs, out)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> Any:
        x, _, recent, memory, vector, _, out = saved = ctx.saved_tensors
        grads, n = (torch.empty_like(x), torch.zeros_like(recent), torch.zeros_like(memory)), out.shape[2]
        sums = vector.new_zeros(len(ctx.parts), len(vector))
        tensors = *saved, *(grad.contiguous() for grad in given), *grads, sums
        kernels.launch(_backward, n, ctx.parts, _scratch_size(ctx.plan, n), tensors, ctx.plan)
        return None, *grads, sums.sum(0)


def _regroup(x: Tensor, n: int) -> Tensor:
    """Pad or cut each of k, v and q on the last axis to n channels."""
    if x.shape[-1] == 3 * n:
        return x.contiguous()
    return kernels.pad(torch.unflatten(x, -1, (3, -1)), n).flatten(-2)


def pack(weights: Weights) -> Packed:
    width, channels = weights.output.shape
    n = kernels.padded(channels)

    def rows(x: Tensor) -> Tensor:
        first, *others = x.shape
        return x if first == n else x.expand(n, *others) if first == 1 else kernels.pad(x, n, *others)

    step = [rows(weights.decay[0])] if weights.decay else []
    kvq = weights.kvq if channels == n else _regroup(weights.kvq.T, n).T
    # A channel of padding has no k and no v, so its gates don't matter.
    matrix = torch.cat([*step, *map(rows, weights.sigmoids), kvq, rows(weights.gate)])
    vectors = [rows(weights.gate_bias), rows(weights.out_norm)]
    vectors += [rows(weights.decay[1]), rows(-weights.decay[2])] if weights.decay else [kvq.new_zeros(2 * n)]
    output, taps = kernels.pad(weights.output, n), _regroup(weights.taps, n)
    vector = torch.cat([matrix.flatten(), output.flatten(), weights.norm, taps.flatten(), *vectors])
    assert len(vector) == (len(step) + len(weights.sigmoids) + 5) * n * width + width + 16 * n
    rule = width, channels, weights.keys, len(step), len(weights.sigmoids), int(weights.step_writes)
    return Packed(vector, matrix.detach().T.contiguous(), output.detach().T.contiguous(), rule)


def add_mixer(
    x: Tensor, tokens: Tensor | None, state: Any, packed: Packed, repeats: int, last: int, carry: bool
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """The result at the `last` positions of x [B, T, width], and the next state if it is to `carry` on.

    `tokens` [B, T] may be given if x is their embedding. `state` is None, or [B / repeats, 3, 3n] and
    [B / repeats, n, n]. The caller has checked these shapes.
    """
    (batch, length, _), channels = x.shape, packed.rule[1]
    n = kernels.padded(channels)
    # Parts are of the state's rows, so that no two threads add to the gradient of one.
    parts = kernels.split(batch // repeats, batch * length)
    most = max(stop - start for start, stop in parts) * repeats * length
    ids, vocabulary = x, 0  # Never read without a vocabulary.
    if tokens is not None and max(most, largest := int(tokens.max())) < 2**24:
        ids, vocabulary = tokens.float(), largest + 1
    use = repeats, int(state is not None), int(carry), vocabulary, -(-min(most, vocabulary) // 16) * 16
    setting = Plan(length, length - last, *packed.rule, *use), parts, ids.detach().contiguous(), packed
    recent, memory = state or (x.new_zeros(1, 3, 3 * n), x.new_zeros(1, n, n))
    inputs = x.contiguous(), _regroup(recent, n), kernels.pad(memory, n, n), packed.vector
    y, recent, memory = kernels.apply(_Block, setting, *inputs)
    return y, (_regroup(recent, channels), kernels.pad(memory, channels, channels)) if carry else None
