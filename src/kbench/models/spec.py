"""From `--model` and its options to a recipe that any process can build the model from."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbench.core.errors import KbenchError, choices
from kbench.core.files import source_sha256
from kbench.core.suite import Lifetime
from kbench.models import backends, user_code
from kbench.models.client import Client
from kbench.models.files import Snapshot, with_paths
from kbench.models.options import REQUIRED, as_json, as_meant, parameters
from kbench.models.weights import TRAINING, Trained, TrainingFolder

TRAINED = "trained:"


class ModelRules:
    """What a suite says of its models."""

    methods: Collection[str]  # What a model must offer. "fit|generate" accepts either.
    models: Mapping[str, Callable[..., object]]  # The built-in ones.
    default_model: str

    def elsewhere(self, client: Client) -> str:
        """For a model that lacks `methods`: the protocol that it may have been meant for."""
        return ""

    def adapted(self, own: object) -> object:
        """The model, or its factory, that is made of a user's object."""
        return own

    def trained(self, trained: Trained, own: object) -> Callable[..., object]:
        """A factory of the model with those weights. `own` is what its code names, if that is a user's."""
        raise KbenchError(f"{trained.name} was trained for the {trained.model['suite']} suite, not this one.")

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
    kind: str  # builtin, backend, file, module, live or trained
    spec: str
    options: Mapping[str, Any]
    code: user_code.UserCode | None = None
    live: object = None
    trained: Trained | None = None

    @functools.cached_property
    def target(self) -> Any:
        """The class, factory or ready model that the spec names."""
        if self.kind == "builtin":
            return self.suite.models[self.spec]
        if self.kind == "backend":
            backend, _, model_id = self.spec.partition(":")
            return functools.partial(backends.named(backend), model_id)
        with without_exit():
            own = self.code.load() if self.code else self.live
        return self.suite.trained(self.trained, own) if self.trained else self.suite.adapted(own)

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """The files behind the model's fingerprint, as they were when it was taken."""
        return Snapshot()

    @functools.cached_property
    def code_digests(self) -> dict[str, str] | None:
        """The user's own source files. Taken once, after the model is built and has done its imports."""
        if not self.code:
            return None
        imported = self.code.imported()
        for path in imported.values():
            self.snapshot.add(path, "The model imports it.")
        sources = {name: path.read_bytes() for name, path in imported.items()} | {**self.code.sources}
        return {name: source_sha256(sources[name]) for name in sorted(sources)}

    @property
    def model_id(self) -> str | None:
        """What follows a back end's name: a hub's id, or a folder."""
        return self.spec.partition(":")[2] if self.kind == "backend" else None

    @property
    def is_factory(self) -> bool:
        ready = any(map(Client(self.target).offers, self.suite.methods))
        return inspect.isclass(self.target) or (callable(self.target) and not ready)

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The options that the model names."""
        if self.kind == "backend":
            return backend_parameters(self.target.func)
        return parameters(self.target) if self.is_factory else {}

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in self.parameters.items()}

    def with_files(self, options: Mapping[str, Any], replace: Callable[[Path, str], Any]) -> dict[str, Any]:
        """As `with_paths`, but for the options that the model lists as text."""
        texts = getattr(self.target, "text_options", ())
        return {**options, **with_paths({k: v for k, v in options.items() if k not in texts}, replace)}

    def takes(self, option: str) -> bool:
        if self.kind == "backend":
            return option in self.defaults or bool(self.target.func.open_options)
        named = inspect.signature(self.target).parameters.values() if self.is_factory else ()
        return option in self.defaults or any(p.kind is p.VAR_KEYWORD for p in named)

    def build(self) -> Client:
        if self.is_factory:
            self._check_options()
            with without_exit(), self.code.watching_imports() if self.code else nullcontext():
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
                f"{self.spec} has no method {' and no '.join(missing)}, which this protocol needs. "
                f"{self.suite.elsewhere(client)}".rstrip()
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


@contextmanager
def without_exit() -> Iterator[None]:
    """Around a model's code, whose exit status, often 0, would pass for the run's."""
    try:
        yield
    except SystemExit as error:
        raise KbenchError(
            f"The model called sys.exit({error.code!r:.200}), so the work is unfinished."
        ) from error


def backend_parameters(backend: type[backends.Backend]) -> dict[str, inspect.Parameter]:
    """A back end's own options, and those that it hands on to the classes that it builds on."""
    options = {name: value for base in backend.__mro__[:-1] for name, value in parameters(base).items()}
    return {name: value for name, value in options.items() if name != "model_id"}


def backend_defaults(backend: type[backends.Backend]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in backend_parameters(backend).items()}


def recipe_for(suite: ModelRules, model: object, options: Mapping[str, Any], trust: bool = False) -> Recipe:
    recipe = _named(suite, model, settled := as_json(options), trust)
    # Filled in place, since a second recipe would run the model's file a second time.
    settled |= as_json({k: as_meant(k, v, recipe.parameters.get(k)) for k, v in options.items()})
    return recipe


def _named(suite: ModelRules, model: object, options: Mapping[str, Any], trust: bool = False) -> Recipe:
    model = suite.default_model if model is None else model
    if not isinstance(model, str):
        return Recipe(suite, "live", getattr(model, "__name__", type(model).__name__), options, live=model)
    if model in suite.models:
        return Recipe(suite, "builtin", model, options)
    if model.startswith(TRAINED):
        return _trained(suite, model, options, trust)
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
        f"A model can also be file.py:Object, package.module:Object, trained:RUN or {prefixed}."
    )


def _trained(suite: ModelRules, spec: str, options: Mapping[str, Any], trust: bool) -> Recipe:
    """A run's folder may come from anyone, so the code in it runs only if it is trusted."""
    if not (place := spec.removeprefix(TRAINED)) or not (run := Path(place).expanduser()).is_dir():
        raise KbenchError(f"{spec}: no such run folder. Write {TRAINED}RUN, with the --output of a training.")
    folder = TrainingFolder(run / TRAINING)
    trained, code = folder.trained(options.get("stage")), folder.code()
    if trained.model["kind"] == "live":
        raise KbenchError(
            f"{run}: its model was a Python object, which cannot be built again. Build it, and load "
            f"{folder.path / 'weights'} with safetensors."
        )
    if code and not trust:
        raise KbenchError(f"{spec} would run the code in {code.root}. If you trust it, add --trust.")
    return Recipe(suite, "trained", spec, options, code, trained=trained)
