"""The built-in embedder that needs no download."""

import numpy as np

from kbench.models.client import MAX_DIMENSIONS
from kbench.models.options import whole

_SIZES = (3, 4, 5)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


class Lexical:
    """Hashed character 3- to 5-grams: what spelling alone achieves."""

    fingerprint = "1"
    parallel = False  # Starting workers takes longer than the whole corpus.

    def __init__(self, dimensions: int = 2048) -> None:
        self.dimensions = whole("dimensions", dimensions, 1, MAX_DIMENSIONS)

    def embed(self, texts: list[str]) -> np.ndarray:
        """float64[texts, dimensions]: the square root of how many n-grams fall in each bucket."""
        padded = [f" {' '.join(text.casefold().split())} " for text in texts]
        points = np.frombuffer("".join(padded).encode("utf-32-le"), "<u4").astype(np.uint64)
        owners = np.repeat(np.arange(len(texts)), [len(text) for text in padded])
        hashes, cells = np.zeros(len(points), np.uint64), []
        for size in range(1, max(_SIZES) + 1):
            last = points[size - 1 :]
            hashes = (hashes[: len(last)] + last) * _MULTIPLIER
            hashes ^= hashes >> _HALF
            if size in _SIZES:
                first = owners[: len(last)]
                buckets = (hashes % np.uint64(self.dimensions)).astype(np.int64)
                cells.append((first * self.dimensions + buckets)[first == owners[size - 1 :]])
        counts = np.bincount(np.concatenate(cells), minlength=len(texts) * self.dimensions)
        return np.sqrt(counts.reshape(len(texts), self.dimensions))
