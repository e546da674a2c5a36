"""A sweep: an ordinary run for each point of a grid of models, options and protocol settings."""

import itertools
import logging
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from kbench.core import seeds
from kbench.core.documents import canonical_sha256
from kbench.core.errors import KbenchError, choices
from kbench.core.protocol import Protocol, changed, freeze, load_protocol
from kbench.core.redaction import redacted
from kbench.core.sources import local_path
from kbench.core.summary import Deviations, Result, Summary
from kbench.models.options import as_json, as_meant, format_value, parse_option, parse_value
from kbench.models.spec import recipe_for
from kbench.runs.finished import AUDIT, FinishedRun
from kbench.runs.groups import MAX_RUNS, SUFFIX, Candidate, GroupFile, Selection, assignments, grouped
from kbench.runs.points import Failed, Work, run_all, timed, width
from kbench.runs.runner import Execution, Forecast, Request, Runner
from kbench.suites.base import suite_of

MAX_POINTS = 1000
Axes = Mapping[str, Sequence[Any]]
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Point:
    request: Request
    model: str
    settings: Mapping[str, Any]

    @property
    def coordinates(self) -> dict[str, Any]:
        return dict(redacted({**self.settings, **self.request.options}))

    def at(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name, value in self.coordinates.items() if name in names}

    def without(self, names: Sequence[str]) -> "Point":
        options, settings = (
            {name: value for name, value in own.items() if name not in names}
            for own in (self.request.options, self.settings)
        )
        return Point(replace(self.request, options=options), self.model, settings)

    @property
    def key(self) -> str:
        return format_value([self.model, as_json(self.settings), as_json(self.request.options)])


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
class SweptGroup:
    """One model at one combination of the values that are neither selected nor repeated."""

    point: Point  # With the chosen values, and without the repeated ones.
    result: Result
    file: GroupFile
    runs: Sequence[SweptRun]

    @property
    def summary(self) -> Summary:
        return self.result.summary

    def __fspath__(self) -> str:
        return str(self.file.path)


@dataclass(frozen=True)
class Failure:
    point: Point
    cause: str


