"""Taking home folders, the user's name and secrets out of what is about to be made public."""

import getpass
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbench.core.redaction import HIDDEN, is_secret, redacted
from kbench.core.summary import ModelRecord

_PART = r"""[^\s\\/,;()'"=]+"""
_URL_OR_PATH = re.compile(
    r"(?P<url>\b(?!file:)[a-z][a-z0-9+.-]{1,15}://\S+)"
    r"|(?<![\w/\\.~-])(?:file://)?"
    # Anyone's home folder, whose name may hold spaces; or another start of a path outside this folder.
    rf"(?:(?P<home>(?:[a-z]:)?[\\/]+(?:home|Users)[\\/]+(?:[^\\/\n,=]{{1,64}}(?=[\\/])|{_PART})|~\w*(?=[\\/]))"
    rf"|(?:[a-z]:|\.\.|\\\\{_PART}|/{_PART})(?=[\\/]+{_PART}))"
    rf"(?:[\\/]+(?P<last>{_PART}))*[\\/]?",
    re.IGNORECASE,
)


def public_text(text: str) -> str:
    """Text without secrets, in which a path from outside the working folder is cut to its last part."""
    for name, value in os.environ.items():
        if len(value) >= 8 and (is_secret(name, value) or name.upper().endswith(("_TOKEN", "_KEY"))):
            text = text.replace(value, HIDDEN)
    with suppress(RuntimeError):
        if len((home := Path.home()).parts) > 1:
            text = re.sub(rf"(?<![\w/\\.-]){re.escape(str(home))}(?![\w.-])", "~", text)
    return _URL_OR_PATH.sub(lambda match: match["url"] or match["last"] or "~", redacted(text))


def public_json(value: Any) -> Any:
    """JSON that a program wrote. Unlike in a submitter's own words, the user's name is hidden too."""
    return _each_text(redacted(value), lambda text: _nameless(public_text(text)))


def public_details(details: Any) -> Any:
    """A suite's details, which may quote a file's path. Their keys are the suite's own."""
    if isinstance(details, dict):
        return {key: public_details(child) for key, child in details.items()}
    if isinstance(details, list):
        return [public_details(child) for child in details]
    return public_text(details) if isinstance(details, str) else details


def public_model(model: ModelRecord) -> ModelRecord:
    name, bracket, options = model.id.partition("(")
    # A built-in's name, and the owner in a hub's model name, are public even if the user shares them.
    known = model.kind == "builtin" or (model.kind == "backend" and public_text(model.spec) == model.spec)
    return replace(
        model,
        id=(name if known else public_json(name)) + bracket + public_json(options),
        spec=model.spec if known else public_json(model.spec),
        options=public_json(dict(model.options)),
    )


def _nameless(text: str) -> str:
    with suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
        return re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text, flags=re.I)
    return text


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _each_text(child, change) for key, child in value.items()}
    if isinstance(value, list):
        return [_each_text(child, change) for child in value]
    return change(value) if isinstance(value, str) else value
