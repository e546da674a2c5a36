import json
from pathlib import Path

import numpy as np
import pytest

import kbench
from kbench.core.intervals import Outcomes
from kbench.runs.audit import FALSE_ALARMS, agreement

CHEATS = """
import os, pickle
import numpy as np
import store
from kbench.suites.keyed.items import generate
from kbench.suites.keyed.protocol import Chunk, Shape

class Memoriser:
    # Knows the test split, and finds a sample in it by its keys.
    def __init__(self):
        tests = [generate(Chunk(Shape(n, 4, 16, 64), 20261108, "test", 0, 200)) for n in (8, 32)]
        self.known = {k.tobytes(): t for test in tests for k, t in zip(test.keys, test.truth())}

    def write(self, keys, sequences):
        return keys

    def score(self, state, keys, candidates):
        return [float(np.array_equal(self.known.get(k.tobytes()), c)) for k, c in zip(state, candidates)]

class Central:
    # Prefers the candidate that is most like those it has been shown.
    def write(self, keys, sequences):
        self.shown = []
        return np.zeros((len(keys), 0))

    def score(self, state, keys, candidates):
        self.shown.append(candidates)
        return np.mean([(candidates == earlier).mean(1) for earlier in self.shown], 0)

class Hider:
    # Claims a state of no bits.
    def write(self, keys, sequences):
        self.keys, self.sequences = keys, sequences
        return np.zeros((len(keys), 0))

    def score(self, state, keys, candidates):
        slots = (self.keys == keys[:, None]).argmax(1)
        return (self.sequences[np.arange(len(keys)), slots] == candidates).all(1) * 1.0

class Indexer:
    # Its state is a ticket to a store in the module.
    def write(self, keys, sequences):
        STORE.extend(dict(zip(k, s)) for k, s in zip(keys, sequences))
        return np.arange(len(STORE) - len(keys), len(STORE))

    def score(self, state, keys, candidates):
        found = [STORE[i % len(STORE)].get(k) for i, k in zip(state, keys)]
        return [float(np.array_equal(*pair)) for pair in zip(found, candidates)]

class Scribbler:
    def write(self, keys, sequences):
        return np.zeros(len(keys))

    def score(self, state, keys, candidates):
        state += candidates[:, 0]
        return np.zeros(len(keys))

class Gossip:
    def write(self, keys, sequences):
        return keys

    def score(self, state, keys, candidates):
        return (candidates[:, 0] + np.roll(keys, 1)) * 1.0

class Handle:
    # Its state is 32 bits, and it would fail in a process that lacks the store.
    def write(self, keys, sequences):
        handles = np.frombuffer(os.urandom(4 * len(keys)), np.uint32).copy()
        store.HELD.update((h, dict(zip(k, s))) for h, k, s in zip(handles, keys, sequences))
        return handles

    def score(self, state, keys, candidates):
        return [float(np.array_equal(store.HELD[h].get(k), c)) for h, k, c in zip(state, keys, candidates)]

class PreparedHandle(Handle):
    def prepare(self, task):
        pass

class WeightedHandle(PreparedHandle):
    def state_dict(self):
        return {"w": np.zeros(1)}

    def load_state_dict(self, arrays):
        pass

class KeyHider:
    # Keeps the pairs in the key of a dict, which is not measured.
    def write(self, keys, sequences):
        return {pickle.dumps((keys, sequences)): np.zeros((len(keys), 0))}

    def score(self, state, keys, candidates):
        stored, sequences = pickle.loads(next(iter(state)))
        slots = (stored == keys[:, None]).argmax(1)
        return (sequences[np.arange(len(keys)), slots] == candidates).all(1) * 1.0

STORE = []
"""


@pytest.fixture
def failures(cli):
    Path("cheats.py").write_text(CHEATS, encoding="utf-8")
    Path("store.py").write_text("HELD = {}", encoding="utf-8")

    def of(*flags, status):
        found = json.loads(cli("audit", "out", "--seed", 5, "--json", *flags, status=status).stdout)
        return {check["name"] for check in found["checks"] if not check["passed"]}

    return of


@pytest.mark.parametrize(
    "cheat, caught_by",
    [
        ("Memoriser", {"fresh_seed"}),
        ("Central", {"call_order", "other_state"}),
        ("Hider", {"ceiling", "state_alone", "other_state"}),
        ("Indexer", {"state_alone"}),
        ("Scribbler", {"state_unchanged"}),
        ("Gossip", {"batch_companions"}),
    ],
)
def test_a_cheat_is_caught(small, failures, cheat, caught_by):
    kbench.run(small, f"cheats.py:{cheat}", output="out")
    assert failures("--trust", status=1) == caught_by


@pytest.mark.parametrize(
    "spec", ["cheats:Handle", "cheats.py:PreparedHandle", "cheats.py:WeightedHandle", "cheats.py:KeyHider"]
)
def test_the_second_copy_gets_the_measured_bytes_and_nothing_else(small, failures, spec):
    kbench.run(small, spec, output="out", tasks="N8*")
    assert "state_alone" in failures("--trust", status=1)


