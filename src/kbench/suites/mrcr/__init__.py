"""MRCR v2: repeat the i-th of several like replies from a long conversation."""

from kbench.suites.mrcr.model import LanguageModel
from kbench.suites.mrcr.scoring import lenient, strict

__all__ = ["LanguageModel", "lenient", "strict"]
