"""Checks on what a model returns, made where it enters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kbench.core.errors import KbenchError


def checked_array(
    returned: Any, shape: tuple[int | None, ...], where: str, first_row: int = 0, rows: Sequence[object] = ()
) -> np.ndarray:
    """A private copy of finite numbers in that shape, where None is any length. The dtype is kept.

    `where` names the task and the method; `first_row` is the place in the task of the batch's first row.
    A batch that is not consecutive names its rows in `rows`.
    """
    try:
        try:
            array = np.array(_from_torch(returned) if hasattr(returned, "detach") else returned)
        except (TypeError, RuntimeError):  # A list of tensors that NumPy cannot take as they are.
            array = np.array(_from_torch(returned))
    except ValueError:
        raise KbenchError(f"{where} returned rows of unequal length.") from None
    if array.dtype.name.startswith(("bfloat", "float8")):  # JAX's.
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        kind = array.dtype if isinstance(returned, np.ndarray) else type(returned).__name__
        kind = f"a {kind} with text or None in it" if isinstance(returned, list | tuple) else kind
        raise KbenchError(f"{where} returned {kind}, where an array of real numbers is expected.")
    if array.ndim != len(shape) or any(
        expected not in (None, n) for expected, n in zip(shape, array.shape, strict=True)
    ):
        raise KbenchError(
            f"{where} returned shape {array.shape}, where {str(shape).replace('None', 'd')} is expected."
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        place = tuple(np.argwhere(~np.isfinite(array))[0])
        row = rows[place[0]] if len(rows) else first_row + place[0]
        value = "NaN" if np.isnan(array[place]) else "infinity"
        raise KbenchError(f"{where} returned {value} for row {row}. Values must be finite.")
    return array


def _from_torch(returned: Any) -> Any:
    if isinstance(returned, list | tuple):
        return [_from_torch(part) for part in returned]
    if not hasattr(returned, "detach"):
        return returned
    tensor = returned.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()  # NumPy has no bfloat16.


def checked_texts(returned: Any, count: int, where: str, first_row: int = 0) -> list[str]:
    if not isinstance(returned, list | tuple):
        raise KbenchError(f"{where} returned {type(returned).__name__}, where a list of strings is expected.")
    if len(returned) != count:
        raise KbenchError(f"{where} returned {len(returned)} answers for {count} prompts.")
    for row, text in enumerate(returned, first_row):
        if not isinstance(text, str):
            raise KbenchError(
                f"{where} returned {type(text).__name__} for row {row}, where a string is expected."
            )
    return list(returned)
