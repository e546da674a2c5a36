"""A torch module that a protocol trains: its initial weights, its arithmetic, and the checks it must pass."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from kbench.core import seeds
from kbench.core.errors import KbenchError
from kbench.core.protocol import MAX_SEED
from kbench.models.client import Client
from kbench.models.identity import own_fingerprint
from kbench.models.options import format_value, parse_value, whole
from kbench.nn import MIXERS, Backbone, Decay, MixerError, State, check_mixer
from kbench.nn.checks import check_length
from kbench.nn.kernels.threads import flushing_denormals
from kbench.nn.state import count_bits
from kbench.train.recipe import TrainingRecipe
from kbench.train.trainer import keeping_random_state

_BUILDING_CAP = 4  # Times the cap. Utilities such as weight_norm register a parameter more than once.


@dataclass(frozen=True)
class Options:
    """The trainer's options, which every mixer takes beside its own."""

    lr: float | Mapping[str, float] | None = None  # By stage, if it is a mapping.
    seed: int = 0
    device: str = "cpu"


class Classifier(Backbone):
    """A backbone that gives the logits of some classes at each position."""

    def __init__(
        self, mixer: Callable[..., nn.Module], options: Mapping[str, Any] | None, classes: int, **sizes: Any
    ) -> None:
        super().__init__(mixer, options, **sizes)
        self.head = nn.Linear(self.embedding.embedding_dim, classes, bias=False)

    def forward(
        self, tokens: Tensor, state: State | None = None, last: int | None = None
    ) -> tuple[Tensor, State]:
        """The logits [B, last, classes] at the `last` positions (all by default), and the next state."""
        x, state = super().forward(tokens, state, last)
        return self.head(x), state


