"""Who is ranked with whom, and which of them are tied."""

import functools
import itertools
import json
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kbench.core.headline import LAST, Headline, Placement
from kbench.core.protocol import Protocol
from kbench.core.summary import Result
from kbench.leaderboard.entry import same_data
from kbench.models.options import format_value
from kbench.runs.diff import group_difference, signs
from kbench.runs.mismatches import Key, same_samples
from kbench.suites.base import headlines_of, impossible_scores, placement_of

IMPOSSIBLE, ONE_SEED = "IMPOSSIBLE score", "one seed"


@dataclass(frozen=True)
class Rank:
    """How one result stands among the others on one figure."""

    tied_with: Sequence[str]
    groups: Sequence[str]  # Letters. Two results share one exactly when they are tied.
    leads: bool  # No other is better.


@dataclass(frozen=True)
class Division:
    """Results on the same items under the same conditions."""

    label: str  # What sets it apart. It may be empty.
    results: Sequence[Result]
    ranks: Mapping[tuple[str, Key], Rank]  # By the result's label.

    @property
    def protocol(self) -> Protocol:
        return self.results[0].protocol

    @functools.cached_property
    def rankings(self) -> list["Ranking"]:
        return rankings(self.results)


@dataclass(frozen=True)
class Ranked:
    """A row of a ranking."""

    result: Result
    placement: Placement
    headlines: Mapping[str, Headline]  # By name.
    place: int | None = None
    ranks: Mapping[str, Rank] = field(default_factory=dict)


@dataclass(frozen=True)
class Ranking:
    """The results of one track and one of the suite's divisions, by their headlines, the best first."""

    track: str
    division: str
    figures: Sequence[Headline]  # An example of each.
    rows: Sequence[Ranked]


def divisions(results: Sequence[Result]) -> list[Division]:
    groups: list[list[Result]] = []
    for new in results:
        fitting = (group for group in groups if all(_comparable(new, old) for old in group))
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(new)
    conditions = [_conditions(group[0]) for group in groups]
    divided = []
    for i, group in enumerate(groups):
        facts = disclosed(group[0]) + group[0].summary.deviations.labels()
        if conditions.count(conditions[i]) > 1:
            facts.append(f"data version {conditions[: i + 1].count(conditions[i])}")
        ranks = _ranks([result for result in group if not bar_of(result, group)])
        divided.append(Division(", ".join(facts), group, ranks))
    return divided


def rankings(results: Sequence[Result]) -> list[Ranking]:
    """By track, and then in the suite's order of divisions. The results must be comparable."""
    groups: dict[tuple[str, float, str], list[Ranked]] = {}
    for result in results:
        headlines, bar = headlines_of(result), bar_of(result, results)
        for track in dict.fromkeys(headline.track for headline in headlines):
            placement = placement_of(result, track)
            if bar:
                placement = replace(placement, remark=bar, ranked=False)
            row = Ranked(result, placement, {h.name: h for h in headlines if h.track == track})
            groups.setdefault((track, placement.order, placement.division), []).append(row)
    return [ranking_of(track, division, rows) for (track, _, division), rows in sorted(groups.items())]


def bar_of(result: Result, rivals: Sequence[Result]) -> str:
    """What keeps a result out of every ranking. One training cannot be set against a mean over several."""
    if impossible_scores(result):
        return IMPOSSIBLE
    alone = result.summary.training and not result.replicates
    return ONE_SEED if alone and any(rival.replicates for rival in rivals) else ""


