"""The network around a mixer, with the passes that training and scoring need."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from kbench.nn import kernels
from kbench.nn.kernels import block, dense
from kbench.nn.kernels.dense import RMS_EPSILON
from kbench.nn.mixers import FUSED, MixerError, Recurrent, linear
from kbench.nn.recurrence import ShapeError

State: TypeAlias = tuple[Any, ...]  # Each layer's mixer's state.


def map_state(function: Callable[[Tensor], Tensor], state: Any) -> Any:
    """A state of the same form, with `function` of each tensor."""
    if isinstance(state, Tensor):
        return function(state)
    parts = [map_state(function, part) for part in state]
    return type(state)(*parts) if hasattr(state, "_fields") else tuple(parts)


class Layer(nn.Module):
    """Adds a mixer and then a SwiGLU, each after an RMSNorm."""

    def __init__(self, mixer: nn.Module, width: int, hidden: int) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = nn.RMSNorm(width, RMS_EPSILON), mixer
        self.mlp_norm = nn.RMSNorm(width, RMS_EPSILON)
        self.up, self.down = linear(width, 2 * hidden), linear(hidden, width)

    def forward(self, x: Tensor, state: Any, repeats: int, last: int, carry: bool) -> tuple[Tensor, Any]:
        """The output at the `last` positions of x [B, T, width], and the next state if it is to `carry` on.

        Each row of `state` serves `repeats` rows of x.
        """
        x, state = self._add_mixer(x, state, repeats, last, carry)
        weights = self.mlp_norm.weight, self.up.weight, self.down.weight
        if dense.fits(x, *weights):
            x = dense.add_swiglu(x, *weights)
        elif last:
            gate, value = self.up(self.mlp_norm(x)).chunk(2, 2)
            x = x + self.down(functional.silu(gate) * value)
        return x, state

    def _add_mixer(self, x: Tensor, state: Any, repeats: int, last: int, carry: bool) -> tuple[Tensor, Any]:
        mixer = self.mixer
        if isinstance(mixer, Recurrent) and type(mixer) in FUSED and x.shape[2] % 8 == 0:
            mixer.check(x, state, repeats)
            if kernels.usable(x, mixer.kvq.weight, *state or ()):
                return block.add_mixer(x, state, mixer.weights(self.mixer_norm.weight), repeats, last, carry)
        if state is None:
            mixed, state = mixer(self.mixer_norm(x))
        else:
            # Always a copy, since a mixer may change its state in place.
            copies = map_state(lambda part: part.repeat_interleave(repeats, 0), state)
            mixed, state = mixer(self.mixer_norm(x), copies)
        first = x.shape[1] - last
        return x[:, first:] + mixed[:, first:] if first else x + mixed, state


class Backbone(nn.Module):
    """An embedding, layers of `mixer(width, **options)`, and heads for the values and for recognition.

    `tokens` are int64 [B, T], and a value is its own token. A method that takes a `state` goes on from it
    and leaves it as it was. The state may have fewer rows than `tokens`: with S rows, row s serves the B / S
    rows of tokens from s · B / S on, so that many questions share one reading of a sample.
    """

    def __init__(
        self,
        mixer: Callable[..., nn.Module],
        options: Mapping[str, Any] | None = None,
        *,
        width: int = 32,
        layers: int = 2,
        hidden: int = 256,
        vocabulary: int = 2066,
        values: int = 16,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            Layer(_build(mixer, width, options or {}, index), width, hidden) for index in range(layers)
        )
        self.norm = nn.RMSNorm(width, RMS_EPSILON)
        self.value_head, self.recognition_head = linear(width, values), nn.Linear(width, 1)

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def forward(
        self, tokens: Tensor, state: State | None = None, last: int | None = None
    ) -> tuple[Tensor, State]:
        """Logits of the next value [B, last, values] at the `last` positions (all by default); the state."""
        x, state = self._run(tokens, state, last, carry=True)
        return self.value_head(self.norm(x)), state

    def read(self, tokens: Tensor, state: State | None = None) -> State:
        """The state after `tokens`, without the work that only outputs need."""
        return self._run(tokens, state, 0, carry=True)[1]

    def value_logits(self, tokens: Tensor, state: State | None = None, last: int | None = None) -> Tensor:
        """As `forward`, without the state."""
        logits: Tensor = self.value_head(self.norm(self._run(tokens, state, last, carry=False)[0]))
        return logits

    def recognition_logit(self, tokens: Tensor, state: State | None = None) -> Tensor:
        """[B], at the last token."""
        logits: Tensor = self.recognition_head(self.norm(self._run(tokens, state, 1, carry=False)[0]))
        return logits[:, 0, 0]

    def log_probability(self, tokens: Tensor, length: int, state: State | None = None) -> Tensor:
        """[B]: of the last `length` tokens, which are values, given all before them."""
        if tokens.ndim != 2 or not 0 < length < tokens.shape[1]:
            raise ShapeError(
                f"tokens must be [B, T] with T > length = {length} > 0, not {list(tokens.shape)}."
            )
        logits = self.value_logits(tokens[:, :-1], state, length)
        return logits.float().log_softmax(2).gather(2, tokens[:, -length:, None]).sum((1, 2))

    @torch.no_grad()
    def recall(self, tokens: Tensor, length: int, state: State | None = None) -> Tensor:
        """int64 [B, length]: the likeliest value after `tokens`, fed back `length` times."""
        recalled = []
        for _ in range(length):
            logits, state = self(tokens, state, 1)
            if logits.isnan().any():
                raise MixerError("recall: the model's logits are NaN.")
            recalled.append(tokens := logits.argmax(2))
        return torch.cat(recalled, 1)

    def loss(self, tokens: Tensor, length: int, state: State | None = None) -> Tensor:
        """The mean cross-entropy of the last `length` tokens: on whole samples, the author's training."""
        return self.log_probability(tokens, length, state).mean() / -length

    def every_key_loss(self, prefix: Tensor, questions: Tensor, length: int) -> Tensor:
        """`loss` of `questions` [S, Q, T], each from its own copy of the state after `prefix` [S, P]."""
        if questions.ndim != 3 or prefix.ndim != 2 or len(questions) != len(prefix):
            shapes = f"{list(prefix.shape)} and {list(questions.shape)}"
            raise ShapeError(f"prefix and questions must be [S, P] and [S, Q, T], not {shapes}.")
        opening = questions[:, :, 0]
        if questions.shape[2] > length + 1 and (opening == opening[:, :1]).all():
            # All begin with the same token, so it is read once.
            prefix, questions = torch.cat([prefix, opening[:, :1]], 1), questions[:, :, 1:]
        return self.loss(questions.flatten(0, 1), length, self.read(prefix))

    def _run(
        self, tokens: Tensor, state: State | None, last: int | None, carry: bool
    ) -> tuple[Tensor, State]:
        if tokens.ndim != 2 or not tokens.numel():
            raise ShapeError(f"tokens must be [B, T], and not empty, but are {list(tokens.shape)}.")
        batch, length = tokens.shape
        last = length if last is None else last
        if not 0 <= last <= length:
            raise ShapeError(f"last must be from 0 to the {length} tokens given, not {last}.")
        rows = batch if state is None else _rows(state) or batch
        if batch % rows:
            raise ShapeError(f"{batch} rows of tokens can't be shared evenly among {rows} rows of state.")
        x = self.embedding(tokens)
        states: list[Any] = []
        for layer, before in zip(self.layers, state or [None] * len(self.layers), strict=True):
            wanted = last if len(states) == len(self.layers) - 1 else length
            x, after = layer(x, before, batch // rows, wanted, carry)
            states.append(after)
        return x, tuple(states)


def _rows(state: Any) -> int:
    return len(state) if isinstance(state, Tensor) else next(filter(None, map(_rows, state)), 0)


def _build(mixer: Callable[..., nn.Module], width: int, options: Mapping[str, Any], layer: int) -> nn.Module:
    name, signature = getattr(mixer, "__name__", repr(mixer)), inspect.signature(mixer)
    if "layer" in signature.parameters:
        if "layer" in options:
            raise MixerError(f"{name} is given its layer's index as `layer`, so that can't be an option.")
        options = {**options, "layer": layer}
    try:
        signature.bind(width, **options)
    except TypeError as error:
        known = ", ".join(option for option in list(signature.parameters)[1:] if option != "layer") or "none"
        raise MixerError(f"Can't build {name}(width, **options): {error}. Its options: {known}.") from None
    built = mixer(width, **options)
    if not isinstance(built, nn.Module):
        raise MixerError(f"A mixer must be a torch.nn.Module, but {name} gives {type(built).__name__}.")
    return built
