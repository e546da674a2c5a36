"""A user's own model, of two files. It leaves asked.txt in the current folder when it is asked."""

from pathlib import Path

from own_words import overlap


class Overlap:
    def __init__(self, weight=1.0):
        self.weight = weight

    def loglikelihood(self, pairs):
        Path("asked.txt").touch()
        return [self.weight * overlap(context, ending) - len(context) for context, ending in pairs]
