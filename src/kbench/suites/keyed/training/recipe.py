"""What a protocol pins of a training, in `settings.training`. It has a budget of tokens, or stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

from kbench.core.documents import FRACTION, between, record
from kbench.core.errors import KbenchError
from kbench.core.protocol import MAX_SEED

FINAL = "final"  # The one stage of a training on a budget.


def _list(items: Mapping[str, Any], least: int = 1, most: int = 64) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


_POSITIVE = {"type": "number", "exclusiveMinimum": 0}
_ITEMS = between(1, 2**16 - 1)
_SHARED = {
    "backbone": record({"width": between(1, 1024), "layers": between(1, 32), "hidden": between(1, 8192)}),
    "max_parameters": between(1, 10**8),
    "length": _ITEMS,
    "learning_rates": _list(_POSITIVE),
    "seeds": _list(between(0, MAX_SEED)),
    "betas": _list({"type": "number", "minimum": 0, "exclusiveMaximum": 1}, 2, 2),
    "weight_decay": FRACTION,
    "clip_norm": _POSITIVE,
    "warmup_steps": between(0, 10**9),
    "weights": {"enum": ["float16", "float32"]},
    "check_samples": between(1, 10_000),
}
_BUDGET = {
    "tokens": between(1, 10**12),
    "questions": between(1, 2**16),
    "schedule": _list(record({"n_items": _ITEMS, "from": FRACTION})),
    "largest_chance": FRACTION,
    "decay_share": FRACTION,
    "checks": between(1, 1000),
}
_STAGES = {
    "stages": _list(_ITEMS),
    "batch_size": between(1, 2**16),
    "max_steps": between(1, 10**7),
    "check_every": between(1, 10**7),
    "threshold": FRACTION,
}
SCHEMA = {
    "if": {"required": ["stages"]},
    "then": record(_SHARED | _STAGES),
    "else": record(_SHARED | _BUDGET),
}


@dataclass(frozen=True)
class Training:
    """docs/training.md describes each field."""

    vocabulary: int
    key_space: int
    backbone: Mapping[str, int]
    max_parameters: int
    length: int
    learning_rates: Sequence[float]
    seeds: Sequence[int]
    betas: Sequence[float]
    weight_decay: float
    clip_norm: float
    warmup_steps: int
    weights: str
    check_samples: int

    @staticmethod
    def of(settings: Mapping[str, Any]) -> Budget | Stages:
        kind = Stages if "stages" in settings["training"] else Budget
        given = {**settings, **settings["training"]}
        return kind(**{field.name: given[field.name] for field in fields(kind)})

    @property
    def middle_rate(self) -> float:
        return sorted(self.learning_rates)[(len(self.learning_rates) - 1) // 2]

    def warmup(self, step: int) -> float:
        """The share of the learning rate at a step, counted from 0."""
        return min(1.0, (step + 1) / max(1, self.warmup_steps))


@dataclass(frozen=True)
class Budget(Training):
    """One training on a fixed number of tokens. Each sample is read once, and asked for every key."""

    tokens: int
    questions: int
    schedule: Sequence[Mapping[str, Any]]
    largest_chance: float
    decay_share: float
    checks: int

    @property
    def items(self) -> list[int]:
        return [entry["n_items"] for entry in self.schedule]

    def n_items(self, tokens: int, draws: Sequence[float]) -> int:
        """A step's N, from the tokens read so far and two uniform draws."""
        begun = [entry["n_items"] for entry in self.schedule if tokens >= entry["from"] * self.tokens]
        return int(begun[-1 if draws[0] < self.largest_chance else int(draws[1] * len(begun))])

    def samples(self, n_items: int) -> int:
        return max(1, self.questions // n_items)

    def step_tokens(self, n_items: int, objective: str) -> int:
        pair = self.length + 1
        return self.samples(n_items) * (1 + n_items * (2 * pair + (objective == "recognition")))

    def decay(self, tokens: int) -> float:
        """The share of the learning rate, which falls linearly to 0 over the end of the budget."""
        return min(1.0, (1 - tokens / self.tokens) / self.decay_share) if self.decay_share else 1.0


@dataclass(frozen=True)
class Stages(Training):
    """The benchmark author's training: one N after another, each until it is learned."""

    stages: Sequence[int]
    batch_size: int
    max_steps: int
    check_every: int
    threshold: float

    @property
    def items(self) -> list[int]:
        return list(self.stages)


def validate(training: Budget | Stages) -> None:
    place = f"settings.training.{'stages' if isinstance(training, Stages) else 'schedule'}"
    if any(a >= b for a, b in pairwise(training.items)):
        raise KbenchError(f"{place}: N must rise, but is {training.items}.")
    if isinstance(training, Budget):
        starts = [entry["from"] for entry in training.schedule]
        if starts[0] or starts != sorted(starts):
            raise KbenchError(f'{place}: "from" must start at 0 and never fall, but is {starts}.')
        if training.tokens < (step := max(training.step_tokens(n, "recognition") for n in training.items)):
            raise KbenchError(
                f"settings.training.tokens: {training.tokens:,} are fewer than one step's {step:,}."
            )
