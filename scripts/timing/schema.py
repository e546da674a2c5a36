"""`hf:` beside lm-eval's `HFLM.loglikelihood`: gpt2 in float32, on the same prompts and threads.

Each task is scored whole, since the gain depends on how prompts fill batches. lm-eval gets the best of its
batch sizes. Times are CPU time. KBENCH_TASKS, a glob or a track, chooses some of the tasks.
"""

import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kbench.core.protocol import load_protocol
from kbench.core.suite import Job
from kbench.models.backends.hf import HuggingFaceModel
from kbench.models.client import Client
from timing import Measurement

MODEL = "openai-community/gpt2"
BATCH_SIZES = (4, 16, 64)


def measure(scratch: Path) -> Iterator[Measurement]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    ours = HuggingFaceModel(MODEL, device="cpu")
    protocol = load_protocol("winograd-v1")
    client, job = Client(ours), Job(protocol, next(iter(protocol.tasks)), protocol.seed)
    theirs = HFLM(MODEL, revision=ours.revision, device="cpu", dtype="float32")

    def by_kbench(pairs: list[tuple[str, str]], scores: list[list[float]]) -> None:
        scores.extend(client.loglikelihood(job, [pairs], [0]))

    def by_harness(pairs: list[tuple[str, str]], scores: list[list[float]], size: int) -> None:
        theirs.batch_size_per_gpu = size
        requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]
        scores.append([score for score, _ in theirs.loglikelihood(requests, disable_tqdm=True)])

    by_kbench([("Warm", " up.")], [])
    by_harness([("Warm", " up.")], [], 1)
    for task in protocol.select([os.environ.get("KBENCH_TASKS", "*")]):
        pairs, scores = _pairs(task, scratch), []
        own = _cpu_seconds(functools.partial(by_kbench, pairs, scores))
        yield Measurement(f"{task}, all {len(pairs):,} options: hf:", own, "s")
        times = {}
        for size in BATCH_SIZES:
            times[size] = _cpu_seconds(functools.partial(by_harness, pairs, scores, size))
            yield Measurement(f"{task}: lm-eval at batch size {size}", times[size], "s")
        best, size = min((taken, size) for size, taken in times.items())
        yield Measurement(
            f"{task}: lm-eval at its best batch size ({size}) over hf:", best / own, "x", at_least=2
        )
        yield Measurement(
            f"{task}: largest difference in a score", np.ptp(scores, axis=0).max() * 1e3, "/ 1,000", at_most=1
        )


def _cpu_seconds(work: Callable[[], None]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _pairs(task: str, scratch: Path) -> list[tuple[str, str]]:
    protocol, data = load_protocol("winograd-v1"), os.environ.get("KBENCH_DATA")
    job = Job(protocol, task, protocol.seed, data_dir=Path(data) if data else None)
    [path] = protocol.suite.export([job], scratch)
    rows = map(json.loads, path.read_bytes().splitlines())
    return [(context, row["continuation"]) for row in rows for context in row["context_options"]]
