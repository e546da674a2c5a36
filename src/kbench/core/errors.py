"""The errors that a user can mend, and their wording."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class KbenchError(Exception):
    """The work could not be done. The message names the cause and the cure; the exit status is 2."""


class DivergedError(KbenchError):
    """A training's loss or weights left all bounds. A lower learning rate may mend it."""


class CheckFailed(KbenchError):
    """A check ran and failed, so the work that depends on it was not done. The exit status is 1."""

    def __init__(self, faults: Sequence[str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        return "\n".join([*self.faults, f"FAILED: {counted(len(self.faults), 'fault')}."])


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def choices(given: str, known: Iterable[str]) -> str:
    """The second half of an "unknown name" message: the nearest name, or else all of them."""
    names = list(known)
    folded = {name.casefold(): name for name in names}
    if near := difflib.get_close_matches(given.casefold(), folded, n=1, cutoff=0.7):
        return f"Did you mean {folded[near[0]]!r}?"
    more = ", …" if len(names) > 24 else ""
    return f"Choose from: {', '.join(names[:24])}{more}." if names else "There are none."


def require(module: str, extra: str) -> ModuleType:
    """Import a module that an optional extra provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise KbenchError(
            f'{error.name} is not installed. In the kbench checkout, run: pip install ".[{extra}]"'
        ) from None
