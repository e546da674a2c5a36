import itertools
import json
import math
import re
import runpy
import statistics
from pathlib import Path

import pytest

import kbench
from kbench.runs.diff import HeadlinePair
from kbench.suites.base import headlines_of

ROOT = Path(__file__).resolve().parents[2]
DOCS = sorted(ROOT.glob("docs/**/*.md"))


def prose(file):
    return re.sub(r"^ *```.*?^ *```", "", file.read_text(encoding="utf-8"), flags=re.M | re.S)


def links(file):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(file))):
        path, _, anchor = target.partition("#")
        yield (file.parent / path).resolve() if path else file, anchor


def anchors(file):
    headings = re.findall(r"^#+ (.*)", prose(file), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_api_reference_is_fresh():
    page = runpy.run_path(str(ROOT / "scripts/api_reference.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == page, "Run python scripts/api_reference.py"
    assert all(f"### `{name}`" in page for name in kbench.__all__ if name != "__version__")


@pytest.mark.parametrize("file", [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *DOCS], ids=lambda f: f.name)
def test_every_link_leads_somewhere(file):
    assert [
        f"{path.relative_to(ROOT)}#{anchor}"
        for path, anchor in links(file)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ] == []


def test_the_readme_leads_to_every_page():
    assert set(DOCS) - {path for path, _ in links(ROOT / "README.md")} == set()


@pytest.fixture(scope="module")
def capacities():
    """The headlines of each entry of the architecture study."""
    entries = (ROOT / "reference/keyed-arch-v2").glob("*/entry.json")
    results = {file.parent.name: kbench.load(file.parent).result for file in entries}
    return {name: {own.name: own for own in headlines_of(result)} for name, result in results.items()}


def test_the_architecture_study_gives_the_entries_figures(capacities):
    rows = re.findall(r"^\| `(\S+-\d+)` \| (.+) \|$", prose(ROOT / "docs/architectures.md"), re.M)
    assert len(dict(rows)) == 19
    for name, cells in rows:
        entry = json.loads((ROOT / "reference/keyed-arch-v2" / name / "entry.json").read_bytes())
        own, rate = capacities[name], entry["selection"]["chosen"]["lr"]
        recall, recognition, kept = (
            f"{own[key].text} {own[key].interval_text}".strip() if key in own else "–"
            for key in ("recall_capacity", "recognition_capacity", "bits_kept")
        )
        ratio = "–"
        if name != "gdn2-16" and "recall_capacity" in own:
            ratio = HeadlinePair(capacities["gdn2-16"]["recall_capacity"], own["recall_capacity"]).ratio_text
        assert cells.split(" | ") == [own["state_bits"].text, str(rate), recall, ratio, recognition, kept]


def test_the_architecture_study_sees_a_difference_of_a_quarter(capacities):
    first_table = prose(ROOT / "docs/architectures.md").partition("\n## ")[0]
    mixers = [capacities[name]["recall_capacity"] for name in re.findall(r"^\| `(\S+)`", first_table, re.M)]
    ratios = [HeadlinePair(*pair).ratio for pair in itertools.combinations(mixers, 2)]
    median = statistics.median(math.sqrt(high / low) for _, low, high in ratios)
    assert len(mixers) == 14 and median <= 1.25
    assert f"×/÷ {median:.2f}" in prose(ROOT / "docs/architectures.md")


def test_the_skills_study_gives_the_entries_accuracies():
    quoted = [
        (f"{name}-32", f"{skill}_{size.replace(',', '')}", value)
        for section in prose(ROOT / "docs/skills-study.md").split("\n## ")
        for skill, size in re.findall(r"\A`(\w+)` at \D*([\d,]+)", section)
        for name, value in re.findall(r"`([\w+-]+)` ([01]\.\d\d)", section)
    ]
    assert len(quoted) > 40
    for name, task, value in quoted:
        entry = json.loads((ROOT / "reference/skills-v1" / name / "entry.json").read_bytes())
        [metric] = (own for own in entry["summary"]["metrics"] if own["task"] == task)
        assert f"{metric['value']:.2f}" == value, (name, task)
