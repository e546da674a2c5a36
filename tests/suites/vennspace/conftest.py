import csv
import json
import textwrap
from pathlib import Path

import numpy as np
import pytest

from kbench.core.protocol import load_protocol

SIZES = {"small_sets": 60, "large_sets": 8, "shift_trials": 6}
MODEL = """
import os, zlib
import numpy as np

class Model:
    fingerprint = "1"

    def __init__(self, scale=1.0):
        self.scale = scale

    def embed(self, texts):
        with open("calls.txt", "a", encoding="utf-8") as log:
            print(len(texts), file=log)
        noise = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=12) for text in texts]
        vectors = np.array(noise) + self.scale * np.eye(12)[[int(text.split()[0][1:]) for text in texts]]
{}
        return vectors
"""


def made_up_rows(split, each):
    """Twelve labels. A text starts with its label's number and ends with words that lean towards it."""
    bits = np.random.PCG64(len(split))
    for i in range(each):
        for label in range(12):
            words = " ".join(f"word{(2 * label + int(raw) % 7) % 24}" for raw in bits.random_raw(4))
            yield f"t{label} {split}{i} {words}", f"intent_{label:02d}"


def write_corpus(folder, changes=None, train=None, test=None):
    """Write two CSV files and a protocol that is not yet frozen, and give its path."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    for split, rows in (
        ("train", train or made_up_rows("train", 40)),
        ("test", test or made_up_rows("test", 26)),
    ):
        with (folder / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    document = {
        "format_version": 1,
        "name": "mine",
        "version": 1,
        "suite": "vennspace",
        "seed": 7,
        "settings": SIZES,
        "metrics": load_protocol("vennspace-v1").document["metrics"],
        "sources": {"train": {"path": "train.csv"}, "test": {"path": "test.csv"}},
        "tasks": [{"name": "tickets", "train": "train", "test": "test"}],
        **(changes or {}),
    }
    (folder / "mine-v1.json").write_text(json.dumps(document), encoding="utf-8")
    return folder / "mine-v1.json"


@pytest.fixture(scope="session")
def draft():
    return write_corpus


@pytest.fixture(scope="session")
def made_up():
    return lambda split, each: list(made_up_rows(split, each))


@pytest.fixture(scope="session")
def mine(tmp_path_factory, cli):
    """A frozen protocol of 480 train and 312 test texts."""
    path = write_corpus(tmp_path_factory.mktemp("corpus"))
    cli("protocol", "freeze", path)
    return path


@pytest.fixture
def embedder(tmp_path):
    """Write a user's embedder that runs the given lines before it returns, and give its --model spec."""

    def write(lines="pass"):
        (tmp_path / "model.py").write_text(MODEL.format(textwrap.indent(lines, " " * 8)), encoding="utf-8")
        return f"{tmp_path / 'model.py'}:Model"

    return write


@pytest.fixture(scope="session")
def expected():
    """The published trials' digests and table, and a separate implementation's values for MiniLM."""
    return json.loads(Path(__file__).with_name("expected.json").read_text(encoding="utf-8"))
