"""Samples as token sequences: BOS k₁ s₁ … k_N s_N QRY k_q candidate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kbench.core.errors import KbenchError
from kbench.core.suite import Job


@dataclass(frozen=True)
class TokenLayout:
    """A value is its own token. Then come the keys, QRY and BOS. All results are int64."""

    vocabulary: int = 16
    key_space: int = 2048

    @property
    def qry(self) -> int:
        return self.vocabulary + self.key_space

    @property
    def bos(self) -> int:
        return self.qry + 1

    @property
    def size(self) -> int:
        """How many tokens an embedding needs."""
        return self.bos + 1

    def prefix(self, keys: ArrayLike, sequences: ArrayLike) -> np.ndarray:
        """[S, 1 + N(L + 1)]: BOS and the pairs, from `keys` [S, N] and `sequences` [S, N, L]."""
        pairs = np.concatenate([self._keys(keys)[..., None], self._values(sequences)], axis=2)
        return np.concatenate([np.full((len(pairs), 1), self.bos), pairs.reshape(len(pairs), -1)], axis=1)

    def query(self, keys: ArrayLike, candidates: ArrayLike | None = None) -> np.ndarray:
        """[S, 2 + L]: QRY, `keys` [S], and `candidates` [S, L] if there are any."""
        asked = self._keys(keys)[:, None]
        answer = [] if candidates is None else [self._values(candidates)]
        return np.concatenate([np.full_like(asked, self.qry), asked, *answer], axis=1)

    def _keys(self, keys: ArrayLike) -> np.ndarray:
        return np.asarray(_below(keys, self.key_space, "key_space") + self.vocabulary)

    def _values(self, values: ArrayLike) -> np.ndarray:
        return _below(values, self.vocabulary, "vocabulary")


def check_context(jobs: Sequence[Job], context_length: int | None) -> None:
    """Refuse tasks whose whole sequence is longer than a model reads."""
    if not context_length:
        return
    protocol = jobs[0].protocol
    needed = {name: 3 + t["n_items"] * (t["length"] + 1) + t["length"] for name, t in protocol.tasks.items()}
    for job in jobs:
        if needed[job.task] > context_length:
            fitting = ", ".join(name for name, count in needed.items() if count <= context_length) or "none"
            raise KbenchError(
                f"{job.task} takes {needed[job.task]:,} tokens, and the model reads {context_length:,}. "
                f"Choose with --task among those that fit: {fitting}."
            )


def _below(given: ArrayLike, bound: int, name: str) -> np.ndarray:
    array = np.asarray(given.cpu() if hasattr(given, "cpu") else given).astype(np.int64)
    if array.size and not 0 <= array.min() <= array.max() < bound:
        raise KbenchError(
            f"The token layout has {name}={bound}, but was given {array.min()} to {array.max()}. "
            "For a variant, use TokenLayout(task.vocabulary, task.key_space)."
        )
    return array
