"""A sweep: an ordinary run for each point of a grid of models, options and protocol settings."""

import itertools
import logging
import math
import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kbench.core.documents import canonical_sha256
from kbench.core.errors import KbenchError, choices
from kbench.core.protocol import Protocol, changed, freeze, load_protocol
from kbench.core.redaction import redacted
from kbench.core.sources import local_path
from kbench.core.summary import Result, Summary
from kbench.models.options import as_json, as_meant, format_value, parse_option, parse_value
from kbench.models.spec import recipe_for
from kbench.runs.finished import FinishedRun
from kbench.runs.runner import Execution, Forecast, Request, Runner
from kbench.suites.base import suite_of

MAX_POINTS = 1000
Axes = Mapping[str, Sequence[Any]]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Point:
    request: Request
    model: str
    settings: Mapping[str, Any]

    @property
    def coordinates(self) -> dict[str, Any]:
        return dict(redacted({**self.settings, **self.request.options}))

    def label(self, names: Sequence[str]) -> str:
        """The model, with those of its coordinates that are named."""
        shown = [f"{name}={format_value(value)}" for name, value in self.coordinates.items() if name in names]
        return ", ".join([redacted(self.model), *shown])


@dataclass(frozen=True)
class SweptRun:
    point: Point
    folder: Path
    result: Result  # With the sweep's tasks alone, though the folder may hold more.

    @property
    def summary(self) -> Summary:
        return self.result.summary

    def __fspath__(self) -> str:
        return str(self.folder)


@dataclass(frozen=True)
class Failure:
    point: Point
    cause: str


def as_axes(given: Mapping[str, Any]) -> Axes:
    """A list, tuple, range or array is a key's values. Anything else is its one value."""
    axes = {}
    for name, value in given.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        axes[name] = list(value) if isinstance(value, list | tuple | range) else [value]
        if not axes[name]:
            raise KbenchError(f"{name}: has no values to sweep.")
    return axes


def parse_axes(pairs: Sequence[str]) -> dict[str, list[Any]]:
    """Each of KEY=A,B,C adds values to a key. A value that holds a comma is written as JSON."""
    axes: dict[str, dict[str, Any]] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name := name.strip()) or not equals:
            raise KbenchError(f"{pair!r}: write it as KEY=VALUE or KEY=A,B,C.")
        values, words = parse_value(f"[{text}]"), [word.strip() for word in text.split(",")]
        nested = set(text) & set('"[]{}')
        if not (nested and isinstance(values, list)):
            if len(words) > 1 and (nested or not all(words)):
                raise KbenchError(
                    f"{name}: cannot tell where the values end. Write each as JSON, as in "
                    f'{name}="a,b",[1,2], or repeat the flag for each.'
                )
            values = [parse_option(word) for word in words]
        axes.setdefault(name, {}).update((getattr(v, "text", None) or format_value(v), v) for v in values)
    return {name: list(values.values()) for name, values in axes.items()}


