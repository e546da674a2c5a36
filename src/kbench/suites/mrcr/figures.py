"""Scores against context length, the headlines that sum them up, and what the items look like."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from kbench.core.figures import Chart, Exhibit, Glossary, Panel, Point, Series, Table
from kbench.core.headline import Headline, crossing
from kbench.core.protocol import Protocol
from kbench.core.summary import Result
from kbench.suites.mrcr.protocol import generates
from kbench.suites.mrcr.scoring import ANY_NEEDLE, ANY_REPLY

GLOSSARY = Glossary(
    {
        "strict": "How closely the answer matches the wanted reply, from 0 to 1. It is 0 unless the answer "
        "starts with the marker that the question gives.",
        "lenient": "The same match, of whatever follows the marker's last occurrence in the answer.",
        "needles": "The replies to one repeated request. A question asks for the i-th of them.",
    },
    "In 4needle_8K-16K a request recurs 4 times, in a conversation of 8K to 16K tokens.",
    {"random-needle": "baseline", "random-reply": "baseline", "oracle": "ceiling"},
)
LEVEL = 0.75  # Well above what copying any needle earns, which with two is over one half.
_BINS = 10


@dataclass(frozen=True)
class Profile:
    """What the self-checks saw of one task."""

    task: str
    bounds: Sequence[int] | None
    tokens: Sequence[int]
    groups: int
    positions: Sequence[float]  # Of each wanted needle, as a share of the turns.
    any_needle: float
    any_reply: float


def headlines(result: Result) -> Iterator[Headline]:
    for track, tasks in _tracks(result).items():
        by_length = defaultdict(list)
        for task in tasks:
            low, high = result.protocol.tasks[task].get("tokens", (0, 0))
            by_length[high if low else 0].append(result.summary.by_key[task, "strict"].point(high))
        curve = [_mean(length, points) for length, points in sorted(by_length.items())]
        if len(curve) > 1 and 0 not in by_length:  # A cumulative task, which starts at 0, has no one length.
            about = (
                f"Effective length is the tokens up to which strict stays at {LEVEL} or more, averaged over "
                "the track's needle counts. A task stands at the top of its range."
            )
            yield crossing(track, "effective_length", "Effective length", curve, LEVEL, about)
        mean, about = _mean(0, curve), "Mean strict is over the track's lengths and needle counts."
        yield Headline(track, "mean_strict", "Mean strict", mean.value, mean.interval, about)


def _tracks(result: Result) -> dict[str, list[str]]:
    """The complete tracks, and each needle count's unbroken run of lengths that none of them holds."""

    def scored(task: str) -> bool:
        return (task, "strict") in result.summary.by_key

    tracks = {track: tasks for track, tasks in result.protocol.tracks.items() if all(map(scored, tasks))}
    for needles, tops in _lengths(result.protocol).items():
        run = list(itertools.takewhile(scored, (task for _, task in tops)))
        if len(run) > 1 and not any(set(run) <= set(tasks) for tasks in tracks.values()):
            tracks[f"{needles}needle_to_{tops[len(run) - 1][0]}"] = run
    return tracks


def _lengths(protocol: Protocol) -> dict[int, list[tuple[int, str]]]:
    """For each needle count, its tasks with the tops of their ranges, rising. None is cumulative."""
    tops = defaultdict(list)
    for name, task in protocol.tasks.items():
        if "needles" in task and task.get("tokens", [0])[0]:
            tops[task["needles"]].append((task["tokens"][1], name))
    return {needles: sorted(tops[needles]) for needles in sorted(tops)}


def _mean(x: int, points: Sequence[Point]) -> Point:
    """Tasks share no transcript, so their half-intervals add in squares, each side apart."""
    mean, ends = fmean(point.value for point in points), [(p.value, p.interval or (0, 1)) for p in points]
    below, above = (math.hypot(*(end[side] - value for value, end in ends)) / len(ends) for side in (0, 1))
    return Point(x, mean, (max(0.0, mean - below), min(1.0, mean + above)))


