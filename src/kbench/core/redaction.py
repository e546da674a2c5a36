"""Keeping secrets out of all that is stored."""

import re
from typing import Any

HIDDEN = "***"
# Narrow on purpose: max_tokens, bits_per_key and eos_token define a model.
_CREDENTIAL = re.compile(
    r"((^|[_-])(api[_-]?key|access[_-]?key|private[_-]?key|secret[_-]?key|password|passwd|credentials?"
    r"|authorization)|[_-]secret|(hf|hub|api|access|auth|bearer|session)[_-]?token)$",
    re.IGNORECASE,
)
# These may hold a secret, or just as well a setting, as in token=first or secret_length=8.
_DOUBTFUL = re.compile(
    r"(^|[_-])(api[_-]?key|access[_-]?key|private[_-]?key|secret|password|passwd|credentials?|authorization)"
    r"($|[_-])|^(token|auth|headers)$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/@\s]+(?=@)"  # A URL's user and password.
    r"|(?:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=sig=))[\w.~%+/-]{8,}"
    r"|\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,})",
    re.IGNORECASE,
)


def is_credential(name: str, value: object) -> bool:
    """Whether an option surely opens a door and nothing more, so that it is no part of a model."""
    if _CREDENTIAL.search(name):
        return not isinstance(value, bool)
    return bool(_DOUBTFUL.search(name) and isinstance(value, str) and _SECRET_TEXT.fullmatch(value))


def is_secret(name: str, value: object) -> bool:
    """Whether a value may be a secret, and so is never stored."""
    if _CREDENTIAL.search(name):
        return not isinstance(value, bool)
    word = isinstance(value, str) and name.lower() == "token" and re.fullmatch("[A-Za-z]{0,8}", value)
    number = isinstance(value, int | float) and abs(value) < 10_000
    return bool(_DOUBTFUL.search(name)) and not (word or number or value is None)


def redacted(value: Any) -> Any:
    """JSON with its secret values, and the secrets inside its text, replaced."""
    if isinstance(value, dict):
        return {name: HIDDEN if is_secret(name, child) else redacted(child) for name, child in value.items()}
    if isinstance(value, list):
        return [redacted(child) for child in value]
    return _SECRET_TEXT.sub(HIDDEN, value) if isinstance(value, str) else value
