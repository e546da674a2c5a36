"""What the words on a page mean: kbench's own, and each suite's."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kbench.core.figures import Glossary
from kbench.core.protocol import Protocol
from kbench.core.summary import Result
from kbench.leaderboard.reproduce import MEANINGS
from kbench.suites.base import suite_of

_TASKS = "Tasks"
_COMMON = {
    "Track": "A set of tasks that is run as a whole and ranked separately.",
    "tools": "Whether the model could run code or call tools. Results that differ in this are never ranked "
    "together.",
    "baseline": "A built-in method with no trained weights, for comparison.",
    "ceiling": "An entry that nothing can beat, or a line at the best score that a state of that size "
    "allows.",
    "Seeds": "The number of training runs that a row averages. Its intervals cover both the seeds and the "
    "items.",
    "one seed": "A single training run is not ranked against means over several seeds.",
    **{str(level): meaning for level, meaning in MEANINGS.items()},
}


def glossary_of(protocol: Protocol) -> Glossary:
    return suite_of(protocol).glossary or Glossary()


def role_of(result: Result) -> str:
    """A trained model has none, even if it shares its name with a baseline."""
    untrained = result.summary.model.kind == "builtin" and not result.summary.training
    return glossary_of(result.protocol).roles.get(result.summary.model.spec, "") if untrained else ""


@dataclass(frozen=True)
class Terms:
    """By the word that calls for it, a term and its meaning."""

    known: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Terms":
        meanings: dict[str, set[tuple[str, str]]] = {word: {(word, text)} for word, text in _COMMON.items()}
        for protocol in {result.protocol.sha256: result.protocol for result in results}.values():
            own = glossary_of(protocol)
            for word, text in own.terms.items():
                meanings.setdefault(word, set()).add((word, text))
            for task in protocol.tasks if own.tasks else ():
                meanings.setdefault(task, set()).add((_TASKS, own.tasks))
        # Where two suites mean different things by one word, no meaning is better than the wrong one.
        return cls({word: next(iter(own)) for word, own in meanings.items() if len(own) == 1})

    def within(self, texts: Iterable[str]) -> dict[str, str]:
        text = "\n".join(dict.fromkeys(texts))
        words = (
            w for w in self.known if w in text and re.search(rf"(?<![\w-]){re.escape(w)}(?![\w-])", text)
        )
        return dict(self.known[word] for word in words)
