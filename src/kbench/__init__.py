"""Benchmarks of memory and in-context recall under frozen protocols."""

from typing import TYPE_CHECKING, Any

from kbench.core.errors import CheckFailed, DivergedError, KbenchError
from kbench.core.version import __version__

if TYPE_CHECKING:
    from kbench.api import audit, cite, compare, diff, export, load, report, run, submit, sweep, verify

__all__ = [
    "CheckFailed",
    "DivergedError",
    "KbenchError",
    "__version__",
    "audit",
    "cite",
    "compare",
    "diff",
    "export",
    "load",
    "report",
    "run",
    "submit",
    "sweep",
    "verify",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `kbench --help` does not wait for it.
    if name in __all__:
        from kbench import api

        return getattr(api, name)
    raise AttributeError(f"module 'kbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
