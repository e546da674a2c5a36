"""A suite written for api_version 1, which overrides all that `Suite` then had. Never edit it.

Each hook adds a line to hooks.txt in the current folder, so that calls in any process are seen.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa

from kbench import KbenchError
from kbench.core import seeds
from kbench.core.figures import Chart, Gallery, Grid, Panel, Series, Table
from kbench.core.intervals import Outcomes
from kbench.core.outputs import checked_array, checked_texts
from kbench.core.sources import source_path
from kbench.core.suite import Check, Plan, Scores, Suite, Unit

ROWS = 50


def note(hook, *details):
    with Path("hooks.txt").open("a", encoding="utf-8") as log:
        print(hook, *details, file=log)


class Remainder:
    """Gives a number's remainder. With `rote`, it does so only for the numbers that it studied."""

    fingerprint = "1"

    def __init__(self, rote=False, batch_size=None, longest=1000):
        self.rote, self.longest, self.studied = rote, longest, ()

    def study(self, numbers):
        self.studied = set(numbers)

    def divide(self, numbers, divisor):
        return [n % divisor if n in self.studied or not self.rote else -1 for n in numbers]


def draw(job):
    offset = job.settings["offset"]
    if "offset" in job.protocol.sources:
        offset += int(source_path(job.protocol, "offset", job.data_dir).read_text(encoding="utf-8"))
    bits = seeds.stream(job.seed, job.task, job.split)
    numbers = seeds.below(bits, 2**30, job.params["rows"]) + offset
    return numbers[seeds.shuffled(bits, len(numbers))].tolist()