@dataclass
class Swept:
    runs: list[SweptRun] = field(default_factory=list)
    groups: list[SweptGroup] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class Design:
    """What the swept keys are for, and what things are called."""

    select: Sequence[str] = ()
    repeat: Sequence[str] = ()
    by: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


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
        design: Design,
    ) -> None:
        if both := set(options) & set(settings):
            raise KbenchError(f"{min(both)} is both an option and a setting. Sweep one of them at a time.")
        self.base, self.output, self.execution = base, output, execution
        self.suite, self.labels = suite_of(base.protocol), design.labels
        base.deviations.check(base.protocol)
        self.tasks = base.protocol.select(base.tasks)
        study, keys = self.suite.study, [*design.select, *design.repeat]
        pinned = {**study.select, **study.repeat} if study else {}
        self.own_study = bool(pinned) and not keys and not pinned.keys() & options.keys()
        if study and self.own_study:
            design, keys = replace(design, select=[*study.select], repeat=[*study.repeat]), [*pinned]
        self.options = {
            **options,
            **{key: pinned[key] for key in keys if key in pinned and key not in options},
        }
        self.settings = {name: _distinct(axis) for name, axis in settings.items()}
        axes = {**self.settings, **self.options}
        self.varying = [name for name, values in axes.items() if len(values) > 1]
        self.select = [_key("--select", name, axes) for name in design.select]
        self.repeat = [_key("--repeat", name, axes) for name in design.repeat]
        self.dividing = [name for name in self.varying if name not in (*self.select, *self.repeat)]
        self.models = self._own_options(list(dict.fromkeys(models)) or [self.suite.default_model], options)
        if (size := _size(settings) * sum(map(_size, self.models.values()))) > MAX_POINTS:
            raise KbenchError(f"The grid has {size:,} points, past the limit of {MAX_POINTS:,}.")
        if _size({name: axes[name] for name in self.repeat}) > MAX_RUNS:
            raise KbenchError(f"--repeat gives a group more than the limit of {MAX_RUNS} runs.")
        self.width = 1  # How many points run at once, when they have been forecast.
        self.by = self._criteria(design.by)
        self.validation = self._validation() if self.select else base.deviations

    # Planning.

    def plan(self) -> list[list[list[Point]]]:
        """The points by group, then by candidate, then by replicate."""
        groups: dict[str, dict[str, list[Point]]] = {}
        for point in self._points():
            candidates = groups.setdefault(point.without([*self.select, *self.repeat]).key, {})
            candidates.setdefault(point.without(self.repeat).key, []).append(point)
        planned = [[*candidates.values()] for candidates in groups.values()]
        self._check_labels([candidates[0][0] for candidates in planned])
        return planned

    def forecasts(
        self, planned: Sequence[Sequence[Sequence[Point]]], timing: bool
    ) -> list[tuple[Point, Forecast]]:
        """Check every point, and say what is left of it. The middle candidate stands for the choice."""
        trials = [point for group in planned for own in self._tried(group) for point in own]
        shown = [(point, self._work(point)) for point in map(self._on_validation, trials)]
        for group in planned:
            for point in (middle := group[(len(group) - 1) // 2]):
                work = replace(self._work(point, middle), trained_in=self.output if point in trials else None)
                shown.append((point.without(self.select) if len(group) > 1 else point, work))
        points, works = [point for point, _ in shown], [work for _, work in shown]
        left = [replace(work.left, training=work.left.training and not work.trained_in) for work in works]
        if timing:
            kinds = {w: (p.without([*self.select, *self.repeat]).key, p.request.deviations) for p, w in shown}
            seconds = timed(works, self.execution, kinds.get)
            left = [replace(own, seconds=trial.seconds) for own, trial in zip(left, seconds, strict=True)]
        self.width = width(works, self.execution)
        return list(zip(points, left, strict=True))

    def _points(self) -> Iterable[Point]:
        drafts = [(changes, changed(self.base.protocol, changes)) for changes in _grid(self.settings)]
        for name in self.base.protocol.sources if self.settings else ():
            # Freezing would pin a changed file anew.
            local_path(self.base.protocol, name, self.execution.data_dir)
        for changes, draft in drafts:
            shared = self.base
            if draft.sha256 != self.base.protocol.sha256:
                shared = replace(shared, protocol=self._frozen(draft, changes), tasks=())
            for model, axes in self.models.items():
                for options in _grid(axes):
                    yield Point(replace(shared, model=model, options=options), model, changes)

    def _tried(self, group: Sequence[Sequence[Point]]) -> list[Sequence[Point]]:
        """The runs that a choice goes by. To save time, a protocol's own study takes one replicate."""
        return [own[:1] if self.own_study else own for own in group if len(group) > 1]

    def _on_validation(self, point: Point) -> Point:
        return replace(point, request=replace(point.request, deviations=self.validation))

    def _work(self, point: Point, replicates: Sequence[Point] = ()) -> Work:
        root, audited = (
            self.output / "runs",
            self.own_study and point in replicates[:1] and len(replicates) > 1,
        )
        runner = Runner(point.request, self.execution, root=root)
        audited = audited and not (runner.folder.path / AUDIT).exists()
        return Work(self.run_label(point), point.request, root, runner.dry_run(), audited=audited)

    # Running.

    def execute(self, planned: Sequence[Sequence[Sequence[Point]]]) -> Swept:
        """Choose on validation, and score only the choices. A point that fails does not stop the others."""
        swept = Swept()
        trials = {p: self._on_validation(p) for group in planned for own in self._tried(group) for p in own}
        tried = dict(zip(trials, self._run({p: self._work(p) for p in trials.values()}), strict=True))
        chosen: list[tuple[Sequence[Point], Selection | None]] = []
        for group in planned:
            ends = {trials[p]: tried[p] for own in self._tried(group) for p in own}
            failed = {point: end for point, end in ends.items() if isinstance(end, Failed)}
            # Divergence speaks against a candidate. Any other failure says nothing of it.
            lost = [any(trials[p] in failed for p in own) for own in self._tried(group)]
            if failed and (all(lost) or not all(end.diverged for end in failed.values())):
                swept.failures += [Failure(point, end.cause) for point, end in failed.items()]
            else:
                chosen.append(self._choose(group, tried) if ends else (group[0], None))
        works = {point: self._work(point, points) for points, _ in chosen for point in points}
        for point in works.keys() & tried.keys() if self.validation.seed is None else ():
            works[point] = replace(works[point], trained_in=cast(SweptRun, tried[point]).folder)
        scored = dict(zip(works, self._run(works), strict=True))
        swept.runs = [run for run in scored.values() if isinstance(run, SweptRun)]
        swept.failures += [Failure(p, end.cause) for p, end in scored.items() if isinstance(end, Failed)]
        for points, selection in chosen:
            runs = [run for point in points if isinstance(run := scored[point], SweptRun)]
            if len(runs) == len(points):  # A mean of the survivors would flatter.
                swept.groups.append(self._group(runs, selection, swept.groups))
        return swept

    def _run(self, works: Mapping[Point, Work]) -> list[SweptRun | Failed]:
        ends = zip(works, run_all([*works.values()], self.execution), strict=True)
        return [self._read(point, end) if isinstance(end, Path) else end for point, end in ends]

    def _read(self, point: Point, folder: Path) -> SweptRun:
        run, tasks = FinishedRun.read(folder), point.request.protocol.select(point.request.tasks)
        metrics = tuple(metric for metric in run.summary.metrics if metric.task in tasks)
        run = replace(run, summary=replace(run.summary, metrics=metrics))
        run.warn_if_impossible()
        return SweptRun(point, folder, replace(run.result, label=self.run_label(point)))

    def _choose(
        self, group: Sequence[Sequence[Point]], tried: Mapping[Point, SweptRun | Failed]
    ) -> tuple[Sequence[Point], Selection]:
        ends = [[tried[point] for point in own] for own in self._tried(group)]
        sound = [[run.summary for run in own if isinstance(run, SweptRun)] for own in ends]
        sound = [own if len(own) == len(ends[0]) else [] for own in sound]
        label, summaries = self.label(group[0][0], self.dividing), [s for own in sound for s in own]
        shared = [key for key in summaries[0].by_key if all(key in s.by_key for s in summaries)]
        names = list(dict.fromkeys(name for _, name in shared))
        if (by := next((name for name in self.by if name in names), None)) is None:
            raise KbenchError(f"--by: not every run of {label} has {self.by[0]}. {choices('', names)}")
        keys = [key for key in shared if key[1] == by]
        candidates = [
            Candidate(
                points[0].at(self.select), [statistics.fmean(s.by_key[k].value for k in keys) for s in own]
            )
            for points, own in zip(group, sound, strict=True)
        ]
        sign = -1 if self.base.protocol.metrics[by]["direction"] == "lower" else 1
        scores = [-math.inf if own.value is None else sign * own.value for own in candidates]
        best = scores.index(max(scores))
        on = ", ".join(self.validation.labels())
        selection = Selection(by, on, [task for task, _ in keys], candidates, candidates[best].options)
        log.log(logging.WARNING if selection.edges else logging.INFO, "%s: %s", label, selection.note)
        return group[best], selection

    def _group(
        self, runs: Sequence[SweptRun], selection: Selection | None, earlier: Sequence[SweptGroup]
    ) -> SweptGroup:
        point = runs[0].point.without(self.repeat)
        label, own = self.label(point, self.dividing), point.without(self.select).coordinates
        words = [runs[0].summary.model.id.partition("(")[0], *map(format_value, own.values())]
        name = re.sub(r"[^A-Za-z0-9_.+]+", "-", "-".join(words))[:80].strip("-._+") or "model"
        if name.casefold() in (group.file.name.casefold() for group in earlier):
            name += f"-{len(earlier) + 1}"
        file = GroupFile(
            self.output / "groups" / f"{name}{SUFFIX}", label, [r.folder for r in runs], selection
        )
        return SweptGroup(point, grouped(label, [run.result for run in runs]), file, runs)

    # Names.

    def label(self, point: Point, names: Sequence[str], model: bool = True) -> str:
        """The model, with those of its coordinates that are named. A user may rename any part, or all."""
        parts = self._parts(point, names)[not model :]
        return self.labels.get(", ".join(parts)) or ", ".join(self.labels.get(part, part) for part in parts)

    def run_label(self, point: Point) -> str:
        checks = point.request.deviations != self.base.deviations
        return self.label(point, self.varying) + (" (to choose by)" if checks else "")

    def _parts(self, point: Point, names: Sequence[str]) -> list[str]:
        model = _short(point.model, self.models, "/") if ".py:" in point.model else point.model
        own = {_short(name, self.varying, "."): value for name, value in point.at(names).items()}
        return [redacted(model), *(assignments({name: value}) for name, value in own.items())]

    def _check_labels(self, points: Sequence[Point]) -> None:
        parts = [self._parts(point, self.dividing) for point in points]
        known = dict.fromkeys(label for own in parts for label in [*own, ", ".join(own)])
        for old in (old for old in self.labels if old not in known):
            raise KbenchError(f"--label: nothing is called {old!r}. {choices(old, known)}")
        if len({self.label(point, self.dividing) for point in points}) < len({*map(tuple, parts)}):
            raise KbenchError("--label gives two groups the same name.")

    # What was asked for.

    def _criteria(self, by: str | None) -> list[str]:
        """The metrics to select by, of which the first that the runs have counts."""
        metrics = self.base.protocol.metrics
        directed = [name for name, metric in metrics.items() if metric["direction"] != "none"]
        if by and by not in directed:
            raise KbenchError(
                f"--by: {by!r} is no metric in which more or less is better. {choices(by, directed)}"
            )
        if both := set(self.select) & set(self.repeat):
            raise KbenchError(f"{min(both)} cannot be both selected and repeated.")
        if self.select and not directed:
            raise KbenchError(f"--select: no metric of {self.base.protocol.id} says which way is better.")
        return [by] if by else [*(name for name in self.suite.select_by if name in directed), *directed]

    def _validation(self) -> Deviations:
        """The validation split or, where there is none, other items from a seed that the protocol's gives."""
        protocol = self.base.protocol
        if "validation" in protocol.suite.splits:
            return replace(self.base.deviations, split="validation")
        if protocol.suite.reseedable(protocol) and self.suite.seed_changes_items:
            return replace(
                self.base.deviations, seed=int(seeds.stream(protocol.seed, "validation").random_raw() >> 32)
            )
        raise KbenchError(
            f"--select: {protocol.id} has only test items, and a choice made on them would flatter. Sweep "
            "other items of your own, and then run the best."
        )

    def _own_options(self, models: list[str], given: Axes) -> dict[str, Axes]:
        """Each model with the options that it takes, so that a baseline can stand beside a tuned model."""
        taken: dict[str, Axes] = {}
        known: dict[str, Any] = {}
        for model in models:
            recipe = recipe_for(self.suite, model, {})
            taken[model] = {
                name: _distinct(as_meant(name, value, recipe.parameters.get(name)) for value in axis)
                for name, axis in self.options.items()
                if recipe.takes(name)
            }
            known |= recipe.defaults
        for name in given:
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


def _key(flag: str, name: str, axes: Axes) -> str:
    """The last part of a setting's path is name enough."""
    matches = [name] if name in axes else [key for key in axes if key.endswith(f".{name}")]
    if len(matches) != 1:
        raise KbenchError(
            f"{flag}: {name!r} is not swept. Give its values with -O or --set. {choices(name, axes)}"
        )
    return matches[0]


def _short(name: str, among: Iterable[str], separator: str) -> str:
    """Its last part, if that tells it from the others."""
    last = name.rpartition(separator)[2]
    return last if sum(other.rpartition(separator)[2] == last for other in among) == 1 else name


def _distinct(values: Iterable[Any]) -> list[Any]:
    return [*{format_value(as_json({"value": value})["value"]): value for value in values}.values()]


def _size(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def _grid(axes: Axes) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
