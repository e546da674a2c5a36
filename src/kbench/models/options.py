"""A model's `-O` options: reading them, checking their values, and the files that they name."""

import inspect
import json
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from kbench.core.documents import canonical_sha256
from kbench.core.errors import KbenchError
from kbench.core.files import file_sha256

REQUIRED = inspect.Parameter.empty


def parse_value(text: str) -> Any:
    """JSON where it parses, else the text itself."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name := name.strip()) or not equals:
            raise KbenchError(f"{pair!r}: write it as KEY=VALUE.")
        if name in options:
            raise KbenchError(f"{name} is given twice.")
        options[name] = parse_value(text)
    return options


def format_value(value: Any) -> str:
    """The text that `parse_value` reads back as this value."""
    if isinstance(value, str) and parse_value(value) == value:
        return value
    return json.dumps(value, separators=(",", ":"), sort_keys=True, ensure_ascii=False)


def as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(options), default=os.fspath, allow_nan=False)))
    except (TypeError, ValueError):
        raise KbenchError("Options must be JSON values or paths. Otherwise, pass a built model.") from None


def defaults(factory: Callable[..., object]) -> dict[str, Any]:
    """The options that a factory takes, with their defaults or `REQUIRED`."""
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def with_strings(value: Any, replace: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {name: with_strings(child, replace) for name, child in value.items()}
    if isinstance(value, list):
        return [with_strings(child, replace) for child in value]
    return replace(value) if isinstance(value, str) else value


def with_paths(value: Any, replace: Callable[[str], Any]) -> Any:
    """A JSON value with each string that names a file or folder replaced."""

    def is_path(text: str) -> bool:
        # A separator such as "/" or "." is text, though a folder has that name. Path.exists can raise.
        return bool(text.strip("./\\")) and os.path.exists(text)  # noqa: PTH110

    return with_strings(value, lambda text: replace(text) if is_path(text) else text)


def files_under(path: Path) -> dict[str, Path]:
    """A folder's files by relative name, less hidden ones and byte code. A file is its own ""."""
    if not path.is_dir():
        return {"": path} if path.is_file() else {}
    named = ((file.relative_to(path), file) for file in path.rglob("*") if file.is_file())
    return {n.as_posix(): f for n, f in named if not any(p.startswith((".", "__pycache__")) for p in n.parts)}


def content_sha256(path: Path) -> str:
    return canonical_sha256({name: file_sha256(file) for name, file in files_under(path).items()})


def flag(name: str, value: Any) -> bool:
    # `-O name=False` arrives as text, which would count as true.
    if not isinstance(value, bool):
        raise KbenchError(f"{name} must be true or false, in lower case, not {format_value(value)}.")
    return value


def whole(name: str, value: Any, least: int = 1, most: int = 2**31, step: int = 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
        or value % step
    ):
        kind = "a whole number" if step == 1 else f"a multiple of {step}"
        raise KbenchError(f"{name} must be {kind} from {least} to {most:,}, not {value!r:.60}.")
    return int(value)


def number(name: str, value: float, least: float) -> float:
    if type(value) not in (int, float) or not value >= least:
        raise KbenchError(f"{name} must be a number of at least {least}, not {format_value(value)}.")
    return value


def one_of(name: str, value: str, known: tuple[str, ...]) -> str:
    if value not in known:
        raise KbenchError(f"{name} must be one of {', '.join(known)}, not {format_value(value)}.")
    return value


def optional_whole(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value)