def scores_by_length(results: Sequence[Result]) -> Iterator[Exhibit]:
    """A chart for each protocol and use of tools, since none of these compare."""
    alike = defaultdict(list)
    for result in results:
        alike[result.protocol.sha256, bool(result.summary.model.disclosures.get("tools"))].append(result)
    for (_, tools), members in sorted(alike.items(), key=lambda item: item[0][::-1]):
        protocol = members[0].protocol
        panels = []
        for needles, tops in _lengths(protocol).items():
            if series := [own for result in members if (own := _series(result, tops)).points]:
                levels = {"any needle": ANY_NEEDLE.get(needles, 1 / needles), "any reply": ANY_REPLY}
                panels.append(
                    Panel(
                        f"{needles} needles",
                        "tokens (top of the range)",
                        "strict score",
                        series,
                        log_x=True,
                        levels=levels,
                    )
                )
        if panels:
            yield Chart(
                f"{protocol.id}-by-length{'-tools' if tools else ''}",
                f"{protocol.id}: score against context length, {'with' if tools else 'without'} tools",
                "Bands are 95% intervals over needle groups. The lines are the scores of copying at random."
                + (
                    " The items are generated by kbench: these are not scores on DeepMind's data."
                    if generates(protocol)
                    else ""
                ),
                panels,
            )


def of_items(profiles: Sequence[Profile]) -> Iterator[Exhibit]:
    rows: list[list[str | int | float]] = [
        [
            p.task,
            len(p.tokens),
            p.groups,
            min(p.tokens),
            max(p.tokens),
            p.any_needle,
            p.any_reply,
            _distance(p.positions),
        ]
        for p in profiles
    ]
    yield Table(
        "mrcr-items",
        "The items",
        "Any needle, any reply: the expected score of copying one at random. Position gap: the "
        "Kolmogorov–Smirnov distance of the wanted needles' places from uniform; by chance it is under "
        "about 1.4/√questions.",
        ["task", "questions", "groups", "shortest", "longest", "any needle", "any reply", "position gap"],
        rows,
    )
    panels = []
    if shares := [
        (n - p.bounds[0]) / (p.bounds[1] - p.bounds[0]) for p in profiles if p.bounds for n in p.tokens
    ]:
        panels.append(
            _histogram("Lengths", "place in the task's range, %", np.clip(shares, 0, 1) * 100, (0, 100))
        )
    elif tokens := [n for p in profiles for n in p.tokens]:
        panels.append(
            _histogram(
                "Lengths", "tokens", np.array(tokens), (min(tokens), max(*tokens, min(tokens) + _BINS))
            )
        )
    if positions := [position for p in profiles for position in p.positions]:
        panels.append(
            _histogram(
                "Needle positions",
                "place in the conversation, %",
                np.array(positions) * 100,
                (0, 100),
                uniform=True,
            )
        )
    yield Chart(
        "mrcr-lengths-positions",
        "Lengths and needle positions",
        "All chosen tasks together. A bar is labelled with its middle.",
        panels,
    )


def _series(result: Result, tops: Sequence[tuple[int, str]]) -> Series:
    metrics = ((top, result.summary.by_key.get((task, "strict"))) for top, task in tops)
    return Series(result.label, [metric.point(top) for top, metric in metrics if metric])


def _histogram(
    title: str, x_label: str, values: np.ndarray, ends: tuple[int, int], uniform: bool = False
) -> Panel:
    counts, edges = np.histogram(values, _BINS, ends)
    points = [
        Point(f"{x:,.0f}", n / len(values))
        for x, n in zip((edges[:-1] + edges[1:]) / 2, counts.tolist(), strict=True)
    ]
    levels = {"uniform": 1 / _BINS} if uniform else {}
    return Panel(
        title,
        x_label,
        "share of questions",
        [Series("questions", points)],
        "bars",
        fraction=False,
        levels=levels,
    )


def _distance(positions: Sequence[float]) -> float:
    from scipy import stats

    return float(stats.ks_1samp(positions, stats.uniform.cdf, method="asymp").statistic) if positions else 1.0
