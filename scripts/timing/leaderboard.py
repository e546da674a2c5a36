"""`verify` against the run that it checks, `leaderboard check` for each entry, and `leaderboard build`."""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from timing import ROOT, Measurement, kbench

REPEATS = 9


def measure(scratch: Path) -> Iterator[Measurement]:
    # The default model is the hardest case: its run is little more than what verify must do again.
    runs, verifications = [], []
    for i in range(REPEATS):
        runs.append(kbench("run", "--protocol", "keyed-v1", "--output", scratch / str(i)))
        verifications.append(kbench("verify", scratch / str(i)))
    # The two differ by less than a shared machine's speed drifts, so each is set against its neighbour.
    ratios = [verify.seconds / run.seconds for run, verify in zip(runs, verifications, strict=True)]
    yield Measurement("verify, keyed-v1 with the default model", min(c.seconds for c in verifications), "s")
    yield Measurement(f"verify over the run, median of {REPEATS}", statistics.median(ratios), "x", at_most=1)
    yield Measurement("  the worst of them", max(ratios), "x")
    yield Measurement("verify, largest process", max(c.megabytes for c in verifications), "MB", at_most=1000)

    entries = len(list(ROOT.glob("reference/*/*/entry.json")))
    check = kbench("leaderboard", "check")
    yield Measurement(
        f"leaderboard check, for each of {entries} entries", check.seconds / entries, "s", at_most=1
    )
    yield Measurement("leaderboard check, memory", check.megabytes, "MB", at_most=1000)

    reference = shutil.copytree(ROOT / "reference", scratch / "reference")  # It rewrites the tables.
    build = kbench("leaderboard", "build", "--reference", reference, "--output", scratch / "site")
    yield Measurement(f"leaderboard build, {entries} entries", build.seconds, "s", at_most=43)
