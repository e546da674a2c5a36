"""Function induction: from a few pairs, work out a hidden function between registers of small integers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kbench.suites.minireason.library import TaskCollection, task_list
    from kbench.suites.minireason.model import Solver
    from kbench.suites.minireason.registers import Form, Layout, Pair, Register, task
    from kbench.suites.minireason.rules import RuleSearch

__all__ = [
    "Form",
    "Layout",
    "Pair",
    "Register",
    "RuleSearch",
    "Solver",
    "TaskCollection",
    "task",
    "task_list",
]
_HOMES = {"Solver": "model", "TaskCollection": "library", "task_list": "library", "RuleSearch": "rules"}


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that importing a solver does not import the task functions.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'registers')}"), name)
