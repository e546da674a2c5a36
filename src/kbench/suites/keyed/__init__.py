"""Keyed Recognition Memory: store N sequences under keys, then recall or recognise one."""

from typing import TYPE_CHECKING, Any

from kbench.suites.keyed.model import Memory, Task
from kbench.suites.keyed.tokens import TokenLayout
from kbench.suites.keyed.training.stored import load_module
from kbench.suites.keyed.training.stream import Batch

if TYPE_CHECKING:
    from kbench.suites.keyed.causal import CausalMemory as CausalMemory

__all__ = ["Batch", "Memory", "Task", "TokenLayout", "load_module"]


def __getattr__(name: str) -> Any:
    if name == "CausalMemory":  # It needs torch, which the base install lacks.
        from kbench.core.errors import require

        require("torch", "hf")
        from kbench.suites.keyed.causal import CausalMemory

        return CausalMemory
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
