"""Sequence mixers for the keyed suite, the recurrence that they share, and the backbone around them.

Needs the `train` extra. On the CPU, compiled kernels do the work; `plain_torch` turns them off.
"""

from kbench.nn.backbone import Backbone, State, map_state
from kbench.nn.checks import check_mixer
from kbench.nn.kernels import plain_torch
from kbench.nn.mixers import MIXERS, MixerError
from kbench.nn.recurrence import ShapeError, scan

__all__ = [
    "MIXERS",
    "Backbone",
    "MixerError",
    "ShapeError",
    "State",
    "check_mixer",
    "map_state",
    "plain_torch",
    "scan",
]
