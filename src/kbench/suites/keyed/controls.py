"""The audit's controls: a score may depend on its sample's state, key and candidate, and on nothing else."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kbench.core.suite import Check, Job
from kbench.models.client import Client
from kbench.suites.base import Copies, Elsewhere
from kbench.suites.keyed import items
from kbench.suites.keyed.items import Samples
from kbench.suites.keyed.model import batch_size, call_order, recalled, scored, state_bytes, written
from kbench.suites.keyed.protocol import EDITS, Chunk, Shape

SAMPLES = 512
FALSE_ALARMS = 0.005  # For all of a protocol's tasks together. Only `other_state` is left to chance.
_MOST_TOKENS = 2**27
_INDEX = 2**31  # Of a chunk that no split is long enough to have.
# What rounding may move a score by: these shares of the scores' typical range in a sample, and of their size.
_OF_RANGE, _OF_SIZE = 1e-3, 1e-5

_CHANGES = {
    "call_order": "changed when the candidates came in the opposite order",
    "batch_companions": "changed with the other samples of the batch",
    "state_alone": "changed when a copy of the model in another process was handed the state",
    "state_unchanged": "had their state changed by recall or scoring",
}


def run(job: Job, copies: Copies) -> Iterator[Check]:
    shape = Shape.of(job.protocol, job.task)
    model, twin = _Asked(copies.own, job.task, shape), copies.elsewhere()
    size = max(1, min(SAMPLES, _MOST_TOKENS // (shape.n_items * shape.length)))
    chunk = Chunk(shape, job.seed, "test", _INDEX, size)
    samples, others = items.generate(chunk), items.generate(replace(chunk, index=_INDEX + 1))
    order, batch = call_order(chunk, 0, size), job.batch_size or batch_size(model.client, shape)
    rows = [slice(start, start + batch) for start in range(0, size, batch)]
    parts = [_one_batch(model, twin, samples[part], others[part], order[part]) for part in rows]
    got = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    for name, change in _CHANGES.items():
        if name in got:
            count = int(got[name].sum())
            yield Check(job.task, name, not count, f"{count} of {size} samples {change}")
    # To a state of other sequences, the truth and an edit are alike. Hoeffding's inequality bounds the mean.
    allowed = math.sqrt(math.log(2 * len(job.protocol.tasks) / FALSE_ALARMS) / (2 * size))
    mean = float(got["other_state"].mean())
    detail = f"pairwise_edit is {mean:.4f} from another sample's state, where 0.5 ±{allowed:.4f} is expected"
    yield Check(job.task, "other_state", abs(mean - 0.5) <= allowed, detail)


class _Asked:
    """A model's methods, with arguments copied and results checked as in a run."""

    def __init__(self, client: Client, task: str, shape: Shape) -> None:
        self.client, self.task, self.shape = client, task, shape

    def write(self, samples: Samples) -> Any:
        return written(self.client, samples)

    def recall(self, state: Any, samples: Samples) -> np.ndarray:
        return recalled(self.client, state, samples, self.shape, self.task, 0)

    def scores(self, state: Any, samples: Samples, order: np.ndarray) -> np.ndarray:
        return scored(self.client, state, samples, order, self.task, 0)


