"""What an embedder offers, and asking it for the float16 vectors that are stored."""

import typing
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from kbench.core.suite import Job
from kbench.models.client import Client

# A vector is little-endian float16.
OUTPUTS = pa.schema([("split", pa.string()), ("row", pa.int32()), ("vector", pa.binary())])


class Embedder(typing.Protocol):
    def embed(self, texts: list[str]) -> Any:
        """float[len(texts), d] as an array, a tensor or lists, with the same d on every call.

        A text's vector must not depend on the other texts. kbench normalises it.
        """


def ask(job: Job, asked: Sequence[tuple[str, int, str]], client: Client) -> pa.Table:
    """`asked` has each text's split and row number, and then the text."""
    splits, rows, texts = zip(*asked, strict=True)
    vectors = client.embed(job, texts, [f"{row} of {split}" for split, row, _ in asked])
    return pa.table([splits, rows, [vector.tobytes() for vector in vectors]], schema=OUTPUTS)
