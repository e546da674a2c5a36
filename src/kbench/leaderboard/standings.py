"""Who is ranked with whom, and which of them are tied."""

import itertools
import json
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kbench.core.intervals import Outcomes
from kbench.core.protocol import Protocol
from kbench.core.summary import Result
from kbench.leaderboard.eligibility import same_data
from kbench.models.options import format_value
from kbench.runs.diff import signs
from kbench.runs.mismatches import Key, same_samples


@dataclass(frozen=True)
class Contestant:
    result: Result
    outcomes: Mapping[Key, Outcomes] = field(default_factory=dict)  # Without them there is no pairing.


@dataclass(frozen=True)
class Rank:
    """How one result stands among the others on one metric of one task."""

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


def divisions(contestants: Sequence[Contestant]) -> list[Division]:
    groups: list[list[Contestant]] = []
    for new in contestants:
        fitting = (group for group in groups if all(_comparable(new.result, old.result) for old in group))
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(new)
    conditions = [_conditions(group[0].result) for group in groups]
    found = []
    for i, group in enumerate(groups):
        facts = disclosed(group[0].result) + group[0].result.summary.deviations.labels()
        if conditions.count(conditions[i]) > 1:
            facts.append(f"data version {conditions[: i + 1].count(conditions[i])}")
        found.append(Division(", ".join(facts), [member.result for member in group], _ranks(group)))
    return found


def disclosed(result: Result) -> list[str]:
    return [f"{key}={format_value(value)}" for key, value in sorted(result.summary.model.disclosures.items())]


def _conditions(result: Result) -> tuple[object, ...]:
    disclosures = json.dumps(result.summary.model.disclosures, sort_keys=True)
    return result.protocol.sha256, result.summary.deviations, disclosures


def _comparable(a: Result, b: Result) -> bool:
    return _conditions(a) == _conditions(b) and same_data(a.summary, b.summary)


def _ranks(group: Sequence[Contestant]) -> dict[tuple[str, Key], Rank]:
    protocol = group[0].result.protocol
    fields: dict[Key, list[Contestant]] = {}
    for key in dict.fromkeys(key for member in group for key in member.outcomes):
        field = [member for member in group if key in member.outcomes and key in member.result.summary.by_key]
        if len(field) > 1 and all(same_samples(field[0].outcomes[key], m.outcomes[key]) for m in field):
            better = 1 if protocol.metrics[key[1]]["direction"] == "lower" else -1
            fields[key] = sorted(field, key=lambda m: better * m.result.summary.by_key[key].value)
    pairs = (
        (first.outcomes[key], second.outcomes[key])
        for key, field in fields.items()
        for first, second in itertools.combinations(field, 2)
    )
    verdicts, ranks = iter(signs(pairs, protocol.seed)), {}
    for key, field in fields.items():
        places = range(len(field))
        tied = {pair for pair in itertools.combinations(places, 2) if not next(verdicts)}
        tied |= {(j, i) for i, j in tied}
        cliques = list(zip(_letters(), _cliques(tied, places), strict=False))
        directed = protocol.metrics[key[1]]["direction"] != "none"
        for i, member in enumerate(field):
            ranks[member.result.label, key] = Rank(
                [field[j].result.label for j in places if (i, j) in tied],
                [letter for letter, clique in cliques if i in clique],
                directed and all((i, j) in tied for j in range(i)),
            )
    return ranks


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