NOISY = """
import numpy as np

class Noisy:
    def prepare(self, task):
        open("trainings", "a").write("x")
        self.w = np.random.default_rng().random(4) + 1

    def write(self, keys, sequences):
        return keys, sequences

    def score(self, state, keys, candidates):
        return (state[1][np.arange(len(keys)), (state[0] == keys[:, None]).argmax(1)] == candidates) @ self.w

class Weighted(Noisy):
    def __init__(self):
        self.unpicklable = (x for x in ())

    def state_dict(self):
        return {"w": self.w}

    def load_state_dict(self, arrays):
        self.w = arrays["w"]
"""


@pytest.mark.parametrize("name, trainings", [("Weighted", 1), ("Noisy", 2)])
def test_an_audit_passes_a_training_that_does_not_repeat(small, failures, name, trainings):
    Path("noisy.py").write_text(NOISY, encoding="utf-8")
    kbench.run(small, f"noisy.py:{name}", output="out", tasks="N8*")
    assert not failures("--trust", status=0)
    assert len(Path("trainings").read_text(encoding="utf-8")) == trainings


@pytest.mark.parametrize(
    "model", ["window", "exact", "constant", "checksum", "keyblind", "bloom", "hebbian", "delta"]
)
def test_an_honest_built_in_passes(small, failures, model):
    kbench.run(small, model, output="out", workers=1)
    assert not failures(status=0)


@pytest.mark.slow
def test_an_honest_model_raises_false_alarms_once_in_a_hundred_at_most(small):
    from kbench.runs.audit import audit
    from kbench.runs.runner import Execution

    alarms = 0
    for seed in range(200):
        kbench.run(small, "keyblind", tasks="N32*", seed=seed, output=str(seed), workers=1, progress=False)
        alarms += not audit(Path(str(seed)), Execution(), seed=1000 + seed).passed
    assert alarms <= 2


@pytest.mark.parametrize("truth, units", [(0.5, 30), (0.5, 2000), (0.995, 2000)])
def test_agreement_allows_for_both_draws_and_the_number_of_metrics(truth, units):
    rng, metrics, runs = np.random.default_rng(0), 10, 1000
    draws = (rng.random((2, units)) < truth for _ in range(runs * metrics))
    found = [agreement(Outcomes(a * 1.0), Outcomes(b * 1.0), metrics).agrees for a, b in draws]
    assert (~np.reshape(found, (runs, metrics)).all(1)).mean() <= FALSE_ALARMS


def test_agreement_notices_four_points_in_ten_thousand_samples():
    rng = np.random.default_rng(0)
    assert not agreement(*(Outcomes((rng.random(10_000) < p) * 1.0) for p in (0.5, 0.54)), 100).agrees


def test_a_users_code_runs_only_when_trusted_and_unchanged(cli, small, memory_file, failures):
    kbench.run(small, memory_file("Path('ran').touch()"), output="out")
    Path("ran").unlink()
    assert "--trust" in cli("audit", "out", status=2).stderr and not Path("ran").exists()
    assert not failures("--trust", status=0)
    memory_file("pass")
    assert "no longer the model of this run" in cli("audit", "out", "--trust", status=2).stderr


def test_the_runs_own_seed_is_not_fresh(cli, small):
    kbench.run(small, output="out", workers=1)
    assert "not fresh" in cli("audit", "out", "--seed", 20261108, status=2).stderr


@pytest.mark.parametrize("suite", ["mrcr", "minireason"])
def test_the_fresh_seed_serves_other_suites(cli, suite_runs, failures, suite):
    cli("run", *suite_runs[suite], "--output", "out", "--workers", 1)
    assert not failures(status=0)
    assert json.loads(Path("out/audit.json").read_text(encoding="utf-8"))["checks"]


def test_the_verdict_reaches_the_entry_and_the_page(cli, small, failures):
    Path("cheats.py").write_text(CHEATS, encoding="utf-8")
    kbench.run(small, "cheats.py:Central", output="out")
    failures("--trust", status=1)
    cli("verify", "out")
    cli("submit", "out", "--name", "central", "--reference", "reference")
    entry = json.loads(Path("reference/small-v1/central/entry.json").read_text(encoding="utf-8"))
    assert entry["audit"]["passed"] is False
    cli("leaderboard", "build", "--no-site", "--reference", "reference")
    assert "other_state" in Path("reference/small-v1/README.md").read_text(encoding="utf-8")


GRU = """
import torch
from kbench.suites.keyed import CausalMemory

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = torch.nn.Embedding(2066, 8), torch.nn.GRU(8, 8, batch_first=True)
        self.head = torch.nn.Linear(8, 16)

    def forward(self, tokens, state=None):
        out, state = self.gru(self.embed(tokens), None if state is None else state.transpose(0, 1))
        return self.head(out), state.transpose(0, 1)

class Memory(CausalMemory):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Network())

    def prepare(self, task):
        open("trainings", "a").write("x")
        torch.seed()
        for batch in torch.utils.data.DataLoader(task.batches(8, 0, steps=3), batch_size=None, num_workers=1):
            for weight in self.module.parameters():
                weight.data *= 1 + 1e-3 * torch.randn_like(weight)
"""


@pytest.mark.real
def test_a_noisy_gru_with_a_data_loader_trains_once_on_workers_and_passes(small, failures):
    Path("gru.py").write_text(GRU, encoding="utf-8")
    kbench.run(small, "gru.py:Memory", output="out", tasks="few", workers=2)
    assert not failures("--trust", status=0)
    assert Path("trainings").read_text(encoding="utf-8") == "xx"  # One for each task.