class Sweep:
    """`base` says what all runs share. They go under `output`, with the variants of the protocol."""

    def __init__(
        self,
        base: Request,
        execution: Execution,
        models: Sequence[str],
        options: Axes,
        settings: Axes,
        output: Path,
    ) -> None:
        if both := set(options) & set(settings):
            raise KbenchError(f"{min(both)} is both an option and a setting. Sweep one of them at a time.")
        self.base, self.output, self.options = base, output, options
        self.settings = settings = {name: _distinct(axis) for name, axis in settings.items()}
        self.execution = execution
        base.deviations.check(base.protocol)
        self.tasks = base.protocol.select(base.tasks)
        self.varying = [name for name, values in {**settings, **options}.items() if len(values) > 1]
        self.models = self._own_options(
            list(dict.fromkeys(models)) or [suite_of(base.protocol).default_model]
        )
        if (size := _size(settings) * sum(map(_size, self.models.values()))) > MAX_POINTS:
            raise KbenchError(f"The grid has {size:,} points, past the limit of {MAX_POINTS:,}.")

    def forecasts(self) -> list[tuple[Point, Forecast]]:
        """Check every point, and say what is left of it. No model is asked anything."""
        drafts = [(changes, changed(self.base.protocol, changes)) for changes in _grid(self.settings)]
        for name in self.base.protocol.sources if self.settings else ():
            # Freezing would pin a changed file anew.
            local_path(self.base.protocol, name, self.execution.data_dir)
        forecasts = []
        for changes, draft in drafts:
            shared = self.base
            if draft.sha256 != self.base.protocol.sha256:
                shared = replace(shared, protocol=self._frozen(draft, changes), tasks=())
            for model, axes in self.models.items():
                for options in _grid(axes):
                    point = Point(replace(shared, model=model, options=options), model, changes)
                    forecasts.append((point, self._runner(point).dry_run()))
        return forecasts

    def execute(self, points: Sequence[Point]) -> tuple[list[SweptRun], list[Failure]]:
        """Run every point. One that fails, as when its training diverges, does not stop the others."""
        runs, failures = [], []
        for number, point in enumerate(points, 1):
            log.info("Point %d of %d: %s", number, len(points), point.label(self.varying))
            try:
                runs.append(self._run(point))
            except Exception as error:
                own = isinstance(error, KbenchError)
                cause = redacted(str(error) if own else f"{type(error).__name__}: {error}")
                log.warning("That point failed: %s", cause if own else redacted(traceback.format_exc()))
                failures.append(Failure(point, cause))
        return runs, failures

    def _run(self, point: Point) -> SweptRun:
        runner = self._runner(point)
        summary = runner.execute()
        metrics = tuple(metric for metric in summary.metrics if metric.task in runner.tasks)
        run = FinishedRun(runner.folder, replace(summary, metrics=metrics), runner.protocol)
        run.warn_if_impossible()
        return SweptRun(point, runner.folder.path, replace(run.result, label=point.label(self.varying)))

    def _runner(self, point: Point) -> Runner:
        return Runner(point.request, self.execution, root=self.output / "runs")

    def _own_options(self, models: list[str]) -> dict[str, Axes]:
        """Each model with the options that it takes, so that a baseline can stand beside a tuned model."""
        taken: dict[str, Axes] = {}
        known: dict[str, Any] = {}
        for model in models:
            recipe = recipe_for(suite_of(self.base.protocol), model, {})
            taken[model] = {
                name: _distinct(as_meant(name, value, recipe.parameters.get(name)) for value in axis)
                for name, axis in self.options.items()
                if recipe.takes(name)
            }
            known |= recipe.defaults
        for name in self.options:
            if not any(name in axes for axes in taken.values()):
                raise KbenchError(f"No model of the sweep has the option {name!r}. {choices(name, known)}")
        return taken

    def _frozen(self, draft: Protocol, changes: Mapping[str, Any]) -> Protocol:
        """A variant under a name of its own, so that it never passes for the protocol that it came from."""
        chosen = draft.select(self.base.tasks)
        if len(chosen) < len(draft.tasks):  # Freezing makes the items of every task that is left in.
            draft = changed(draft, {"tasks": [draft.tasks[task] for task in chosen], "tracks": {}})
        words = "-".join(
            f"{path.rpartition('.')[2]}-{format_value(value)}" for path, value in changes.items()
        )
        slug = re.sub(r"[^A-Za-z0-9_.]+", "-", f"{draft.document['name']}-{words}")[:60].strip("-.")
        draft = changed(draft, {"name": f"{slug}-{canonical_sha256(draft.document)[:6]}"})
        target = self.output / "protocols" / f"{draft.id}.json"
        # A file that no digest pins may have changed since the variant was last frozen.
        if target.is_file() and all("sha256" in source for source in draft.sources.values()):
            return load_protocol(target)
        return freeze(draft, target, self.execution.data_dir)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return [*{format_value(as_json({"value": value})["value"]): value for value in values}.values()]


def _size(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def _grid(axes: Axes) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
