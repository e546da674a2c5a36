"""What `--model` names under a protocol that trains: a mixer, with its own options and the trainer's.

Listing them needs no torch.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kbench.core.errors import KbenchError, require
from kbench.models.options import whole
from kbench.suites.keyed.training.recipe import Budget, Stages

if TYPE_CHECKING:
    from kbench.suites.keyed.training.network import Network

MAX_STATE = 1024
BUILT_IN = {
    "linear": "Linear attention: adds each pair, and forgets nothing.",
    "mamba2": "Mamba-2's rule: one decay a head.",
    "gla": "Gated linear attention: one decay a key channel.",
    "deltanet": "The delta rule: a write replaces what its key reads.",
    "gdn": "Gated DeltaNet: the delta rule, and one decay a head.",
    "gdn2": "Gated DeltaNet-2, the benchmark author's: decay, erase and write gates for each channel.",
    "attention": "Softmax attention, whose state grows with N. `state` is the head's width.",
}
_VERSION = "1"  # Of the built-in mixers, the backbone and the loop. Raise it when what they compute changes.


class MixerFactory:
    """Builds the backbone around a mixer, which is a built-in's name, or a class or function of the width."""

    trains = True

    def __init__(self, mixer: object, training: Budget | Stages) -> None:
        self.mixer, self.training = mixer, training
        trainer = {"lr": training.middle_rate, "seed": 0, "objective": "recall", "device": "cpu"}
        keyword = inspect.Parameter.KEYWORD_ONLY
        if isinstance(mixer, str):
            self.__doc__ = BUILT_IN[mixer]
            own = [inspect.Parameter("state", keyword, default=32)]
        else:
            own = [*inspect.signature(_checked(mixer)).parameters.values()][1:]
        named = [p.replace(kind=keyword) for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, keyword)]
        if clash := [p.name for p in named if p.name in trainer]:
            raise KbenchError(f"The option {clash[0]} is the trainer's, so rename the mixer's.")
        self.__signature__ = inspect.Signature(
            [
                *(p for p in named if p.name != "layer"),
                *(inspect.Parameter(name, keyword, default=value) for name, value in trainer.items()),
                *(p for p in own if p.kind is p.VAR_KEYWORD),
            ]
        )

    def __call__(self, **options: Any) -> Network:
        for module in ("torch", "numba", "safetensors"):
            require(module, "train")
        from kbench.nn import MIXERS
        from kbench.suites.keyed.training.network import Network

        if isinstance(self.mixer, str):
            whole("state", options.get("state", 32), 1, MAX_STATE)
            return Network(MIXERS[self.mixer], self.training, _VERSION, **options)
        return Network(
            _checked(self.mixer), self.training, getattr(self.mixer, "fingerprint", None), **options
        )


def _checked(mixer: object) -> Callable[..., Any]:
    name = getattr(mixer, "__name__", type(mixer).__name__)
    if hasattr(mixer, "write") and hasattr(mixer, "score"):
        raise KbenchError(
            f"{name} is a whole memory, and this protocol trains a mixer. Run it under keyed-v1, which has "
            "the same samples."
        )
    if not callable(mixer) or (hasattr(mixer, "forward") and not inspect.isclass(mixer)):
        raise KbenchError(f"{name} is already built. Give the mixer's class, which is built for each layer.")
    return mixer
