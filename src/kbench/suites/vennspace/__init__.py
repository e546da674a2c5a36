"""VennSpace: four geometric tests of a text embedder on labelled texts."""

from kbench.suites.vennspace.model import Embedder

__all__ = ["Embedder"]