class ProbeSuite(Suite):
    api_version = 1
    settings_schema: ClassVar = {
        "type": "object",
        "properties": {"offset": {"type": "integer"}},
        "required": ["offset"],
        "additionalProperties": False,
    }
    task_schema: ClassVar = {
        "properties": {"rows": {"type": "integer"}, "divisor": {"type": "integer"}},
        "required": ["rows", "divisor"],
    }
    metrics = ("right", "paired")
    methods = ("divide|modulo", "study")
    models: ClassVar = {"remainder": Remainder}
    default_model = "remainder"
    splits = ("test", "practice")
    export_splits = ("test", "spare")
    independent_units = True

    def plan(self, job):
        note("plan", job.seed)
        numbers = draw(job)
        digest = hashlib.sha256(json.dumps(numbers).encode()).hexdigest()
        job.check_digest(digest, job.params.get("data_sha256") if job.split == "test" else None)
        count = len(numbers[: job.limit])
        spans = [(first, min(first + ROWS, count)) for first in range(0, count, ROWS)]
        return Plan([Unit(stop - first, (first, stop), tokens=7, group=0) for first, stop in spans], digest)

    def fill(self, job, unit):
        note("fill")
        first, stop = super().fill(job, unit).items
        return replace(unit, items={"first": first, "numbers": draw(job)[first:stop]})

    def ask(self, job, unit, model, cache):
        note("ask", type(model).__name__)
        divisor, first = job.params["divisor"], unit.items["first"]

        def compute(missing):
            note("compute")
            answers = model.divide([number for number, _ in missing], divisor)
            answers = checked_array(answers, (len(missing),), f"{job.task}: divide", first)
            texts = checked_texts([str(answer) for answer in answers], len(missing), job.task, first)
            if first:  # Both forms that `fetch` takes: pairs in any order, and a list.
                return ((i, texts[i].encode()) for i in reversed(range(len(texts))))
            return [text.encode() for text in texts]

        answers = cache.fetch("probe", [[number, divisor] for number in unit.items["numbers"]], compute)
        return pa.table({"answer": [int(answer) for answer in answers]})

    def mark(self, job, unit, outputs):
        note("mark")
        answers = super().mark(job, unit, outputs)["answer"].to_numpy()
        return pa.table({"right": answers == np.array(unit.items["numbers"]) % job.params["divisor"]})

    def score(self, job, marks):
        note("score")
        right = np.array(marks["right"].to_pylist(), float)
        outcomes = {"right": Outcomes(right), "paired": Outcomes(right, np.arange(len(right)) // 2)}
        return Scores(outcomes, {"rows": len(right)}, {"tally": pa.table({"right": [right.sum()]})})

    def manifests(self, job):
        note("manifests")
        return {**super().manifests(job), "sizes": pa.table({"rows": [job.params["rows"]]})}

    def validate(self, protocol):
        note("validate")
        super().validate(protocol)
        if protocol.settings["offset"] < 0:
            raise KbenchError("settings.offset: the probe takes no negative offset.")

    def protocol_for(self, path):
        note("protocol_for")
        if path.suffix != ".probe":
            return super().protocol_for(path)
        return {
            "format_version": 1,
            "name": "probe-file",
            "version": 1,
            "suite": "probe",
            "seed": 0,
            "settings": {"offset": 0},
            "sources": {"offset": {"path": path.name}},
            "metrics": [
                {"name": "right", "interval": "wilson", "unit": "row", "direction": "higher"},
                {"name": "paired", "interval": "bootstrap", "unit": "pair", "direction": "higher"},
            ],
            "tasks": [{"name": "file", "rows": 10, "divisor": 2}],
        }

    def reseedable(self, protocol):
        note("reseedable")
        return super().reseedable(protocol) or not protocol.sources

    def freeze(self, protocol, target, data_dir):
        note("freeze")
        return {**super().freeze(protocol, target, data_dir), "description": "Frozen by the probe."}

    def lifetime(self, model):
        note("lifetime", type(model).__name__)
        return "task" if super().lifetime(model) == "run" else "run"

    def learns(self, model):
        note("learns", type(model).__name__)
        return not super().learns(model)

    def prepare(self, job, model):
        note("prepare", type(model).__name__)
        super().prepare(job, model)
        if model.studied:
            raise KbenchError("The probe's lifetime is one task, but this model has served another.")
        model.study(draw(job))

    def preflight(self, jobs, model):
        note("preflight", type(model).__name__)
        super().preflight(jobs, model)
        if any(job.params["rows"] > model.longest for job in jobs):
            raise KbenchError("The probe has too many rows for this model.")

    def disclosures(self, model):
        note("disclosures", type(model).__name__)
        return {**super().disclosures(model), "rote": model.rote}

    def exhibits(self, results):
        note("exhibits")
        yield from super().exhibits(results)
        series, rows = [], []
        for result in results:
            summary, tasks = result.summary, result.protocol.tasks
            points = [summary.by_key[task, "right"].point(tasks[task]["divisor"]) for task in summary.tasks]
            series.append(Series(result.label, points))
            rows.append([summary.model.id, summary.details[summary.tasks[0]]["rows"]])
        yield Chart("probe", "The probe's chart", "", [Panel("", "divisor", "share right", series)])
        yield Table("probe-rows", "Rows of the probe", "", ["model", "rows"], rows)
        yield Gallery("probe-grids", "Grids of the probe", "", [("row", [Grid("grid", [[0, 1]])])])

    def inspect(self, jobs):
        note("inspect")
        yield from super().inspect(jobs)
        yield from (Check(job.task, "distinct", len(set(draw(job))) == job.params["rows"]) for job in jobs)
        yield Table("divisors", "Divisors", "", ["divisor"], [[job.params["divisor"]] for job in jobs])

    def controls(self, job, build):
        model = build()
        note("controls", type(model).__name__)
        yield from super().controls(job, build)
        yield Check(job.task, "prepared", bool(model.studied), "The model has studied.")

    def export(self, jobs, output):
        note("export")
        try:
            yield from super().export(jobs, output)
        except KbenchError:
            output.mkdir(parents=True, exist_ok=True)
        for job in jobs:
            path = output / f"{job.task}.{job.split}.json"
            path.write_text(json.dumps(draw(job)), encoding="utf-8")
            yield path
