"""An old answer never comes back under a changed model or changed data."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kbench

SCORER = """
from pathlib import Path
{head}

class Model:
    {attributes}

    def __init__(self, {parameters}):
        self.sign = float({sign})

    def loglikelihood(self, pairs):
        {during}
        return [self.sign * len(context) for context, _ in pairs]
"""


@pytest.fixture(autouse=True)
def _items(monkeypatch):
    """The longer option is right, so a scorer gets 1 or 0 by its sign. Two units."""
    rows = ({"context_options": [f"a{i}", f"bbb{i}"], "continuation": "c", "gold": 1} for i in range(130))
    Path("items.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mylib", "lab_model")]:
        del sys.modules[name]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def scorer(sign, path="model.py", head="", attributes="", parameters="", during=""):
    write(path, SCORER.format(**locals()))
    return f"{path}:Model"


def accuracy(model, **keywords):
    [metric] = kbench.run("items.jsonl", model, **keywords)["metrics"]
    return metric["value"]


def test_code_without_a_fingerprint_gets_no_answers_from_an_earlier_run():
    model = scorer("Path('hidden').read_text()")
    for sign, expected in (("1", 1), ("-1", 0)):
        write("hidden", sign)
        assert accuracy(model, output=f"run{sign}") == expected
    assert not Path("default-cache/answers-v1.sqlite").exists()
    assert not list(Path("run1").rglob("*.sqlite"))


def test_code_with_a_fingerprint_gets_them():
    model = scorer("1", attributes="fingerprint = '1'")
    usage = [kbench.run("items.jsonl", model, output=name)["usage"] for name in "ab"]
    assert [part["cache_hits"] for part in usage] == [0, 260]


def test_a_flag_gives_them_to_any_code(cli, summary_of):
    for name in "ab":
        cli("run", "--protocol", "items.jsonl", "--model", scorer("1"), "--trust-cache", "--output", name)
    assert [summary_of(name)["usage"]["cache_hits"] for name in "ab"] == [0, 260]


def test_a_sweep_tells_labels_apart_by_how_they_were_typed(cli):
    model = scorer("1 if x == '1.10' else -1", parameters="x: str = 'a'")
    result = cli("sweep", "--protocol", "items.jsonl", "--model", model, "-O", "x=1.1,1.10", "--json")
    assert [point["metrics"][0]["value"] for point in json.loads(result.stdout)["points"]] == [0, 1]
    assert (
        "lower case"
        in cli(
            "sweep",
            "--protocol",
            "items.jsonl",
            "--model",
            scorer("1", parameters="x=None"),
            "-O",
            "x=True,False",
            status=2,
        ).stderr
    )


def test_code_without_a_fingerprint_keeps_its_answers_within_an_unfinished_unit():
    fail = "assert not (Path('down').exists() and pairs[0][0] == 'a5'); open('asked', 'a').write('x')"
    model = scorer("1", during=fail)
    write("down", "")
    with pytest.raises(AssertionError):
        accuracy(model, output="run", batch_size=1)
    Path("down").unlink()
    assert accuracy(model, output="run", batch_size=1) == 1
    assert len(Path("asked").read_text(encoding="utf-8")) == 130


@pytest.mark.parametrize(
    "head",
    [
        "import mylib",
        "from mylib import SIGN; import mylib",
        "import importlib; mylib = importlib.import_module('my' + 'lib')",
        "import sys; sys.path.append(str(Path('other').resolve())); import mylib",
    ],
)
@pytest.mark.parametrize("spec", ["experiments/lab_model.py:Model", "lab_model:Model"])
def test_an_edit_to_a_module_anywhere_makes_another_model(head, spec):
    folder = "other" if "other" in head else "src"
    sys.path += [str(Path("src").resolve()), str(Path("experiments").resolve())]
    scorer("mylib.SIGN", "experiments/lab_model.py", head, "fingerprint = '1'")
    write(f"{folder}/mylib/__init__.py", "from .sign import SIGN")
    for sign, expected in (("+1", 1), ("-1", 0), ("+1", 1)):
        write(f"{folder}/mylib/sign.py", f"SIGN = {sign}")
        assert accuracy(spec) == expected
    assert len(list(Path("runs").glob("*/*"))) == 2


def test_a_package_installed_from_a_folder_is_the_users_own():
    sys.path.append(str(Path("site-packages").resolve()))
    write("site-packages/mylib-1.dist-info/direct_url.json", '{"url": "file:///mylib", "dir_info": {}}')
    write("site-packages/mylib-1.dist-info/RECORD", "mylib.py,,")
    model = scorer("mylib.SIGN", head="import mylib, numpy")
    for sign, expected in (("+1", 1), ("-1", 0)):
        write("site-packages/mylib.py", f"SIGN = {sign}")
        assert accuracy(model) == expected
    assert set(kbench.run("items.jsonl", model)["provenance"]["model"]["files"]) == {"model.py", "mylib.py"}


def test_two_models_with_modules_of_one_name_each_get_their_own():
    for folder, sign in (("a", 1), ("b", -1)):
        write(f"{folder}/mylib.py", f"SIGN = {sign}")
        scorer("mylib.SIGN", f"{folder}/model.py", "import mylib")
    assert [accuracy(f"{name}/model.py:Model", output=f"run{i}") for i, name in enumerate("aba")] == [1, 0, 1]


@pytest.mark.parametrize(
    "parameters, options, path",
    [
        ("w=Path('own/w')", {}, "w"),
        ("w=('own/w',)", {}, "w[0]"),
        ("w={'first': Path('own/w')}", {}, "w['first']"),
        ("w=None", {"w": "~/w"}, "Path(w).expanduser()"),
        ("w=None", {"w": "$HOME/w"}, "__import__('os').path.expandvars(w)"),
        ("w=None", {"w": "./"}, "Path(w, 'own/w')"),
        ("weights=None", {"weights": "."}, "Path(weights, 'own/w')"),
        ("w=Path()", {}, "w / 'own/w'"),
    ],
)
def test_weights_count_however_their_path_is_spelt_or_typed(monkeypatch, parameters, options, path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("own").resolve()))
    model = scorer(f"Path({path}).read_text()", parameters=parameters, attributes="fingerprint = '1'")
    for sign, expected in (("1", 1), ("-1", 0), ("1", 1)):
        write("own/w", sign)
        assert accuracy(model, options=options) == expected
    assert len(list(Path("runs").glob("*/*"))) == 2


@pytest.mark.parametrize(
    "name, values",
    [
        ("token", ("first", "last")),
        ("secret_length", (1, 2)),
        ("auth", ("basic", "none")),
        ("headers", (1, 2)),
    ],
)
def test_a_setting_named_like_a_secret_counts(name, values):
    model = scorer(f"1 if {name} == {values[0]!r} else -1", parameters=f"{name}=None")
    assert [accuracy(model, options={name: value}) for value in values] == [1, 0]


@pytest.mark.parametrize("name", ["token", "secret", "hf_token", "client_secret", "password"])
def test_what_may_be_a_secret_is_never_stored(name):
    summary = kbench.run("items.jsonl", scorer("1", parameters=f"{name}=None"), options={name: "s3same-0pen"})
    assert "s3same" not in json.dumps(summary) + str(list(Path("runs").glob("*/*")))


@pytest.mark.parametrize("workers", [1, 2])
def test_weights_overwritten_during_a_run_stop_it_and_leave_no_trace(cli, workers):
    during = "Path('hook').exists() and self.w.write_text('-1'); self.sign = float(self.w.read_text())"
    model = scorer("1); self.w = Path(w", parameters="w", during=during, attributes="fingerprint = '1'")
    command = ["run", "--protocol", "items.jsonl", "--model", model, "-O", "w=w", "--output", "run"]
    write("w", "1")
    write("hook", "")
    assert "w changed during the run" in cli(*command, "--workers", workers, status=2).stderr
    write("w", "1")
    Path("hook").unlink()
    assert accuracy(model, options={"w": "w"}, output="run") == 1


def test_a_fingerprint_that_changes_between_two_tasks_stops_the_run(cli, small, memory_file):
    model = memory_file("Path('w').write_text('new')")
    write(
        "mine.py", Path("mine.py").read_text("utf-8") + "    def fingerprint(self): return open('w').read()"
    )
    write("w", "old")
    assert "fingerprint changed" in cli("run", "--protocol", small, "--model", model, status=2).stderr


def test_a_file_that_the_model_writes_is_named_with_the_cure(cli, small, memory_file):
    model = memory_file("Path(self.note).write_text(str(time.time()))")
    command = ["run", "--protocol", small, "--model", model, "-O", "note=w.pt", "--output"]
    cli(*command, "first")
    for again in ([*command, "first"], [*command, "other"], ["audit", "first", "--trust"]):
        message = cli(*again, status=2).stderr
        assert "w.pt" in message and "`note`" in message and "text_options" in message
    write("mine.py", Path("mine.py").read_text("utf-8") + "    text_options = ('note',)")
    cli(*command, "second")
    assert "Nothing is left" in cli(*command, "second").stderr
    cli("audit", "second", "--trust", "--seed", 1)


def test_a_frozen_data_file_that_is_edited_stops_a_finished_run(cli):
    cli("protocol", "freeze", "items.jsonl", "--output", "frozen.json")
    command = ["run", "--protocol", "frozen.json", "--model", "constant"]
    cli(*command)
    write("items.jsonl", Path("items.jsonl").read_text("utf-8").replace('"gold": 1', '"gold": 0'))
    assert "items.jsonl: has SHA-256" in cli(*command, status=2).stderr


@pytest.mark.parametrize(
    "parameters, option",
    [
        ("forget=True", "forget=False"),
        ("forget=False", "forget=no"),
        ("forget: bool | None = None", "forget=FALSE"),
        ("forget=None", "forget=False"),
        ("forget=None", "forget=None"),
        ("**options", "forget=False"),
    ],
)
def test_text_that_would_pass_for_true_is_refused(cli, parameters, option):
    model = scorer("1", parameters=parameters)
    result = cli("run", "--protocol", "items.jsonl", "--model", model, "-O", option, status=2)
    assert "forget" in result.stderr and "lower case" in result.stderr


@pytest.mark.parametrize(
    "parameters, typed, value",
    [
        ("x='a'", "False", "False"),
        ("x=None", '"False"', "False"),
        ("x=None", "none", "none"),
        ("x=False", "longest", "longest"),
        ("x: str | None = None", "1.10", "1.10"),
        ("x: str | None = None", "12e3", "12e3"),
        ("x: float = 1", "1.10", 1.1),
    ],
)
def test_an_option_reaches_the_model_as_it_was_meant(cli, summary_of, parameters, typed, value):
    model = scorer(f"x == {value!r} and type(x) is type({value!r})", parameters=parameters)
    cli("run", "--protocol", "items.jsonl", "--model", model, "-O", f"x={typed}", "--output", "run")
    assert summary_of("run")["metrics"][0]["value"] == 1


@pytest.mark.parametrize(
    "place",
    [
        {"head": "raise SystemExit"},
        {"sign": "exit()"},
        {"attributes": "def fingerprint(self): exit(0)"},
        {"attributes": "context_length = 9; count_tokens = lambda *_: exit(0)"},
    ],
)
def test_a_model_that_exits_never_gives_status_0(cli, place):
    model = scorer(**{"sign": "1", **place})
    assert "sys.exit" in cli("run", "--protocol", "items.jsonl", "--model", model, status=2).stderr


def test_a_model_that_crashes_its_process_is_shown_where():
    model = scorer("1", during="import ctypes; ctypes.string_at(0)")
    command = [sys.executable, "-m", "kbench", "run", "--protocol", "items.jsonl", "--model", model]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and "model.py" in result.stderr and "in loglikelihood" in result.stderr


TRAINED = """
    def prepare(self, task):
        self.tokens = int(Path("hidden").read_text())

    def state_dict(self):
        return {"tokens": np.array([self.tokens])}

    def load_state_dict(self, arrays):
        self.tokens = int(arrays["tokens"][0])
