"""The interface of the minireason library, and the step from a user's functions to a protocol."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kbench.core.errors import KbenchError
from kbench.core.files import sha256, write_atomic
from kbench.core.protocol import MAX_SEED, freeze, load_protocol, parse_protocol
from kbench.suites.minireason import items
from kbench.suites.minireason.functions import TWELVE
from kbench.suites.minireason.model import checked_predictor
from kbench.suites.minireason.protocol import FUNCTIONS, layout_json
from kbench.suites.minireason.registers import Function, Layout, Pair, applied, is_whole
from kbench.suites.minireason.scoring import accuracies

task_list: list[Function] = list(TWELVE)


class TaskCollection:
    """Task functions with their pairs. Seed 0 gives tasks of 16 bits the minireason library's inputs."""

    def __init__(
        self,
        task_list: Iterable[Function],
        train_samples: int = 10,
        test_samples: int = 100,
        *,
        seed: int = items.LIBRARY_SEED,
    ) -> None:
        if not is_whole(seed, 0, MAX_SEED):
            raise KbenchError(f"seed must be a whole number from 0 to {MAX_SEED}, not {seed!r}.")
        # A list stays the caller's, so that a function appended later is a task too.
        self.task_list = task_list if isinstance(task_list, list) else list(task_list)
        self.train_samples, self.test_samples, self.seed = train_samples, test_samples, int(seed)

    def tasks(self) -> Iterator[tuple[list[Pair], Callable[[Function], tuple[float, float]], str]]:
        """Yield (training pairs, eval_fn, name). `eval_fn(solver)` gives (pixel_acc, pair_acc)."""
        for name, _, made in self._generated():
            made.reported_overlap(name)
            yield made.train.listed(made.layout), functools.partial(_evaluate, name, made), name

    def freeze(self, path: str | os.PathLike[str], name: str | None = None, version: int = 1) -> Path:
        """Write the collection as a protocol, and the pairs of your own functions in a folder beside it.

        The name defaults to the file's stem, less an ending such as "-v1". Returns the protocol's path.
        """
        target, model = Path(path), load_protocol("minireason-v1").document
        tasks, sources, files = [], {}, {}
        for task, function, made in self._generated():
            origin = {"function": task} if FUNCTIONS.get(task) is function else {"source": task}
            tasks.append({"name": task, **origin, **layout_json(made.layout)})
            if "source" in origin:
                content = items.encode(made)
                # Named by content, so that freezing again never breaks an earlier protocol or its runs.
                file = f"{target.stem}.pairs/{task}-{sha256(content)[:8]}.json"
                sources[task], files[file] = {"path": file, "sha256": sha256(content)}, content
        sizes = {"train_pairs": int(self.train_samples), "test_pairs": int(self.test_samples)}
        document: dict[str, Any] = {
            "format_version": model["format_version"],
            "name": target.stem.removesuffix(f"-v{version}") if name is None else name,
            "version": version,
            "suite": model["suite"],
            "seed": self.seed,
            "settings": {**model["settings"], **sizes},
            "metrics": model["metrics"],
            "sources": sources,
            "tasks": tasks,
        }
        protocol = parse_protocol(document, target)  # Refuses a name that is unsafe in a path.
        for file, content in files.items():
            write_atomic(target.parent / file, content)
        return freeze(protocol, target).origin

    def _generated(self) -> Iterator[tuple[str, Function, items.Items]]:
        for i, function in enumerate(self.task_list):
            if not callable(function) or not hasattr(function, "__name__"):
                raise KbenchError(f"task_list[{i}]: {function!r:.80} should be a function with a __name__.")
            name, layout = function.__name__, getattr(function, "layout", Layout())
            sizes = self.train_samples, self.test_samples
            yield name, function, items.generate(name, function, layout, self.seed, *sizes)


def _evaluate(name: str, made: items.Items, solver: Function) -> tuple[float, float]:
    predict = checked_predictor(solver, f"{name}: eval_fn was given")
    predicted = applied(predict, made.test.inputs, made.layout, f"{name}: the solver, for test")
    return accuracies(predicted == made.test.outputs)
