"""Refusing, before any request, the tasks that a model cannot take."""

import itertools
from collections.abc import Sequence
from typing import Any

from kbench.core.errors import KbenchError
from kbench.core.suite import Job
from kbench.models.options import context_length
from kbench.suites.mrcr import items, prompts
from kbench.suites.mrcr.asking import budget
from kbench.suites.mrcr.predictions import Predictions
from kbench.suites.mrcr.protocols import default_budget
from kbench.suites.mrcr.questions import Question, Row

_TEMPLATE_TOKENS = 256  # More than a chat template adds, or than two last requests differ by.
_MOST_BYTES_PER_TOKEN = 32
Surveyed = Sequence[tuple[Job, items.Items]]


def check_answered(tasks: Surveyed, model: Predictions) -> None:
    lacking = {job.task: (model.missing(own.questions), len(own.questions)) for job, own in tasks}
    for task, (missing, count) in lacking.items():
        if missing:
            first, whole = missing[0], [name for name in lacking if not lacking[name][0]]
            place = (
                f"row {first.origin.number} of {first.origin.path}"
                if isinstance(first.origin, Row)
                else f"question {first.index}"
            )
            cure = (
                f"It has all of: {', '.join(whole)}. Choose them with --task."
                if whole
                else "Is the file cut short, or are its prompts changed?"
            )
            raise KbenchError(
                f"{model.path}: has no prediction for {len(missing):,} of the {count:,} questions of "
                f"{task}, first {place}. {cure}"
            )


def check_lengths(tasks: Surveyed, model: Any) -> None:
    budgets = {job.task: budget(model, default_budget(job, own.answer_bytes)) for job, own in tasks}
    if (context := context_length(model)) is None:
        return
    rooms = {task: context - most for task, most in budgets.items()}
    excess = {job.task: _too_long(job, own.questions, model, rooms[job.task]) for job, own in tasks}
    if not (over := [task for task, length in excess.items() if length]):
        return
    room, protocol = rooms[over[0]], tasks[0][0].protocol
    fitting = [task for task in excess if task not in over]
    likely = [
        name
        for name, task in protocol.tasks.items()
        if name not in excess
        and "tokens" in task
        and task["tokens"][1] <= context
        and task["tokens"][0] < room
    ]
    cure = f" These tasks fit: {', '.join(fitting)}." if fitting else ""
    cure += f" By their ranges, these may fit: {', '.join(likely)}." if likely else ""
    more = f" {len(over) - 1} more of the chosen tasks are too long." if len(over) > 1 else ""
    raise KbenchError(
        f"{over[0]} has a prompt of {excess[over[0]]} tokens and allows {budgets[over[0]]:,} for the "
        f"answer, but the model's context is {context:,}.{more}"
        + (f"{cure} Choose with --task." if cure else " No task fits.")
    )


def _too_long(job: Job, questions: Sequence[Question], model: Any, room: int) -> str | None:
    """The tokens of a prompt that does not fit, in words. As few prompts as possible are tokenised."""
    longest = max(questions, key=lambda question: question.tokens)
    counts = callable(getattr(model, "count_tokens", None))
    if longest.size > _MOST_BYTES_PER_TOKEN * room or (not counts and longest.tokens > room):
        return f"about {longest.tokens:,}"
    if not counts:
        return None
    shared = [list(own) for _, own in itertools.groupby(questions, lambda q: q.transcript_sha256)]
    for own in sorted(shared, key=lambda own: -own[0].size):
        for question in sorted(own, key=lambda q: -q.size):
            if question.size + _TEMPLATE_TOKENS <= room:  # No token is shorter than a byte.
                break
            if (count := _count(model, items.pose(job, question).prompt)) > room:
                return f"{count:,}"
            if count + _TEMPLATE_TOKENS <= room:
                break
    return None


def _count(model: Any, prompt: str) -> int:
    if callable(getattr(model, "count_chat", None)) and (messages := prompts.messages_of(prompt)):
        return int(model.count_chat(messages))
    return int(model.count_tokens(prompts.as_text(prompt)))
