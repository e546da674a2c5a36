"""Back ends. The module `NAME.py` here serves `--model NAME:ID`, with the class that it names `BACKEND`.

A back end loads nothing heavy until it is asked something. The client caches, batches and checks lengths.
"""

import importlib
import pkgutil
from typing import ClassVar

from kbench.models.options import flag, optional_whole


class Backend:
    # Which options count towards which name of the model: see `kbench.models.identity`.
    transport: ClassVar[tuple[str, ...]] = ()
    unnamed: ClassVar[tuple[str, ...]] = ()
    open_options: ClassVar[bool] = False  # Options that no class here names go on to a library.
    concurrency = 1

    def __init__(self, model_id: str) -> None:
        self.model_id = model_id

    def request_size(self, method: str) -> int | None:
        """For a server, how many inputs go in a request. `concurrency` threads then call the method."""
        return None


class LanguageBackend(Backend):
    """The options that every back end of language models takes."""

    grading = ("strip_reasoning", "tools")

    def __init__(
        self,
        model_id: str,
        *,
        max_tokens: int | None = None,
        raw_prompts: bool = False,
        strip_reasoning: bool = False,
        tools: bool = False,
    ) -> None:
        super().__init__(model_id)
        self.max_tokens = optional_whole("max_tokens", max_tokens)
        self.raw_prompts = flag("raw_prompts", raw_prompts)
        self.strip_reasoning = flag("strip_reasoning", strip_reasoning)
        self.tools = flag("tools", tools)


def names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def named(name: str) -> type[Backend]:
    backend: type[Backend] = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").BACKEND
    return backend
