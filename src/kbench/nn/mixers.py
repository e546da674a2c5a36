"""Seven mixers: each paper's update rule inside one shared block, not the paper's whole network.

A mixer is built as `Mixer(width, **options)`. `forward(x, state=None)` takes [B, T, width], and gives the
same shape and the next state: tensors with B rows, alone or in a tuple.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kbench.nn.kernels.block import L2_EPSILON, Weights
from kbench.nn.kernels.dense import RMSNorm
from kbench.nn.recurrence import ShapeError, scan

TAPS = 4  # The convolution's width.
FEWEST_KEYS = 16


class MixerError(ValueError):
    """A mixer that can't be built, or that breaks the contract."""


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Block(nn.Module):
    """Linear maps to k, v and q, a causal convolution and SiLU; then `mix`; then a gated norm and a map back.

    The state is the convolution's last inputs [B, 3, 3n], then what `mix` carries. Key channels past n have
    parameters, as in the benchmark author's model, but are masked there, so here they are never computed.
    """

    def __init__(self, width: int, state: int, fewest_keys: int) -> None:
        super().__init__()
        if not isinstance(state, int) or isinstance(state, bool) or state < 1:
            raise MixerError(f"state must be a whole number of at least 1, not {state!r}.")
        self.size, self.keys = state, max(fewest_keys, state)
        channels = 2 * self.keys + state  # k, v and q, then the masked channels.
        self.kvq = linear(width, channels)
        self.convolution = nn.Parameter(torch.empty(TAPS, channels).uniform_(-(TAPS**-0.5), TAPS**-0.5))
        self.gate = nn.Sequential(linear(width, state), nn.Linear(state, state))
        self.norm = RMSNorm(state)
        self.output = linear(state, width)

    def mix(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        """From x [B, T, width] and q, k, v [B, T, n]: the output [B, T, n], then what to carry."""
        raise NotImplementedError

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, tuple[Tensor, ...]]:
        self.check(x, state)
        (batch, length, _), channels = x.shape, 3 * self.size
        recent, *carried = state or [x.new_zeros(batch, TAPS - 1, channels)]
        inputs = torch.cat([recent, functional.linear(x, self.kvq.weight[:channels])], 1)
        taps = self.convolution[:, :channels]
        convolved = inputs[:, :length] * taps[0]
        for i in range(1, TAPS):
            convolved = convolved.addcmul(inputs[:, i : i + length], taps[i])
        k, v, q = functional.silu(convolved).chunk(3, 2)
        out, *carried = self.mix(x, q, k, v, *carried)
        # A copy, or the state would keep all the inputs alive.
        return self.output(self.norm(out) * self.gate(x).sigmoid()), (inputs[:, length:].clone(), *carried)

    def check(self, x: Tensor, state: Any, repeats: int = 1) -> None:
        name, width = type(self).__name__, self.kvq.in_features
        if x.ndim != 3 or x.shape[2] != width:
            raise ShapeError(f"{name} takes [B, T, {width}], not {list(x.shape)}.")
        if state is not None and state[0].shape != (len(x) // repeats, TAPS - 1, 3 * self.size):
            raise ShapeError(f"{name}: the state is not one that it gave for {len(x) // repeats} rows.")


class Decay(nn.Module):
    """The step Δ = softplus(F x + δ) and the factor exp(−Δ · exp(A)), one a head or one a key channel."""

    def __init__(self, *sizes: int) -> None:
        """F is a product of linear maps through `sizes`."""
        super().__init__()
        self.maps = nn.Sequential(*map(linear, sizes, sizes[1:]))
        self.log_rate = nn.Parameter(torch.empty(1).uniform_(1, 16).log())
        step = torch.empty(sizes[-1]).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.bias = nn.Parameter(step.expm1().log())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        step = functional.softplus(self.maps(x) + self.bias)
        return step, torch.exp(-self.log_rate.exp() * step)

    def weights(self, channels: int) -> tuple[Tensor, Tensor, Tensor]:
        """F as one matrix, δ and exp(A)."""
        return _head(_product(self.maps), channels), _head(self.bias, channels), self.log_rate.exp()


def _product(maps: Iterable[Any]) -> Tensor:
    """The matrix of linear maps applied in turn."""
    first, *later = maps
    matrix: Tensor = first.weight
    for part in later:
        matrix = part.weight @ matrix
    return matrix


def _head(x: Tensor, count: int, axis: int = 0) -> Tensor:
    """A slice costs a copy in the backward pass, even if it takes everything."""
    return x.narrow(axis, 0, count) if x.shape[axis] > count else x


class Recurrent(Block):
    """A block around `scan`, with q and k of unit length. It carries S [B, n, n]."""

    def __init__(self, width: int, state: int = 32) -> None:
        super().__init__(width, state, FEWEST_KEYS)

    def rule(self, x: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """What to write, the decay and the erase: each [B, T, n], or [B, T, 1] for one a head."""
        raise NotImplementedError

    def mix(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        q, k = (y * (y.square().sum(2, keepdim=True) + L2_EPSILON).rsqrt() for y in (q, k))
        v, *gates = self.rule(x, k, v)
        decay, erase = (None if y is None else y.expand_as(k)[:, :, None] for y in gates)
        q, memory = q * self.keys**-0.5, carried[0][:, None] if carried else None
        out, memory = scan(q[:, :, None], k[:, :, None], v[:, :, None], decay, erase, memory)
        return out.squeeze(2), memory.squeeze(1)

    def check(self, x: Tensor, state: Any, repeats: int = 1) -> None:
        super().check(x, state, repeats)
        if state is not None and [y.shape for y in state[1:]] != [(len(state[0]), self.size, self.size)]:
            raise ShapeError(f"{type(self).__name__}: the state is not one that it gave.")

    def weights(self, norm: Tensor) -> Weights:
        """For the kernel, which does `forward` and a built-in's `rule` in one, after an RMSNorm by `norm`."""
        parts: dict[str, Any] = dict(self.named_children())
        n = self.size
        return Weights(
            norm=norm,
            kvq=_head(self.kvq.weight, 3 * n),
            taps=_head(self.convolution, 3 * n, 1),
            gate=_product(self.gate),
            gate_bias=parts["gate"][1].bias,
            out_norm=self.norm.weight,
            output=self.output.weight,
            sigmoids=[_head(parts[name].weight, n) for name in ("beta", "erase", "write") if name in parts],
            decay=parts["decay"].weights(n) if "decay" in parts else None,
            step_writes=isinstance(self, Mamba2),
            keys=self.keys,
        )


class LinearAttention(Recurrent):
    """Katharopoulos et al. 2020, "Transformers are RNNs", without the denominator: S ← S + k vᵀ."""

    def rule(self, x: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, None, None]:
        return v, None, None


class Mamba2(Recurrent):
    """Dao and Gu 2024, "Transformers are SSMs": one decay a head, whose step also scales the write."""

    def __init__(self, width: int, state: int = 32) -> None:
        super().__init__(width, state)
        self.decay = Decay(width, 1)

    def rule(self, x: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, None]:
        step, decay = self.decay(x)
        return step * v, decay, None


class GatedLinearAttention(Recurrent):
    """Yang et al. 2024, "Gated Linear Attention Transformers": one decay a key channel."""

    def __init__(self, width: int, state: int = 32) -> None:
        super().__init__(width, state)
        self.decay = Decay(width, state, self.keys)

    def rule(self, x: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, None]:
        return v, self.decay(x)[1][..., : self.size], None


class DeltaNet(Recurrent):
    """Schlag et al. 2021, "Linear Transformers Are Secretly Fast Weight Programmers": the delta rule."""

    def __init__(self, width: int, state: int = 32) -> None:
        super().__init__(width, state)
        self.beta = linear(width, 1)

    def rule(self, x: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, None, Tensor]:
        beta = self.beta(x).sigmoid()
        return beta * v, None, beta * k


class GatedDeltaNet(Recurrent):
    """Yang et al. 2025, "Gated Delta Networks": the delta rule, and one decay a head."""

    def __init__(self, width: int, state: int = 32) -> None:
        super().__init__(width, state)
        self.decay, self.beta = Decay(width, 1), linear(width, 1)

    def rule(self, x: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        beta = self.beta(x).sigmoid()
        return beta * v, self.decay(x)[1], beta * k


class GatedDeltaNet2(Recurrent):
    """Gated DeltaNet-2, the benchmark author's model: decay, erase and write gates for each channel."""

    def __init__(self, width: int, state: int = 32) -> None:
        super().__init__(width, state)
        self.decay = Decay(width, state, self.keys)
        self.erase, self.write = linear(width, self.keys), linear(width, state)

    def rule(self, x: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decay, erase = self.decay(x)[1][..., : self.size], self.erase(x)[..., : self.size]
        return self.write(x).sigmoid() * v, decay, erase.sigmoid() * k


class Attention(Block):
    """Softmax attention with rotary positions (Su et al. 2021). It carries every k and v, each [B, T, n]."""

    def __init__(self, width: int, state: int = 32) -> None:
        super().__init__(width, state, 1)

    def mix(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        keys, values = carried or (k[:, :0], v[:, :0])
        positions = torch.arange(keys.shape[1] + x.shape[1], device=x.device)
        new = positions[keys.shape[1] :]
        keys, values = torch.cat([keys, _rotate(k, new)], 1), torch.cat([values, v], 1)
        heads = _rotate(q, new)[:, None], keys[:, None], values[:, None]
        mask = positions <= new[:, None] if carried else None
        out = functional.scaled_dot_product_attention(*heads, attn_mask=mask, is_causal=not carried)
        return out.squeeze(1), keys, values


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Turn channels i and i + n/2 of x [B, T, n] by an angle that grows with the position."""
    half = x.shape[2] // 2
    angles = positions[:, None] * 10_000.0 ** (-torch.arange(half, device=x.device) / max(half, 1))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b, odd = torch.split(x, [half, half, x.shape[2] % 2], 2)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, odd], 2)


MIXERS: dict[str, type[nn.Module]] = {
    "linear": LinearAttention,
    "mamba2": Mamba2,
    "gla": GatedLinearAttention,
    "deltanet": DeltaNet,
    "gdn": GatedDeltaNet,
    "gdn2": GatedDeltaNet2,
    "attention": Attention,
}

# Not their subclasses, which may compute something else.
FUSED = frozenset(mixer for mixer in MIXERS.values() if issubclass(mixer, Recurrent))
