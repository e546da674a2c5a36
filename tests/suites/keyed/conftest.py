import json
from pathlib import Path

import pytest

from kbench.core.protocol import load_protocol
from kbench.core.suite import Job
from kbench.models.client import Client
from kbench.runs.scoring import score_task


@pytest.fixture(scope="session")
def keyed():
    return load_protocol("keyed-v1")


@pytest.fixture(scope="session")
def expected():
    return json.loads(Path(__file__).with_name("expected.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="session")
def variant(keyed, tmp_path_factory):
    """Write an unpinned protocol with these (N, L), and give its path."""

    def write(*shapes, test=300, vocabulary=16, key_space=2048):
        document = keyed.unpinned().document
        del document["tracks"]
        document["name"] = "variant"
        sizes = {"train": 20, "validation": 30, "test": test}
        document["settings"] = {"vocabulary": vocabulary, "key_space": key_space, "sizes": sizes}
        document["tasks"] = [
            {"name": f"N{n}_L{length}_V{vocabulary}", "n_items": n, "length": length} for n, length in shapes
        ]
        path = tmp_path_factory.mktemp("protocol") / "variant.json"
        path.write_text(json.dumps(document), encoding="utf-8")
        return path

    return write


@pytest.fixture(scope="session")
def evaluate(keyed, variant):
    """The suite's steps for one task, without a run folder. Gives (raw outputs by unit, scores)."""

    def steps(model, n, length, batch_size=None, **settings):
        protocol, suite = load_protocol(variant((n, length), **settings)), keyed.suite
        job = Job(protocol, *protocol.tasks, protocol.seed, batch_size=batch_size)
        plan, outputs, marks = suite.plan(job), [], []
        suite.prepare(job, Client(model))
        for unit in plan.units:
            outputs.append(suite.ask(job, unit, Client(model)))
            marks.append(suite.mark(job, unit, outputs[-1]))
        return outputs, score_task(job, plan, marks)

    return steps


@pytest.fixture(scope="session")
def means(evaluate):
    def of(*arguments, **settings):
        return {name: got.mean for name, got in evaluate(*arguments, **settings)[1].outcomes.items()}

    return of
