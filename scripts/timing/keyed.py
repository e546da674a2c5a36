"""The main job, each built-in memory, and how memory grows with the test split."""

import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kbench.core.protocol import Protocol, load_protocol
from kbench.suites.keyed.protocol import EDITS, NEGATIVES, Shape
from timing import Cost, Measurement, kbench, seconds

REPEATS = 3
WORKERS = 2  # The targets are set for two cores.
BLOCK = 2**15
LARGEST_TASKS = ("N1024_L8_V16", "N8_L1024_V16")


def measure(scratch: Path) -> Iterator[Measurement]:
    protocol = load_protocol("keyed-v1")
    yield Measurement("kbench --help", seconds(lambda: kbench("--help"), 5), "s", at_most=0.3)

    # Taking turns gives the floor and the run the same share of a busy machine.
    pairs = [(_floor(protocol), _run("keyed-v1", scratch / f"default-{i}")) for i in range(REPEATS)]
    floor, default = min(floor for floor, _ in pairs), min(cost.seconds for _, cost in pairs)
    yield Measurement("floor: one core draws the raw words and hashes the test split", floor, "s")
    yield Measurement("the default run, from process start to summary", default, "s")
    yield Measurement("the default run over the floor", default / floor, "×", at_most=2)
    peak = max(cost.megabytes for _, cost in pairs)

    others = [[name] for name in protocol.suite.models if name != protocol.suite.default_model]
    for i, model in enumerate([*others, ["checksum", "-O", "bits_per_key=8"]]):
        cost = _run("keyed-v1", scratch / f"model-{i}", "--model", *model)
        peak = max(peak, cost.megabytes)
        yield Measurement(f"{' '.join(model)}: the whole protocol", cost.seconds, "s", at_most=60)
    yield Measurement("the largest process of any of these runs", peak, "MB", at_most=1000)

    usual, tenfold = (_run(_resized(protocol, k, scratch), scratch / f"times-{k}") for k in (1, 10))
    what = "the two largest tasks with ten times the samples"
    yield Measurement(f"{what}: time", tenfold.seconds / usual.seconds, "×", at_most=10)
    yield Measurement(f"{what}: memory", tenfold.megabytes / usual.megabytes, "×", at_most=1.2)


def _run(protocol: str | Path, output: Path, *flags: str) -> Cost:
    return kbench("run", "--protocol", protocol, "--output", output, "--workers", WORKERS, *flags)


def _floor(protocol: Protocol) -> float:
    """Seconds for the work that no implementation can avoid. Redraws are not counted."""
    words = hashed = 0
    for task in protocol.tasks:
        shape, size = Shape.of(protocol, task), protocol.settings["sizes"]["test"]
        n, length = shape.n_items, shape.length
        drawn_bytes = 8 * (shape.key_space + n) + (n + EDITS + shape.fresh) * length
        words += size * (drawn_bytes + 4 * (1 + EDITS + EDITS * length)) // 8
        hashed += size * ((n + NEGATIVES) * (length + 2) + 2)
    bits, digest, block = np.random.PCG64(0), hashlib.sha256(), bytes(8 * BLOCK)
    start = time.perf_counter()
    for _ in range(words // BLOCK):
        bits.random_raw(BLOCK)
    for _ in range(hashed // len(block)):
        digest.update(block)
    return time.perf_counter() - start


def _resized(protocol: Protocol, factor: int, scratch: Path) -> Path:
    document = protocol.unpinned().document
    del document["tracks"]
    document["name"] = f"keyed-times-{factor}"
    document["settings"]["sizes"]["test"] *= factor
    document["tasks"] = [task for task in document["tasks"] if task["name"] in LARGEST_TASKS]
    for task in document["tasks"]:
        del task["chunk_sha256"]
    path = scratch / f"{document['name']}.json"
    path.write_text(json.dumps(document), encoding="utf-8")
    return path