def ranking_of(track: str, division: str, rows: Sequence[Ranked]) -> Ranking:
    fullest = sorted(rows, key=lambda row: -len(row.headlines))
    figures = {name: headline for row in fullest for name, headline in row.headlines.items()}
    names = [name for name, headline in figures.items() if headline.ranks]

    def key(row: Ranked) -> list[tuple[float, ...]]:
        return [row.headlines[name].rank_key if name in row.headlines else LAST for name in names]

    rows = sorted(rows, key=lambda row: (row.placement.ranked, key(row)), reverse=True)
    ranked = [row for row in rows if row.placement.ranked]
    ranks: dict[str, dict[str, Rank]] = {row.result.label: {} for row in rows}
    for name in names:
        rivals = {row.result.label: row.headlines[name] for row in ranked if name in row.headlines}
        order = sorted(rivals, key=lambda label: rivals[label].rank_key, reverse=True)
        beaten = (rivals[a].beats(rivals[b]) for a, b in itertools.combinations(order, 2))
        for label, rank in _with_ties(order, beaten).items() if len(order) > 1 else ():
            ranks[label][name] = rank
    places = {row.result.label: 1 + sum(key(other) > key(row) for other in ranked) for row in ranked}
    rows = [replace(row, place=places.get(row.result.label), ranks=ranks[row.result.label]) for row in rows]
    return Ranking(track, division, list(figures.values()), rows)


def disclosed(result: Result) -> list[str]:
    return [f"{key}={format_value(value)}" for key, value in sorted(result.summary.model.disclosures.items())]


def _conditions(result: Result) -> tuple[object, ...]:
    disclosures = json.dumps(result.summary.model.disclosures, sort_keys=True)
    return result.protocol.sha256, result.summary.deviations, disclosures


def _comparable(a: Result, b: Result) -> bool:
    return _conditions(a) == _conditions(b) and same_data(a.summary, b.summary)


def _ranks(group: Sequence[Result]) -> dict[tuple[str, Key], Rank]:
    rivals: dict[Key, list[Result]] = {}
    for key in dict.fromkeys(key for result in group for key in result.summary.by_key):
        own = [r for r in group if key in r.summary.by_key and all(key in run.outcomes for run in r.runs)]
        outcomes = [run.outcomes[key] for result in own for run in result.runs]
        if len(own) > 1 and all(same_samples(outcomes[0], other) for other in outcomes):
            better = 1 if own[0].protocol.metrics[key[1]]["direction"] == "lower" else -1
            rivals[key] = sorted(own, key=lambda result: better * result.summary.by_key[key].value)
    pairs = [(a, b, key) for key, own in rivals.items() for a, b in itertools.combinations(own, 2)]
    lone = ((a.outcomes[key], b.outcomes[key]) for a, b, key in pairs if not (a.replicates or b.replicates))
    lone_signs, ranks = iter(signs(lone, group[0].protocol.seed) if group else ()), {}
    verdicts = (
        group_difference(a, b, key).sign if a.replicates or b.replicates else next(lone_signs)
        for a, b, key in pairs
    )
    for key, own in rivals.items():
        directed = own[0].protocol.metrics[key[1]]["direction"] != "none"
        for label, rank in _with_ties([result.label for result in own], verdicts).items():
            ranks[label, key] = replace(rank, leads=rank.leads and directed)
    return ranks


def _with_ties(labels: Sequence[str], differ: Iterator[object]) -> dict[str, Rank]:
    """`labels` are in order, the best first. `differ` has a verdict for each of their pairs in turn."""
    places = range(len(labels))
    tied = {pair for pair in itertools.combinations(places, 2) if not next(differ)}
    tied |= {(j, i) for i, j in tied}
    cliques = list(zip(_letters(), _cliques(tied, places), strict=False))
    return {
        label: Rank(
            [labels[j] for j in places if (i, j) in tied],
            [letter for letter, clique in cliques if i in clique],
            all((i, j) in tied for j in range(i)),
        )
        for i, label in enumerate(labels)
    }


def _cliques(tied: set[tuple[int, int]], places: range) -> Iterator[set[int]]:
    """Sets of mutually tied results that together cover every tie. Ties are not transitive."""
    covered: set[tuple[int, int]] = set()
    for pair in sorted(tied):
        if pair not in covered:
            clique = set(pair)
            for other in places:
                if all((other, member) in tied for member in clique):
                    clique.add(other)
            covered.update(itertools.permutations(clique, 2))
            yield clique


def _letters() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))
