"""A model's `-O` options: reading them as they were meant, and checking their values."""

import inspect
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, Self

from kbench.core.errors import KbenchError

REQUIRED = inspect.Parameter.empty
_MISSPELT = {"true": "true", "false": "false", "none": "null", "null": "null"}
_SWITCHES = {*_MISSPELT, "yes", "no", "y", "n", "on", "off", "0", "1", ""}


class Word(str):
    """Text that was typed without quotes, and so may have been meant as something else."""


class Decimal(float):
    """A number with the text that it was typed as, since as a label 1.10 is not 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def parse_value(text: str) -> Any:
    """JSON where it parses, else the text itself."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


def parse_option(text: str) -> Any:
    """As `parse_value`, keeping what `as_meant` needs to know of how it was typed."""
    value = parse_value(text)
    return Word(text) if value is text else Decimal(text.strip()) if isinstance(value, float) else value


def as_meant(name: str, value: object, parameter: inspect.Parameter | None) -> object:
    """An option's value, given what the model declares of it. Text that would pass for true is refused."""
    annotation, default = (parameter.annotation, parameter.default) if parameter else (REQUIRED, REQUIRED)
    declared = {*re.findall(r"\w+", str(annotation)), type(default).__name__}
    takes_text = bool(declared & {"str", "Literal", "Path"})
    if isinstance(value, Decimal) and takes_text and not declared & {"float", "int"}:
        return value if format_value(value) == value.text else value.text
    if isinstance(value, str) and "bool" in declared and value.casefold() in _SWITCHES:
        if "str" not in declared or value.casefold() in ("true", "false"):
            flag(name, value)
    elif isinstance(value, Word) and not takes_text and value.casefold() in _MISSPELT and not value.islower():
        raise KbenchError(
            f"{name}={value} would reach the model as text. Write {name}={_MISSPELT[value.casefold()]}, in "
            f"lower case, or '{name}=\"{value}\"' for the text."
        )
    return value


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name := name.strip()) or not equals:
            raise KbenchError(f"{pair!r}: write it as KEY=VALUE.")
        if name in options:
            raise KbenchError(f"{name} is given twice.")
        options[name] = parse_option(text)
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


def parameters(factory: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """The options that a factory names."""
    named = inspect.signature(factory).parameters.values()
    return {p.name: p for p in named if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def defaults(factory: Callable[..., object]) -> dict[str, Any]:
    """The default of each of `parameters`, or `REQUIRED`."""
    return {name: parameter.default for name, parameter in parameters(factory).items()}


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
