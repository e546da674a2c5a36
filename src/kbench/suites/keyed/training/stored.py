"""Weights as a file: from a model that trained itself, and back into any model."""

from __future__ import annotations

import inspect
import logging
import math
import random
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from kbench.core.documents import check_schema
from kbench.core.errors import KbenchError, require
from kbench.core.protocol import find_suite
from kbench.core.suite import Job
from kbench.models.client import Client
from kbench.models.options import defaults
from kbench.models.spec import TRAINED, ModelRules, recipe_for
from kbench.models.weights import MODEL, Trained
from kbench.suites.keyed import items, model
from kbench.suites.keyed.protocol import SETTINGS_SCHEMA, chunks
from kbench.suites.keyed.training.mixers import BUILT_IN, MixerFactory
from kbench.suites.keyed.training.recipe import Training

MAX_BYTES = 2**30
CHECK_SAMPLES = 64
_CHECK_TOKENS = 2**16
_NUMPY = b'{"__metadata__":{"format":"np"}'  # How safetensors starts a header, after its length.
log = logging.getLogger(__name__)


class HasWeights(typing.Protocol):
    def state_dict(self) -> Mapping[str, Any]:
        """Torch tensors or NumPy arrays, by name."""

    def load_state_dict(self, arrays: Mapping[str, Any], /) -> object: ...


class Frozen:
    """`trained:RUN`: a memory with stored weights, and without the `prepare` that would train it again."""

    unnamed = ("device", "stage")  # Its name holds the weights' digest.
    parallel = False

    def __init__(self, factory: Callable[..., object], trained: Trained, **changed: object) -> None:
        memory = factory(**{**trained.model["options"], **changed})
        restore(Client(memory), trained.weights)
        self.trained, self.fingerprint = trained, trained.stages[-1].sha256
        self.module = getattr(memory, "module", memory)
        for name in (
            "write",
            "score",
            "recall",
            "near_recalls",
            "batch_size",
            "batch_tokens",
            "context_length",
        ):
            setattr(self, name, getattr(memory, name, None))

    def check_tokens(self, job: Job) -> None:
        for name in ("vocabulary", "key_space"):
            if (own := self.trained.model["settings"].get(name)) != job.settings[name]:
                raise KbenchError(
                    f"{self.trained.name} was trained with {name} {own}, and {job.protocol.id} has "
                    f"{job.settings[name]}."
                )


def frozen_factory(trained: Trained, own: object) -> Callable[..., Frozen]:
    """`own` is the user's mixer or memory, or None for a built-in mixer."""
    settings, spec = trained.model["settings"], trained.model["spec"]
    check_schema(settings, SETTINGS_SCHEMA, f"{trained.name}: {MODEL}: settings")
    if own is None and ("training" not in settings or spec not in BUILT_IN):
        raise KbenchError(f"{trained.name}: {MODEL} names neither code nor a built-in mixer.")
    factory: Any = MixerFactory(own or spec, Training.of(settings)) if "training" in settings else own
    ready = not inspect.isclass(factory) and Client(factory).offers("write")

    def build(stage: str | None = None, device: str | None = None) -> Frozen:
        """The recipe has already read `stage`."""
        takes = not ready and "device" in defaults(factory)
        if device and not takes:
            raise KbenchError(f"{spec} has no option 'device'.")
        # Weights that a GPU trained must open on a laptop.
        changed = (
            {"device": device or "cpu"} if device or (takes and "device" in trained.model["options"]) else {}
        )
        return Frozen((lambda: factory) if ready else factory, trained, **changed)

    return build


def load_module(run: str | Path, stage: str | None = None, *, trust: bool = False) -> Any:
    """The module that a run trained: a `kbench.nn.Backbone`, or the model that has `prepare`.

    `stage` is by default the last. `trust` allows running the run's copy of a user's own code.
    """
    suite = cast(ModelRules, find_suite("keyed"))
    return cast(Frozen, recipe_for(suite, f"{TRAINED}{run}", {"stage": stage}, trust).build().model).module


def restore(client: Client, content: bytes) -> None:
    errors = (require("safetensors", "train").SafetensorError, RuntimeError)
    library = require("safetensors.numpy" if content.startswith(_NUMPY, 8) else "safetensors.torch", "train")
    try:
        cast(HasWeights, client.model).load_state_dict(library.load(content))
    except errors as error:
        raise KbenchError(f"The stored weights do not fit the model: {error}") from None


def saved(job: Job, client: Client, build: Callable[[], Client]) -> tuple[bytes, int] | None:
    """A prepared model's weights and their count, if a new model that is given them answers as it does.

    Any nn.Module has `state_dict`, though `prepare` may leave more behind than that holds.
    """
    if not (client.offers("state_dict") and client.offers("load_state_dict")):
        return None
    try:
        arrays = dict(cast(HasWeights, client.model).state_dict())
        if (size := sum(array.nbytes for array in arrays.values())) > MAX_BYTES:
            raise KbenchError(f"they take {size >> 20:,} MiB, and the limit is {MAX_BYTES >> 20:,}")
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            content = require("safetensors.numpy", "train").save(
                {name: array.copy() for name, array in arrays.items()}, {"format": "np"}
            )
        else:
            copies = {name: x.detach().cpu().contiguous().clone() for name, x in arrays.items()}
            content = require("safetensors.torch", "train").save(copies, {"format": "pt"})
        with _keeping_random_state():
            if (twin := build()).model is client.model:
                raise KbenchError("it was given as a built object, so they cannot be tried in a new one")
            restore(twin, content)
            if not _answer_alike(job, client, twin):
                raise KbenchError("a new model that loads them answers otherwise: state_dict lacks something")
    except Exception as error:  # Whatever the cause, the run can do without them.
        log.warning("%s: the weights are not stored, and each run trains anew: %s", job.task, error)
        return None
    return content, sum(math.prod(array.shape) for array in arrays.values())


def _answer_alike(job: Job, first: Client, second: Client) -> bool:
    chunk = chunks(replace(job, split="validation"))[0]
    size = min(CHECK_SAMPLES, max(1, _CHECK_TOKENS // (chunk.shape.n_items * chunk.shape.length)))
    samples = items.generate(chunk := replace(chunk, size=size))
    batch = job.batch_size or model.batch_size(first, chunk.shape)
    ours, theirs = (model.ask(client, job.task, chunk, samples, batch) for client in (first, second))
    return bool(ours.equals(theirs))


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Building a model may seed or use the global generators, which a curriculum goes on to train with."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(gpus))
        yield
