"""Self-checks of generated or loaded items, made from the prompts as a model gets them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from kbench.core.figures import Exhibit
from kbench.core.suite import Check, Job
from kbench.suites.mrcr import figures, items, prompts, scoring
from kbench.suites.mrcr.items import Question

_OTHER_REPLIES = 8  # Sampled for each question, to estimate the score of any reply.


@dataclass
class _Findings:
    job: Job
    questions: list[Question] = field(default_factory=list)
    checked: dict[str, int] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=dict)
    positions: list[float] = field(default_factory=list)
    any_needle: list[float] = field(default_factory=list)
    any_reply: list[float] = field(default_factory=list)

    def note(self, name: str, passed: bool, fault: str) -> None:
        """A verdict on the newest question."""
        self.checked[name] = self.checked.get(name, 0) + 1
        if not passed:
            self.faults.setdefault(name, []).append(f"{self.questions[-1].place}: {fault}")

    def checks(self) -> Iterator[Check]:
        for name, count in self.checked.items():
            faults = self.faults.get(name)
            detail = (
                f"{len(faults):,} of {count:,} fail, first {faults[0]}" if faults else f"{count:,} questions"
            )
            yield Check(self.job.task, name, not faults, detail)


def inspect(jobs: Sequence[Job]) -> Iterator[Check | Exhibit]:
    profiles = []
    for job in jobs:
        findings, parser, source = _Findings(job), prompts.Parser(), items.Source(job)
        for question, transcript in source:
            _examine(question, transcript + question.ending, parser, findings)
        yield from findings.checks()
        if job.pinned and (pin := job.params.get("data_sha256")):
            digest = source.digest(findings.questions)
            yield Check(job.task, "digest is the pinned one", digest == pin, digest[:16])
        profiles.append(
            figures.Profile(
                job.task,
                job.params.get("tokens"),
                [question.tokens for question in findings.questions],
                len({scoring.marker_of(question.answer) for question in findings.questions}),
                findings.positions,
                fmean(findings.any_needle or [0]),
                fmean(findings.any_reply or [0]),
            )
        )
    yield from figures.of_items(profiles)


def _examine(question: Question, prompt: str, parser: prompts.Parser, findings: _Findings) -> None:
    params = findings.job.params
    findings.questions.append(question)
    parsed = parser.parse(prompts.as_text(prompt))
    stated = question.view_ops.strip() if question.view_ops else question.request
    present = bool(parsed and (parsed[1].text == stated or prompt.rstrip().endswith(stated)))
    findings.note("last request is in the prompt", present, "the prompt ends otherwise")
    if "tokens" in params and ("source" not in params or question.context_len):
        low, high = params["tokens"]
        findings.note("length is in range", low <= question.tokens <= high, f"{question.tokens:,} tokens")
    solved = scoring.strict(question.answer, parsed[0].solve(parsed[1]) if parsed else "")
    findings.note("solver gets the answer", solved == 1, f"it scores {solved:.3f}")
    if not parsed:
        return
    conversation, last = parsed
    needles = conversation.needles(last)
    texts = [conversation.reply(turn) for turn in needles]
    findings.note("needles are distinct", len(set(texts)) == len(texts), "two are the same")
    if expected := {params.get("needles"), question.num_relevant} - {None}:
        said = " and ".join(sorted(map(str, expected)))
        findings.note(
            "needle count is right",
            expected == {len(needles)},
            f"{len(needles)} stand, where {said} are stated",
        )
    if last.ordinal < len(needles):
        _measure(conversation, last, question, findings)


def _measure(
    conversation: prompts.Conversation, last: prompts.LastRequest, question: Question, findings: _Findings
) -> None:
    """Where the wanted needle lies, and what copying at random scores in expectation."""
    needles, turns = conversation.needles(last), len(conversation.replies)

    def total(chosen: Sequence[int]) -> float:
        return sum(scoring.strict(question.answer, last.marker + conversation.reply(turn)) for turn in chosen)

    of_needles, others = total(needles), turns - len(needles)
    # Evenly spaced turns, from a start that moves with the question.
    spaced = {(question.index + i * turns // _OTHER_REPLIES) % turns for i in range(_OTHER_REPLIES)}
    sample = sorted(spaced - set(needles))
    findings.positions.append((needles[last.ordinal] + 0.5) / turns)
    findings.any_needle.append(of_needles / len(needles))
    findings.any_reply.append((of_needles + others * total(sample) / max(1, len(sample))) / turns)
