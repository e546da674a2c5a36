"""From `--model` and its options to a recipe that any process can build the model from."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbench.core.errors import KbenchError, choices
from kbench.core.suite import Lifetime
from kbench.models import backends, user_code
from kbench.models.client import Client
from kbench.models.options import REQUIRED, as_json, defaults


class ModelRules:
    """What a suite says of its models."""

    methods: Collection[str]  # What a model must offer. "fit|generate" accepts either.
    models: Mapping[str, Callable[..., object]]  # The built-in ones.
    default_model: str

    def lifetime(self, client: Client) -> Lifetime:
        """How long one built model serves: a worker's whole run, one task, or all tasks in order."""
        return "run"

    def learns(self, client: Client) -> bool:
        """Whether the run trains the model, in which case a `batch_size` option can change its outputs."""
        return False

    def disclosures(self, client: Client) -> Mapping[str, Any]:
        """JSON scalars that divide the leaderboard: entries that differ are not ranked together."""
        return {}


@dataclass(frozen=True)
class Recipe:
    suite: ModelRules
    kind: str  # builtin, backend, file, module or live
    spec: str
    options: Mapping[str, Any]
    code: user_code.UserCode | None = None
    live: object = None

    @functools.cached_property
    def target(self) -> Any:
        """The class, factory or ready model that the spec names."""
        if self.kind == "builtin":
            return self.suite.models[self.spec]
        if self.kind == "backend":
            backend, _, model_id = self.spec.partition(":")
            return functools.partial(backends.named(backend), model_id)
        return self.code.load() if self.code else self.live

    @property
    def model_id(self) -> str | None:
        """What follows a back end's name: a hub's id, or a folder."""
        return self.spec.partition(":")[2] if self.kind == "backend" else None

    @property
    def is_factory(self) -> bool:
        ready = any(map(Client(self.target).offers, self.suite.methods))
        return inspect.isclass(self.target) or (callable(self.target) and not ready)

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that the model names, with their defaults or `REQUIRED`."""
        if self.kind == "backend":
            return backend_defaults(self.target.func)
        return defaults(self.target) if self.is_factory else {}

    def takes(self, option: str) -> bool:
        if self.kind == "backend":
            return option in self.defaults or bool(self.target.func.open_options)
        parameters = inspect.signature(self.target).parameters.values() if self.is_factory else ()
        return option in self.defaults or any(p.kind is p.VAR_KEYWORD for p in parameters)

    def build(self) -> Client:
        if self.is_factory:
            self._check_options()
            client = Client(self.target(**copy.deepcopy(self.options)))
        elif self.options:
            raise KbenchError(f"{self.spec} is already built, so it takes no options.")
        else:
            client = Client(self.target)
            # Training on one task must not carry over to the next.
            if self.suite.lifetime(client) == "task" and self.suite.learns(client):
                client = Client(copy.deepcopy(self.target))
        if missing := [name.replace("|", " or ") for name in self.suite.methods if not client.offers(name)]:
            raise KbenchError(
                f"{self.spec} has no method {' and no '.join(missing)}, which this protocol needs."
            )
        return client

    def _check_options(self) -> None:
        for option in self.options:
            if not self.takes(option):
                raise KbenchError(f"{self.spec} has no option {option!r}. {choices(option, self.defaults)}")
        for option, default in self.defaults.items():
            if default is REQUIRED and option not in self.options:
                raise KbenchError(f"{self.spec} needs the option {option!r}. Add -O {option}=VALUE.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "target"}


def backend_defaults(backend: type[backends.Backend]) -> dict[str, Any]:
    """A back end's own options, and those that it hands on to the classes that it builds on."""
    options = {name: value for base in backend.__mro__[:-1] for name, value in defaults(base).items()}
    return {name: value for name, value in options.items() if name != "model_id"}


def recipe_for(suite: ModelRules, model: object, options: Mapping[str, Any]) -> Recipe:
    options = as_json(options)
    model = suite.default_model if model is None else model
    if not isinstance(model, str):
        return Recipe(suite, "live", getattr(model, "__name__", type(model).__name__), options, live=model)
    if model in suite.models:
        return Recipe(suite, "builtin", model, options)
    backend, _, model_id = model.partition(":")
    if backend in backends.names():
        if not model_id:
            raise KbenchError(f"{model!r} names no model. Write {backend}:ID.")
        return Recipe(suite, "backend", model, options)
    place, _, attribute = model.rpartition(":")
    if place.lower().endswith(".py") and attribute:
        return Recipe(suite, "file", model, options, user_code.from_file(Path(place), attribute))
    if re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", model):
        return Recipe(suite, "module", model, options, user_code.from_module(place, attribute))
    if model.rstrip(":").endswith(".py"):
        raise KbenchError(f"{model}: name the class or factory too, as in {model.rstrip(':')}:MyModel.")
    prefixed = ", ".join(f"{name}:ID" for name in backends.names())
    raise KbenchError(
        f"Unknown model {model!r}. {choices(model, suite.models)} "
        f"A model can also be file.py:Object, package.module:Object or {prefixed}."
    )
