"""The adapter that makes a keyed memory of a causal torch model."""

from __future__ import annotations

import copy
import inspect
import io
import itertools
import logging
import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import torch

from kbench.core.errors import KbenchError
from kbench.suites.keyed.tokens import TokenLayout

if TYPE_CHECKING:
    import numpy as np

    from kbench.suites.keyed.training.stream import Batch

READOUTS = ("logprob", "logit")
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # transformers renamed them during version 5.
log = logging.getLogger(__name__)


class CausalMemory:
    """Reads each sample's pairs once, and every candidate on from there.

    `module` is a transformers model, or takes `tokens` int64[S, T] and gives logits [S, T, V]. A plain
    module shares the prefix if it is `forward(tokens, state=None) -> (logits, state)`.

    The `logprob` readout sums the candidate's log-probabilities, and `logit` takes the last output at the
    last token. `recall` is on for the first and off for the second, unless it is given.
    """

    batch_tokens = 2**15

    def __init__(
        self,
        module: torch.nn.Module,
        readout: Literal["logprob", "logit"] = "logprob",
        *,
        recall: bool | None = None,
        layout: TokenLayout | None = None,
        share_prefix: bool = True,
    ) -> None:
        if readout not in READOUTS:
            raise KbenchError(f"readout must be {' or '.join(READOUTS)}, not {readout!r}.")
        self.module, self.readout, self.layout = module, readout, layout or TokenLayout()
        self._recalls = readout == "logprob" if recall is None else recall
        self._pass = pass_for(module, share_prefix)
        self._lengths: dict[str, int] = {}
        self._stepwise = False
        config = getattr(module, "config", None)
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        if (size := getattr(config, "vocab_size", self.layout.size)) < self.layout.size:
            raise KbenchError(f"The model has {size} tokens, and the layout needs {self.layout.size}.")

    def write(self, keys: np.ndarray, sequences: np.ndarray) -> Any:
        prefix = self._tensor(self.layout.prefix(keys, sequences))
        with self._evaluating():
            if self._lengths != (lengths := {"prefix": prefix.shape[1], "sequence": sequences.shape[2]}):
                self._check_sharing(
                    prefix[:1], self._tensor(self.layout.query(keys[:1, 0], sequences[:1, 0]))
                )
                self._lengths = lengths
            return self._pass.start(prefix)

    def score(self, state: Any, keys: np.ndarray, candidates: np.ndarray) -> torch.Tensor:
        query = self._tensor(self.layout.query(keys, candidates))
        with self._evaluating():
            return self._scores(self._read(query, self._pass.resume(state))[0], query)

    @property
    def recall(self) -> Any:
        """`recall(state, keys) -> uint8[S, L]`: the likeliest value, L times over. None if it is off."""
        return self._recall if self._recalls else None

    def state_dict(self) -> dict[str, Any]:
        return self.module.state_dict()

    def load_state_dict(self, tensors: Mapping[str, Any]) -> None:
        self.module.load_state_dict(tensors)

    def loss(self, batch: Batch) -> torch.Tensor:
        """Cross-entropy: of the truth's tokens for `logprob`, and of the truth among all for `logit`."""
        prefix, scores = self._tensor(self.layout.prefix(batch.keys, batch.sequences)), []
        count = batch.negatives.shape[1] if self.readout == "logit" else 0
        if self.readout == "logit" and not count:
            raise KbenchError("The logit readout learns from negatives, and this batch has none.")
        for candidates in (batch.truth, *(batch.negatives[:, i] for i in range(count))):
            query = self._tensor(self.layout.query(batch.query_keys, candidates))
            logits = self._pass.whole(torch.cat([prefix, query], 1))
            scores.append(self._scores(logits[:, prefix.shape[1] :], query))
        if self.readout == "logprob":
            return -scores[0].mean() / len(batch.truth[0])
        return -torch.stack(scores, 1).log_softmax(1)[:, 0].mean()

    def _recall(self, state: Any, keys: np.ndarray) -> torch.Tensor:
        tokens, recalled = self._tensor(self.layout.query(keys)), []
        with self._evaluating():
            state = self._pass.resume(state)
            for _ in range(self._lengths["sequence"]):
                logits, state = self._read(tokens, state)
                values = self._with_values(logits)[:, -1:, : self.layout.vocabulary]
                if values.isnan().any():
                    raise KbenchError("recall: the model's logits are NaN.")
                recalled.append(tokens := values.argmax(2))
        return torch.cat(recalled, 1).to(torch.uint8)

    def _scores(self, logits: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        """[S], in float32 at least, from the logits at `query`: QRY, the key and the candidate."""
        wide = torch.promote_types(logits.dtype, torch.float32)
        if self.readout == "logit":
            return logits[:, -1, -1].to(wide)
        predicted = self._with_values(logits)[:, 1:-1].to(wide).log_softmax(2)
        return predicted.gather(2, query[:, 2:, None]).sum((1, 2))

    def _with_values(self, logits: torch.Tensor) -> torch.Tensor:
        if logits.shape[2] < self.layout.vocabulary:
            raise KbenchError(
                f"The model gives {logits.shape[2]} logits a token. Recall and the logprob readout need one "
                f"for each of the {self.layout.vocabulary} values."
            )
        return logits

    def _read(self, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
        pieces = []
        for piece in torch.split(tokens, 1, 1) if self._stepwise else [tokens]:
            logits, state = self._pass.read(piece, state)
            pieces.append(logits)
        return torch.cat(pieces, 1), state

    def _check_sharing(self, prefix: torch.Tensor, query: torch.Tensor) -> None:
        """A state that loses the position, or a cache made for one token at a time, fails silently."""
        name = type(self.module).__name__
        if type(self._pass) is StatelessPass:
            if not self._lengths:
                log.info("%s carries no state, so the prefix is read again for each candidate.", name)
            return
        expected = self._pass.whole(torch.cat([prefix, query], 1))[:, prefix.shape[1] :]
        if not expected.isfinite().any():
            return  # The suite names the row.
        finite = expected.isfinite()
        coarse = any(p.element_size() < 4 for p in self.module.parameters()) or expected.element_size() < 4
        # A GPU may round float32 products to ten bits.
        rounding = 0.1 if coarse else 2e-4 if expected.is_cpu else 0.005

        def error(stepwise: bool) -> float:
            self._stepwise = stepwise
            got = self._read(query, self._pass.resume(self._pass.start(prefix)))[0]
            worst = (got - expected)[finite].abs().nan_to_num(math.inf).max()
            return float(worst / expected[finite].abs().max().clamp(min=1e-3))

        try:
            together = error(stepwise=False)
        except (RuntimeError, ValueError):
            together = math.inf
        # Given several tokens at once, Mamba drops part of its state, which may show only faintly.
        alone = error(stepwise=True) if together > 1e-5 else together
        self._stepwise = 4 * alone < together
        if (alone if self._stepwise else together) > rounding:
            raise KbenchError(
                f"{name} gives other logits from its state than in one pass over all the tokens. It is not "
                "causal, or its state lacks something, such as the position. Mend it, or pass "
                "share_prefix=False."
            )

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(part, part.training) for part in self.module.modules()]
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for part, training in modes:
                part.training = training

    def _tensor(self, tokens: np.ndarray) -> torch.Tensor:
        first = next(itertools.chain(self.module.parameters(), self.module.buffers()), None)
        return torch.from_numpy(tokens).to("cpu" if first is None else first.device)


# Three ways to read on from a prefix. `read(tokens, state)` gives (logits [S, T, V], the state after them),
# and may change the state that it gets.


class StatelessPass:
    """For a module that keeps no state. The tokens stand for one, and are read again each time."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.takes = inspect.signature(getattr(module, "_orig_mod", module).forward).parameters

    def whole(self, tokens: torch.Tensor) -> torch.Tensor:
        """One ordinary pass."""
        return self._logits(self.module(tokens), tokens)

    def start(self, tokens: torch.Tensor) -> Any:
        """The state after a prefix, as tensors with a row for each sample wherever it can be."""
        return tokens.int()

    def resume(self, saved: Any) -> Any:
        """What `start` gave, as a state that `read` is free to change."""
        return saved.long()

    def read(self, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
        joined = torch.cat([state, tokens], 1)
        return self.whole(joined)[:, state.shape[1] :], joined

    def _logits(self, output: Any, tokens: torch.Tensor) -> torch.Tensor:
        logits: object = getattr(output, "logits", output[0] if isinstance(output, tuple) else output)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 3 or logits.shape[:2] != tokens.shape:
            got = f"shape {tuple(logits.shape)}" if torch.is_tensor(logits) else type(logits).__name__
            raise KbenchError(
                f"{type(self.module).__name__} returned {got} for tokens of shape {tuple(tokens.shape)}, "
                "where logits [S, T, V] are expected."
            )
        return logits


class StatefulPass(StatelessPass):
    """For `forward(tokens, state=None) -> (logits, state)`."""

    def start(self, tokens: torch.Tensor) -> Any:
        return self.read(tokens, None)[1]

    def resume(self, saved: Any) -> Any:
        return copy.deepcopy(saved)

    def read(self, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
        output = self.module(tokens, state=state)
        if not isinstance(output, tuple) or len(output) != 2:
            raise KbenchError(
                f"{type(self.module).__name__} takes a state, so it must return (logits, state)."
            )
        return self._logits(output, tokens), output[1]


class TransformersPass(StatelessPass):
    """For a transformers model. Its cache is taken apart, so that the state is the tensors and no more."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._name = next(name for name in _CACHE_NAMES if name in self.takes)
        self._shells: dict[int, bytes] = {}  # Caches without their tensors, by the number of tokens read.

    def start(self, tokens: torch.Tensor) -> Any:
        brief = {"logits_to_keep": 1} if "logits_to_keep" in self.takes else {}
        cache = getattr(self.module(tokens, use_cache=True, **brief), self._name)
        tensors: list[torch.Tensor] = []

        class Splitter(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not (torch.is_tensor(part) and part.ndim > 1):
                    return None
                tensors.append(part)
                return len(tensors)

        Splitter(shell := io.BytesIO()).dump(cache)
        self._shells[tokens.shape[1]] = shell.getvalue()
        return (torch.full((len(tokens),), tokens.shape[1], dtype=torch.int32), *tensors)

    def resume(self, saved: Any) -> Any:
        class Joiner(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return saved[place].clone()

        return Joiner(io.BytesIO(self._shells[int(saved[0][0])])).load()

    def read(self, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
        output = self.module(tokens, use_cache=True, **{self._name: state})
        return self._logits(output, tokens), getattr(output, self._name)


def pass_for(module: torch.nn.Module, share_prefix: bool) -> StatelessPass:
    plain = StatelessPass(module)
    if share_prefix and "use_cache" in plain.takes and any(name in plain.takes for name in _CACHE_NAMES):
        return TransformersPass(module)
    return StatefulPass(module) if share_prefix and "state" in plain.takes else plain
