"""The built-in models, which need no download."""

import math
from collections import Counter

from kbench.models.options import whole


class Constant:
    """Gives every option the same score, which earns exactly chance."""

    fingerprint = "1"
    parallel = False

    def loglikelihood(self, pairs: list[tuple[str, str]]) -> list[float]:
        return [0.0] * len(pairs)


class FirstOption:
    """Answers "A" to every question, which earns exactly chance."""

    fingerprint = "1"
    parallel = False

    def generate(self, prompts: list[str], max_tokens: int) -> list[str]:
        return ["A"] * len(prompts)


class Ngram:
    """A byte n-gram model that knows only the context: what surface overlap alone achieves."""

    fingerprint = "1"
    parallel = False

    def __init__(self, order: int = 3) -> None:
        self.order = whole("order", order, 1, 16)

    def loglikelihood(self, pairs: list[tuple[str, str]]) -> list[float]:
        return [self._score(context.encode(), continuation.encode()) for context, continuation in pairs]

    def _score(self, context: bytes, continuation: bytes) -> float:
        grams: Counter[tuple[int, ...]] = Counter()
        for n in range(1, self.order + 1):
            grams.update(zip(*(context[i:] for i in range(n)), strict=False))
        text, logs = context + continuation, []
        for end in range(len(context), len(text)):
            # Each history's counts are smoothed by one observation from the next shorter history.
            probability = 1 / 256
            for length in range(min(self.order, end + 1)):
                history = text[end - length : end]
                followed = grams[tuple(history)] - context.endswith(history) if length else len(context)
                probability = (grams[(*history, text[end])] + probability) / (followed + 1)
            logs.append(math.log(probability))
        # Rounded, so that a platform's last bit cannot make or break a tie.
        return round(math.fsum(logs), 9)
