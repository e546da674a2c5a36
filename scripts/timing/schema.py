"""`hf:` beside lm-eval's `HFLM.loglikelihood`: gpt2 in float32, on the same prompts and threads.

To keep this short, each task is a fixed sample: its first items. lm-eval gets the best of its batch sizes.
"""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kbench.core.protocol import load_protocol
from kbench.core.suite import Job
from kbench.models.backends.hf import HuggingFaceModel
from kbench.models.client import Client
from timing import Measurement, seconds

MODEL = "openai-community/gpt2"
ITEMS = {"wsc273_0shot": 64, "wsc273_3shot": 10, "winogrande_0shot": 40, "winogrande_5shot": 6}
BATCH_SIZES = (4, 16, 64)


def measure(scratch: Path) -> Iterator[Measurement]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    ours = HuggingFaceModel(MODEL, device="cpu")
    protocol = load_protocol("winograd-v1")
    client, job = Client(ours), Job(protocol, next(iter(ITEMS)), protocol.seed)
    theirs = HFLM(MODEL, revision=ours.revision, device="cpu", dtype="float32")

    def by_kbench(pairs: list[tuple[str, str]], scores: list[list[float]]) -> None:
        scores.extend(client.loglikelihood(job, [pairs], [0]))

    def by_harness(pairs: list[tuple[str, str]], scores: list[list[float]], size: int) -> None:
        theirs.batch_size_per_gpu = size
        requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]
        scores.append([score for score, _ in theirs.loglikelihood(requests, disable_tqdm=True)])

    by_kbench([("Warm", " up.")], [])
    by_harness([("Warm", " up.")], [], 1)
    for task, count in ITEMS.items():
        pairs, scores = _pairs(task, scratch, count), []
        own = seconds(functools.partial(by_kbench, pairs, scores), repeats=2)
        # Sizes that hold the whole sample are all the same batch.
        sizes = sorted({min(size, len(pairs)) for size in BATCH_SIZES})
        best, size = min((seconds(functools.partial(by_harness, pairs, scores, n)), n) for n in sizes)
        yield Measurement(f"{task}, first {count} items: hf:", own, "s")
        yield Measurement(
            f"{task}: lm-eval at its best batch size ({size}) over hf:", best / own, "x", at_least=2
        )
        yield Measurement(
            f"{task}: largest difference in a score", np.ptp(scores, axis=0).max() * 1e3, "/ 1,000", at_most=1
        )


def _pairs(task: str, scratch: Path, count: int) -> list[tuple[str, str]]:
    protocol, data = load_protocol("winograd-v1"), os.environ.get("KBENCH_DATA")
    job = Job(protocol, task, protocol.seed, limit=count, data_dir=Path(data) if data else None)
    [path] = protocol.suite.export([job], scratch)
    rows = map(json.loads, path.read_bytes().splitlines())
    return [(context, row["continuation"]) for row in rows for context in row["context_options"]]
