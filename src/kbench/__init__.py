"""Benchmarks of memory and in-context recall under frozen protocols."""

from typing import TYPE_CHECKING, Any

from kbench.core.errors import KbenchError
from kbench.core.version import __version__

if TYPE_CHECKING:
    from kbench.api import run

__all__ = ["KbenchError", "__version__", "run"]


def __getattr__(name: str) -> Any:
    # NumPy and Arrow would triple the time of `kbench --help`.
    if name == "run":
        from kbench.api import run

        return run
    raise AttributeError(f"module 'kbench' has no attribute {name!r}")
