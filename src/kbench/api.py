"""`kbench.run`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kbench.core.protocol import load_protocol
from kbench.core.summary import Deviations
from kbench.runs.runner import Execution, Request, Runner


def run(
    protocol: str | Path,
    model: object = None,
    *,
    options: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
    tasks: str | Sequence[str] = (),
    split: str = "test",
    limit: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    batch_size: int | None = None,
    data_dir: str | Path | None = None,
    cache: str | Path | bool = True,
    progress: bool = True,
) -> dict[str, Any]:
    """Do what `kbench run` does, and return the content of summary.json.

    `model` is a spec, a class, a factory or a built model. `scheduler` is an address or a Dask client.
    Raises `KbenchError` where the command would exit with status 2.
    """
    data_dir = data_dir or os.environ.get("KBENCH_DATA")
    request = Request(
        load_protocol(protocol),
        model,
        options or {},
        [tasks] if isinstance(tasks, str) else tasks,
        Deviations(limit, seed, split),
    )
    execution = Execution(
        workers,
        scheduler,
        batch_size,
        Path(data_dir) if data_dir else None,
        cache if isinstance(cache, bool) else Path(cache),
        progress,
    )
    return Runner(request, execution, Path(output) if output else None).execute().to_json()