"""


def test_code_without_a_fingerprint_gets_no_weights_from_an_earlier_run(small, memory_file):
    model, values = memory_file(), []
    write("mine.py", Path("mine.py").read_text("utf-8") + TRAINED)
    for tokens in "14":
        write("hidden", tokens)
        values.append(kbench.run(small, model, tasks="N2*", output=tokens)["metrics"][0]["value"])
    assert values[0] < values[1] == 1


@pytest.mark.real
def test_two_checkpoints_each_run_from_its_own_folder_get_their_own_scores(root, monkeypatch):
    from safetensors.numpy import load_file, save_file

    items, summaries = Path("items.jsonl").resolve(), []
    for parent, sign in (("a", 1), ("b", -1)):
        folder = shutil.copytree(root / "tests/stored/inputs/causal", items.parent / parent / "final")
        weights = load_file(file := folder / "model.safetensors")
        save_file({name: sign * array for name, array in weights.items()}, file, {"format": "pt"})
        monkeypatch.chdir(folder)
        summaries.append(kbench.run(items, "hf:./", limit=2))
        assert kbench.run(items, "hf:.", limit=2)["provenance"] == summaries[-1]["provenance"]
    assert summaries[0]["model"]["fingerprint"] != summaries[1]["model"]["fingerprint"]
    assert (summaries[1]["model"]["id"], summaries[1]["usage"]["cache_hits"]) == ("hf:final", 0)
