"""A model's two names: an id for people and compare, and a fingerprint for resuming and the cache.

A model can steer them with these attributes:

- `fingerprint`: text, or a method giving text, that changes whenever its outputs could.
- `transport`: the options that cannot change an output. They are in neither name.
- `unnamed`: the options that can change an output a little, but leave it the same model. Not in the id.
- `grading`: the options that change how answers are judged, but no answer. Not in the cache key.
- `provenance`: JSON facts for the summary, such as the revision that was loaded.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kbench.core.files import sha256
from kbench.core.provenance import git_state
from kbench.core.redaction import is_secret, redacted
from kbench.core.summary import ModelRecord
from kbench.models.client import Client
from kbench.models.options import content_sha256, format_value, with_paths
from kbench.models.spec import Recipe

_TRANSPORT = ("batch_size", "workers", "retries")


def identify(recipe: Recipe, client: Client, without: Collection[str] = ()) -> ModelRecord:
    model, usual = client.model, recipe.defaults
    transport = getattr(model, "transport", _TRANSPORT[1:] if recipe.suite.learns(client) else _TRANSPORT)
    # A new option with a default in one of kbench's own models must not orphan runs and caches. A user's
    # default may name a file.
    plain = {k: v for k, v in usual.items() if recipe.code and isinstance(v, str | int | float)}
    given = {k: v for k, v in recipe.options.items() if k not in usual or not _same(v, usual[k])}
    defining = {
        k: v for k, v in {**plain, **given}.items() if k not in (*transport, *without) and not is_secret(k)
    }

    unnamed = getattr(model, "unnamed", ("device",))
    named = redacted(
        with_paths({k: v for k, v in defining.items() if k in given and k not in unnamed}, _base)
    )
    listed = ", ".join(f"{name}={format_value(named[name])}" for name in sorted(named))
    return ModelRecord(
        id=_name(recipe) + (f"({listed})" if listed else ""),
        fingerprint=_fingerprint(recipe, model, defining),
        kind=recipe.kind,
        spec=redacted(recipe.spec),
        options=redacted(dict(recipe.options)),
        disclosures=dict(recipe.suite.disclosures(client)),
    )


def cache_key(recipe: Recipe, client: Client, record: ModelRecord) -> str | None:
    """None for a model that stays out of the cache."""
    if not getattr(client.model, "cached", recipe.kind != "builtin"):
        return None
    grading = getattr(client.model, "grading", ())
    return identify(recipe, client, without=grading).fingerprint if grading else record.fingerprint


def model_provenance(recipe: Recipe, client: Client) -> dict[str, Any]:
    stated = redacted(json.loads(json.dumps(getattr(client.model, "provenance", {}), default=str)))
    facts: dict[str, Any] = stated if isinstance(stated, dict) else {"note": stated}
    if recipe.code:
        facts |= {**git_state(recipe.code.root, *recipe.code.sources), "files": recipe.code.digests}
    return facts


def _name(recipe: Recipe) -> str:
    if recipe.code and recipe.kind == "file":
        return f"{Path(recipe.code.entry).stem}:{recipe.code.attribute}"
    if recipe.model_id:
        return recipe.spec.removesuffix(recipe.model_id) + str(with_paths(recipe.model_id, _base))
    return recipe.spec


def _fingerprint(recipe: Recipe, model: object, options: dict[str, Any]) -> str | None:
    own = getattr(model, "fingerprint", None)
    own = own() if callable(own) else own
    if recipe.kind == "live" and own is None:
        return None
    parts = {
        "name": _name(recipe),
        "inputs": with_paths(
            [recipe.model_id, options], lambda path: [_base(path), content_sha256(Path(path))]
        ),
        "code": recipe.code.digests if recipe.code else None,
        "own": None if own is None else str(own),
    }
    return sha256(json.dumps(parts, sort_keys=True).encode())


def _base(path: str) -> str:
    return Path(path).name


def _same(value: Any, default: Any) -> bool:
    # True equals 1 in Python, and a tuple is a list in JSON.
    default = list(default) if isinstance(default, tuple) else default
    return isinstance(default, str | int | float | list | dict | None) and (
        value == default and isinstance(value, bool) == isinstance(default, bool)
    )