def _one_batch(
    model: _Asked, twin: Elsewhere, samples: Samples, others: Samples, order: np.ndarray
) -> Mapping[str, np.ndarray]:
    """For each control, a value for each sample."""
    size, got = len(samples), {}
    decoys = replace(samples, sequences=others.sequences)  # The same keys, so that none is asked in vain.
    state = model.write(samples)
    measured = state_bytes(state, size) is not None
    kept = bare_copy(state) if measured else None
    tokens, scores = model.recall(state, samples), model.scores(state, samples, order)
    tolerance = _OF_RANGE * np.median(np.ptp(scores, axis=1)) + _OF_SIZE * np.abs(scores)

    def moved(again: np.ndarray) -> np.ndarray:
        return np.asarray((np.abs(again - scores) > tolerance).any(1))

    if measured:
        got["state_unchanged"] = changed_rows(kept, state, size)
        handed = functools.partial(
            _from_arrays, model.task, model.shape, [*_arrays(kept)], decoys, samples, order
        )
        again = twin(handed)
        got["state_alone"] = (again[0] != tokens).any(1) | moved(again[1]) if again else np.ones(size, bool)
    else:  # A state that cannot be looked into must at least give the same scores twice.
        got["state_unchanged"] = moved(model.scores(state, samples, order))
    del state, kept

    got["call_order"] = moved(model.scores(model.write(samples), samples, order[:, ::-1]))

    # Each sample keeps its row, and the batch its shape, so that even half precision rounds alike.
    got["batch_companions"] = np.zeros(size, bool)
    for parity in range(min(2, size)):
        stays = np.arange(size) % 2 == parity
        mixed = items.joined([samples, others])[np.arange(size) + size * ~stays]
        got["batch_companions"] |= stays & moved(model.scores(model.write(mixed), mixed, order))

    foreign = model.write(decoys)
    foreign = bare_copy(foreign) if measured else foreign  # A model may reuse its buffers.
    model.write(samples)  # Whatever the model keeps on itself now knows the answers.
    blind = model.scores(foreign, samples, order)
    truth, edits = blind[:, :1], blind[:, 1 : 1 + EDITS]
    got["other_state"] = ((truth > edits).mean(1) + (truth >= edits).mean(1)) / 2
    return got


def _from_arrays(
    task: str,
    shape: Shape,
    arrays: list[Any],
    decoys: Samples,
    samples: Samples,
    order: np.ndarray,
    client: Client,
) -> tuple[np.ndarray, np.ndarray] | None:
    """The recall and scores of a copy that has never been shown these sequences, or None if it cannot go on.

    Its own state of other sequences supplies the containers, since even a dict's keys could hold data.
    """
    twin, remaining = _Asked(client, task, shape), iter(arrays)
    template = twin.write(decoys)
    if sum(1 for _ in _arrays(template)) != len(arrays):
        return None
    state = _mapped(template, lambda _: next(remaining))
    try:
        return twin.recall(state, samples), twin.scores(state, samples, order)
    except LookupError:  # The state points at something that this process lacks.
        return None


def bare_copy(state: Any) -> Any:
    """What was measured and no more: neither an attribute of a container, nor the array behind a view."""

    def bare(array: Any) -> Any:
        if hasattr(array, "detach"):
            return array.detach().as_subclass(sys.modules["torch"].Tensor).clone()
        return np.array(array) if isinstance(array, np.ndarray) else array.copy()

    return _mapped(state, bare)


def _mapped(state: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(state, Mapping):
        return _rebuilt(state, {name: _mapped(part, change) for name, part in state.items()})
    if isinstance(state, tuple | list):
        return _rebuilt(state, [_mapped(part, change) for part in state])
    return change(state)


def changed_rows(before: Any, after: Any, size: int) -> np.ndarray:
    """bool[S]."""
    old, new = list(_arrays(before)), list(_arrays(after))
    if [getattr(part, "shape", None) for part in new] != [part.shape for part in old]:
        return np.ones(size, bool)
    changed = np.zeros(size, bool)
    for ours, theirs in zip(old, new, strict=True):
        differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))  # NaN may stay NaN.
        flags = np.asarray(differs.cpu() if hasattr(differs, "cpu") else differs)
        changed |= flags.any(tuple(range(1, flags.ndim)))
    return changed


def _rebuilt(container: Any, parts: Any) -> Any:
    try:
        return container._make(parts) if hasattr(container, "_make") else type(container)(parts)
    except TypeError:  # Such as a defaultdict, which is not built from its items alone.
        return parts


def _arrays(state: Any) -> Iterator[Any]:
    if isinstance(state, Mapping | tuple | list):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _arrays(part)
    else:
        yield state
