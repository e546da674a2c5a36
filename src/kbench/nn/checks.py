"""The check of a mixer before training. One that sees ahead or drops state would score wrongly, unseen."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from kbench.nn.backbone import Backbone, map_state
from kbench.nn.mixers import MixerError

ROWS, LENGTH = 3, 83  # Longer than the usual chunk of 64, and a multiple of none.
CUTS = (1, 2, 5, 16, 41, 64, LENGTH - 1)


def check_mixer(model: Backbone, max_parameters: int | None = None) -> None:
    """Raise a MixerError that names what is wrong with the mixer of any layer, if anything is.

    It runs copies of the mixers, on their device, so the model and torch's random state stay as they are.
    """
    if max_parameters is not None and (count := model.count_parameters()) > max_parameters:
        raise MixerError(
            f"With {type(model.layers[0].mixer).__name__}, the model has {count:,} parameters, "
            f"and the cap is {max_parameters:,}."
        )
    like = model.embedding.weight
    with _own_randomness(like), torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        x, other = torch.randn(2, ROWS, LENGTH, like.shape[1], generator=generator).to(like)
        for index, layer in enumerate(model.layers):
            mixer = copy.deepcopy(layer.get_submodule("mixer"))
            # A layer that starts at zero, as output maps often do, would hide every fault.
            for parameter in mixer.parameters():
                if not parameter.any():
                    parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
            try:
                _check(mixer, x, other)
            except MixerError as error:
                raise MixerError(f"{type(mixer).__name__} in layer {index} {error}") from error.__cause__


def _own_randomness(like: Tensor) -> Any:
    if like.is_cpu:
        return torch.random.fork_rng([])
    return torch.random.fork_rng([like.device], device_type=like.device.type)


def _check(mixer: nn.Module, x: Tensor, other: Tensor) -> None:
    def differ(a: Tensor, b: Tensor) -> bool:
        # A GPU may round float32 products to ten bits.
        rounding = 0.05 if x.element_size() < 4 else 2e-4 if x.is_cpu else 0.005
        return bool((a - b).abs().max() > rounding * b.abs().max())

    def seeded(tokens: Tensor) -> Tensor:
        """With the same dropout each time."""
        with _own_randomness(x):
            return _call(mixer, tokens)[0]

    for training in True, False:
        mixer.train(training)
        whole = seeded(x)
        for cut in CUTS:
            if differ(seeded(torch.cat([x[:, :cut], other[:, cut:]], 1))[:, :cut], whole[:, :cut]):
                mode = "training" if training else "eval"
                raise MixerError(f"is not causal in {mode} mode: outputs up to token {cut} see later tokens.")
    if differ(_call(mixer, x)[0], _call(mixer, x)[0]):
        raise MixerError("gives other outputs for the same input in eval mode: it is random, or keeps state.")
    if differ(_call(mixer, torch.cat([x[:1], other[1:]]))[0][:1], whole[:1]):
        raise MixerError("mixes the rows of a batch: one row's output depends on another's input.")
    order = torch.tensor([2, 0, 0, 1], device=x.device)
    for cut in CUTS:
        head, state = _call(mixer, x[:, :cut])
        picked = map_state(lambda part: part[order], state)
        middle, state = _call(mixer, x[:, cut : cut + 1], state)
        rest = [_call(mixer, x[:, cut + 1 :], state)[0]] if cut + 1 < LENGTH else []
        if differ(torch.cat([head, middle, *rest], 1), whole):
            raise MixerError(
                f"gives other outputs from a state carried past token {cut} than in one pass. Its state "
                "lacks something, such as a convolution's last inputs or the position."
            )
        if differ(_call(mixer, x[order, cut:], picked)[0], whole[order, cut:]):
            raise MixerError(
                "gives other outputs when the rows of its state are copied and reordered. All that it "
                "carries must be in the state, a row for each sample."
            )


def _call(mixer: nn.Module, x: Tensor, *state: Any) -> tuple[Tensor, Any]:
    try:
        result = mixer(x.clone(), *state)
    except Exception as error:
        given = f"x {list(x.shape)}" + (" and the state that it gave" if state else "")
        raise MixerError(f"fails on {given}: {type(error).__name__}: {error}") from error
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[0], Tensor):
        raise MixerError(f"must return (output, state), but returns {type(result).__name__}.")
    if result[0].shape != x.shape:
        raise MixerError(f"must keep the shape {list(x.shape)}, but gives {list(result[0].shape)}.")
    if not result[0].isfinite().all():
        raise MixerError("gives outputs that are NaN or infinite.")
    _check_state(result[1], len(x))
    return result


def _check_state(state: Any, rows: int) -> None:
    if isinstance(state, tuple):
        for part in state:
            _check_state(part, rows)
    elif not isinstance(state, Tensor):
        raise MixerError(f"must give a state of tensors, alone or in a tuple, not {type(state).__name__}.")
    elif state.shape[:1] != (rows,):
        raise MixerError(
            f"must give a state whose tensors have B = {rows} rows, but one is {list(state.shape)}."
        )