class Network:
    """A module that maps tokens [B, T] to logits [B, T, classes], or to those and a state.

    `make` builds it from the recipe's `width`, `layers` and `hidden`. `name` keeps its random streams apart
    from those of other suites.
    """

    parallel = False
    transport = ()
    fingerprint: str | None = None
    built_in = False  # Whether all its mixers are.

    def __init__(
        self, name: str, make: Callable[..., nn.Module], recipe: TrainingRecipe, options: Options
    ) -> None:
        self.name, self.make, self.recipe = name, make, recipe
        self.lr, self.seed = recipe.middle_rate if options.lr is None else options.lr, options.seed
        whole("seed", self.seed, 0, MAX_SEED)
        for rate in self.lr.values() if isinstance(self.lr, Mapping) else [self.lr]:
            if type(rate) not in (int, float) or not rate > 0:
                raise KbenchError(f"lr must be a number above 0, such as 3e-3, not {format_value(rate)}.")
        try:
            self.device = torch.empty(0, device=str(options.device)).device
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            raise KbenchError(f"device: torch cannot use {options.device!r}: {cause:.200}") from None
        self.threads = whole("KBENCH_THREADS", parse_value(os.environ.get("KBENCH_THREADS") or "1"))
        self.one_thread = self.threads == 1 and self.device.type == "cpu"  # So more processes score faster.
        self.module = self.initial_module()
        self.trained = False
        self.checked = 0  # The longest row at which these weights have passed the mixers' checks.

    def rate(self, stage: str) -> float:
        """The peak learning rate."""
        if not isinstance(self.lr, Mapping):
            return self.lr
        if stage not in self.lr:
            raise KbenchError(f"lr: {format_value(self.lr)} has no learning rate for {stage}.")
        return self.lr[stage]

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def initial_module(self) -> Any:
        """Drawn on the CPU, so that a seed gives the same weights on every device and in every process."""
        cap, counted = self.recipe.max_parameters, 0

        def refuse(count: str) -> None:
            raise KbenchError(f"The model has {count} parameters, and the protocol's cap is {cap:,}.")

        def count(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
            nonlocal counted
            counted += 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
            if counted > _BUILDING_CAP * cap:  # Before the rest is allocated.
                refuse(f"more than {counted:,}")

        sizes = msgspec.structs.asdict(self.recipe.backbone)
        if self.recipe.study:  # Its seeds are paired, so what the mixers share must start alike.
            sizes["mixer_seed"] = seeds.stream(self.seed, f"{self.name} mixers").random_raw() >> 1
        with (
            seeded(seeds.stream(self.seed, f"{self.name} weights").random_raw()),
            nn.modules.module.register_module_parameter_registration_hook(count),
            naming_faults(),
        ):
            module = self.make(**sizes).eval()
            if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                module(torch.zeros(2, 2, dtype=torch.int64))
        if (total := sum(parameter.numel() for parameter in module.parameters())) > cap:
            refuse(f"{total:,}")
        for part in module.modules():
            if isinstance(part, Decay) and (rate := self.recipe.initial_decay_rate):
                nn.init.constant_(part.log_rate, math.log(rate))
        return module.to(self.device)

    def state_bits(self, length: int) -> int | None:
        """What a backbone carries after a row of that length."""
        if not isinstance(self.module, Backbone):
            return None
        with self.scoring():
            return count_bits(self.module.read(self.tensor(np.zeros((1, length), np.int64))))

    def mixers_fingerprint(self) -> str | None:
        """What a user's mixers state of themselves. None unless all of them do."""
        mixers = [layer.mixer for layer in self.module.layers if type(layer.mixer) not in MIXERS.values()]
        stated = [own_fingerprint(Client(mixer)) for mixer in mixers]
        return None if None in stated or not stated else " ".join(dict.fromkeys(map(str, stated)))

    def load_state_dict(self, tensors: Mapping[str, Any]) -> None:
        for name, buffer in self.module.named_buffers():
            # A buffer may have grown in training, as a cache of positions does.
            if name in tensors and tensors[name].shape != buffer.shape:
                owner, _, key = name.rpartition(".")
                setattr(self.module.get_submodule(owner), key, tensors[name].to(self.device))
        self.module.load_state_dict(tensors)
        self.trained, self.checked = True, 0

    def check(self, length: int) -> None:
        """Refuse mixers that, with these weights, see later tokens or drop state within `length` tokens."""
        if length > self.checked and isinstance(self.module, Backbone):
            with self.arithmetic(), naming_faults():
                if not self.checked:
                    check_mixer(self.module)
                check_length(self.module, length)
            self.checked = length

    @contextmanager
    def scoring(self, length: int = 0) -> Iterator[None]:
        """Around all that is asked of the trained model. `length` is that of the whole row."""
        if not self.trained:
            raise KbenchError("The model has no trained weights. Run its command again, to finish it.")
        self.check(length)
        with self.arithmetic(), torch.no_grad(), naming_faults():
            yield

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """Plain float32 that repeats, whatever the process had set.

        One thread is the default: models this small gain little from more, and threads that wait for a busy
        core make a step several times as slow.
        """
        settings: list[tuple[Callable[[Any], object], object, object]] = [
            (torch.set_num_threads, torch.get_num_threads(), self.threads),
            (torch.set_float32_matmul_precision, torch.get_float32_matmul_precision(), "highest"),
        ]
        with flushing_denormals(), ExitStack() as stack:
            if self.device.type == "cuda":
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                cudnn = torch.backends.cudnn
                stack.enter_context(cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=False))
                settings += [(_set_deterministic, torch.are_deterministic_algorithms_enabled(), True)]
            for set_to, before, wanted in settings:
                if before != wanted:
                    set_to(wanted)
                    stack.callback(set_to, before)
            yield

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def logits(self, tokens: Tensor, last: int) -> Tensor:
        """[B, last, classes], at the last positions."""
        if isinstance(self.module, Classifier):
            given = self.module.head(self.module.hidden(tokens, last=last))
        else:
            given = self.module(tokens)
        logits: Tensor = given[0] if isinstance(given, tuple) else given
        return logits[:, -last:]


def _set_deterministic(on: bool) -> None:
    torch.use_deterministic_algorithms(on, warn_only=on)  # A mixer may need what has no such kernel.


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Whichever global generator a mixer draws from, it gets the same numbers in every process."""
    with keeping_random_state():
        random.seed(seed)
        np.random.seed(seed >> 32)
        on_cpu = device is None or device.type == "cpu"
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)
        yield


@contextmanager
def naming_faults() -> Iterator[None]:
    """`kbench.nn` knows nothing of kbench's errors."""
    try:
        yield
    except MixerError as error:
        raise KbenchError(str(error)) from error.__cause__
