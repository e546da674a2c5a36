"""The built-in tasks: the twelve of minireason-v1, and those of minireason-plus-v1.

A and B are a register's halves; numbers are high bit first. The protocol gives each task its shapes,
categories and template.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from kbench.suites.minireason.registers import Register


def number(digits: Sequence[int], base: int = 2) -> int:
    total = 0
    for digit in digits:
        total = total * base + digit
    return total


def written(value: int, width: int, base: int = 2) -> Register:
    return tuple(value // base**place % base for place in reversed(range(width)))


def halves(register: Register, base: int = 2) -> tuple[int, int]:
    middle = len(register) // 2
    return number(register[:middle], base), number(register[middle:], base)


def not_(register: Register) -> Register:
    return tuple(1 - bit for bit in register)


def and_(register: Register) -> Register:
    a, b = halves(register)
    return written(a & b, len(register))


def or_(register: Register) -> Register:
    a, b = halves(register)
    return written(a | b, len(register))


def xor(register: Register) -> Register:
    a, b = halves(register)
    return written(a ^ b, len(register))


def sum_(register: Register) -> Register:
    return written(sum(halves(register)), len(register))


def shift(register: Register) -> Register:
    middle = len(register) // 2
    return (*register[middle:], *register[:middle])


def flip(register: Register) -> Register:
    return tuple(reversed(register))


def tile(register: Register) -> Register:
    return tuple(register[: len(register) // 4]) * 4


def count(register: Register) -> Register:
    """Padded on the right, unlike the other numbers, so that scores agree with the minireason library's."""
    return tuple(map(int, f"{sum(register):b}".ljust(len(register), "0")))


def separate(register: Register) -> Register:
    return tuple(sorted(register, reverse=True))


def divisors(register: Register) -> Register:
    value = number(register)
    return tuple(int(value % divisor == 0) for divisor in range(2, len(register) + 2))


def gcd(register: Register) -> Register:
    return written(math.gcd(*halves(register)), len(register))


TWELVE = (not_, and_, or_, xor, sum_, shift, flip, tile, count, separate, divisors, gcd)


def gray(register: Register) -> Register:
    return tuple(left ^ bit for left, bit in itertools.pairwise((0, *register)))


def rule110(register: Register) -> Register:
    ring = (register[-1], *register, register[0])
    return tuple(110 >> (4 * ring[i] + 2 * ring[i + 1] + ring[i + 2]) & 1 for i in range(len(register)))


def parity(register: Register) -> Register:
    return (sum(register) % 2,)


def stutter(register: Register) -> Register:
    return tuple(value for value in register for _ in range(2))


def caesar(register: Register) -> Register:
    return tuple((letter + 3) % 26 for letter in register)


def larger(register: Register) -> Register:
    return tuple(map(max, register[::2], register[1::2]))


def sort(register: Register) -> Register:
    return tuple(sorted(register))


def histogram(register: Register) -> Register:
    return tuple(register.count(value) for value in range(4))


def add_digits(register: Register) -> Register:
    return written(sum(halves(register, 10)), len(register) // 2, 10)


def transpose(grid: Register) -> Register:
    return tuple(zip(*grid, strict=True))


def upscale(grid: Register) -> Register:
    return stutter(tuple(map(stutter, grid)))


def gravity(grid: Register) -> Register:
    return transpose(tuple(tuple(sorted(column, key=bool)) for column in transpose(grid)))


def life(grid: Register) -> np.ndarray:
    cells = np.array(grid)
    blocks = np.lib.stride_tricks.sliding_window_view(np.pad(cells, 1), (3, 3)).sum(axis=(2, 3))
    return np.asarray((blocks == 3) | ((blocks == 4) & (cells == 1)))


def flood(grid: Register) -> np.ndarray:
    """Paint with 3 all that the top left cell reaches by steps along rows and columns. 0 is a wall."""
    cells = np.array(grid)
    height, width = cells.shape
    queue = [(0, 0)]
    for row, column in queue:
        if 0 <= row < height and 0 <= column < width and cells[row, column] not in (0, 3):
            cells[row, column] = 3
            queue += [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
    return cells


def roll_axes(cube: Register) -> np.ndarray:
    return np.transpose(cube, (1, 2, 0))


def top_view(cube: Register) -> np.ndarray:
    """At each place, the value in the first layer that does not hold 0 there."""
    cells = np.array(cube)
    return np.asarray(np.take_along_axis(cells, (cells != 0).argmax(axis=0)[None], axis=0)[0])


PLUS = (
    *(gray, rule110, parity, stutter, caesar, larger, sort, histogram, add_digits),
    *(transpose, upscale, gravity, life, flood, roll_axes, top_view),
)
