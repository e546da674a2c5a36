"""Reading a prefix once and going on from its state, for any causal torch model, and trials of that.

A cache that loses the position, or was made for one token at a time, fails silently. So each way of reading
is tried against one plain pass before it is trusted.
"""

from __future__ import annotations

import copy
import inspect
import io
import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kbench.core.errors import KbenchError

# transformers renamed them during version 5, and RWKV has its own.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_STEPS_TRIED = 10


class StatelessPass:
    """For a module that keeps no state. The tokens stand for one, and are read again each time."""

    stepwise = False  # Whether tokens must be read one at a time.
    steps = True  # Whether they can be.
    # The errors that show a way of reading not to work. Others are for the module's author to see.
    _failures: tuple[type[Exception], ...] = (RuntimeError, ValueError)

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.takes = inspect.signature(_unwrapped(module).forward).parameters

    def whole(self, tokens: torch.Tensor) -> torch.Tensor:
        """One ordinary pass."""
        uncached = {"use_cache": False} if "use_cache" in self.takes else {}
        return self._logits(self.module(tokens, **uncached), tokens)

    def start(self, tokens: torch.Tensor) -> Any:
        """The state after a prefix, as tensors with a row for each sample wherever it can be."""
        return tokens.int()

    def resume(self, saved: Any) -> Any:
        """What `start` gave, as a state that `read` is free to change."""
        return saved.long()

    def read(self, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
        """Logits [S, T, V], and the state after them."""
        pieces = []
        for piece in torch.split(tokens, 1, 1) if self.stepwise else [tokens]:
            logits, state = self._advance(piece, state)
            pieces.append(logits)
        return torch.cat(pieces, 1), state

    def calibrate(self, prefix: torch.Tensor, query: torch.Tensor) -> bool:
        """Choose how to read on from a state, and say whether that agrees with one plain pass."""
        expected = self.whole(torch.cat([prefix, query], 1))[:, prefix.shape[1] :]
        if not expected.isfinite().any():
            return True  # The check of outputs names the row.

        def error(stepwise: bool, count: int | None) -> float:
            self.stepwise = stepwise
            try:
                got = self.read(query[:, :count], self.resume(self.start(prefix)))[0]
            except self._failures:
                return math.inf
            return relative_error(got, expected[:, :count])

        together, alone = error(False, None), error(True, _STEPS_TRIED)
        rounding = tolerance(self.module, expected)
        # Given several tokens at once, Mamba drops part of its state, which may show only faintly.
        self.stepwise = together > 1e-5 and 4 * alone < together
        self.steps = alone <= min(rounding, max(1e-5, 4 * together))
        return (alone if self.stepwise else together) <= rounding

    def is_causal(self, tokens: torch.Tensor, other: int) -> bool:
        """Whether the logits at the first half of `tokens` [T] stay as they are when the rest is `other`."""
        half, both = len(tokens) // 2, tokens.repeat(2, 1)
        both[1, half:] = other
        first, second = self.whole(both)[:, :half]
        # Both rows are rounded alike, so half precision needs less allowance than elsewhere.
        return relative_error(second, first) <= min(0.03, tolerance(self.module, first))

    def _advance(self, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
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
        return self._advance(tokens, None)[1]

    def resume(self, saved: Any) -> Any:
        return copy.deepcopy(saved)

    def _advance(self, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
        output = self.module(tokens, state=state)
        if not isinstance(output, tuple) or len(output) != 2:
            raise KbenchError(
                f"{type(self.module).__name__} takes a state, so it must return (logits, state)."
            )
        return self._logits(output, tokens), output[1]


class TransformersPass(StatelessPass):
    """For a transformers model. Its cache is taken apart, so that the state is the tensors and no more."""

    _failures = (Exception,)

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._name = next(name for name in _CACHE_NAMES if name in self.takes)
        self._config: Any = getattr(module, "config", None)
        self._shells: dict[int, bytes] = {}  # Caches without their tensors, by the number of tokens read.

    def start(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        brief = {"logits_to_keep": 1} if "logits_to_keep" in self.takes else {}
        cache = None
        if self._in_layers:  # Such a model fills the cache that it is given, and returns none.
            from transformers import DynamicCache

            cache = DynamicCache(config=self._config)
        cache = self._forward(tokens, cache, 0, **brief)[1]
        tensors: list[torch.Tensor] = []

        class Splitter(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not (torch.is_tensor(part) and part.ndim > 1):
                    return None
                tensors.append(part)
                return len(tensors)

        Splitter(shell := io.BytesIO()).dump((cache, [getattr(*place) for place in self._in_layers]))
        self._shells[tokens.shape[1]] = shell.getvalue()
        return (torch.full((len(tokens),), tokens.shape[1], dtype=torch.int32), *tensors)

    def resume(self, saved: Sequence[torch.Tensor]) -> Any:
        class Joiner(pickle.Unpickler):
            def persistent_load(self, place: int) -> torch.Tensor:
                return saved[place].clone()

        done = int(saved[0][0])
        cache, held = Joiner(io.BytesIO(self._shells[done])).load()
        for place, tensor in zip(self._in_layers, held, strict=True):
            setattr(*place, tensor)
        return cache, done

    def _advance(self, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
        output, cache = self._forward(tokens, *state)
        return self._logits(output, tokens), (cache, state[1] + tokens.shape[1])

    def _forward(self, tokens: torch.Tensor, cache: object, done: int, **inputs: Any) -> tuple[Any, Any]:
        if "position_ids" in self.takes:  # Left to themselves, some hybrids count from 0 again.
            positions = torch.arange(done, done + tokens.shape[1], device=tokens.device)
            inputs["position_ids"] = positions.expand_as(tokens)
            if set(getattr(self._config, "layer_types", None) or ()) == {"linear_attention"}:
                # A hybrid that has no attention layer cannot work out a mask for one.
                inputs["attention_mask"] = {"linear_attention": None, "full_attention": None}
        if done and "cache_position" in self.takes:  # Early in version 5, Mamba needs this.
            inputs["cache_position"] = torch.arange(done, done + tokens.shape[1], device=tokens.device)
        output = self.module(tokens, use_cache=True, **{self._name: cache}, **inputs)
        return output, getattr(output, self._name, cache)

    @property
    def _in_layers(self) -> list[tuple[torch.nn.Module, str]]:
        """RecurrentGemma keeps its recurrent state in attributes of its layers."""
        if _model_type(self.module) != "recurrent_gemma":
            return []
        names = ("recurrent_states", "conv1d_state")
        return [(part, name) for part in self.module.modules() for name in names if name in vars(part)]


def pass_for(module: torch.nn.Module, share_prefix: bool) -> StatelessPass:
    plain = StatelessPass(module)
    named = [name for name in _CACHE_NAMES if name in plain.takes]
    caches = _model_type(module) or "use_cache" in plain.takes
    # A user's own module may take a `state` too, and returns it in a tuple.
    if (
        share_prefix
        and named
        and caches
        and (named != ["state"] or str(_model_type(module)).startswith("rwkv"))
    ):
        return TransformersPass(module)
    return StatefulPass(module) if share_prefix and "state" in plain.takes else plain


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    if not (finite := expected.isfinite()).any():
        return 0.0
    worst = (got - expected)[finite].abs().nan_to_num(math.inf).max()
    return float(worst / expected[finite].abs().max().clamp(min=1e-3))


def tolerance(module: torch.nn.Module, logits: torch.Tensor) -> float:
    """The relative error that rounding explains. A GPU may round float32 products to ten bits."""
    coarse = any(tensor.element_size() < 4 for tensor in (logits, *module.parameters()))
    return 0.1 if coarse else 2e-4 if logits.is_cpu else 0.005


def has_position_table(module: torch.nn.Module, positions: int) -> bool:
    """Whether the model looks its positions up, and so has none past those that it states."""

    def tables() -> Iterator[torch.Tensor]:
        words = getattr(module, "get_input_embeddings", lambda: None)()
        yield from (
            m.weight for m in module.modules() if isinstance(m, torch.nn.Embedding) and m is not words
        )
        yield from module.buffers()

    # Some tables begin with a row or two for padding.
    return any(0 <= size - positions <= 2 for table in tables() for size in table.shape)


def _model_type(module: torch.nn.Module) -> str | None:
    return getattr(getattr(module, "config", None), "model_type", None)


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module behind `torch.compile` and a PEFT adapter, whose own `forward` hides its arguments."""
    inner: Any = getattr(module, "_orig_mod", module)
    base: torch.nn.Module = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    return base
