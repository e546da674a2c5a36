import csv
import html
import io
import itertools
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import matplotlib as mpl
import pytest

import kbench
from kbench.core import shipped
from kbench.core.figures import Chart, Gallery, Grid, Mark, Panel, Point, Series, Table
from kbench.core.protocol import changed, freeze, load_protocol
from kbench.leaderboard.standings import divisions
from kbench.pages.charts import chart_figure
from kbench.pages.glossary import glossary_of, role_of
from kbench.pages.matrices import colours
from kbench.pages.panels import Palette, drawing
from kbench.pages.plots import Plot
from kbench.pages.report import Report
from kbench.pages.sections import Section, blocks_of, sections_of
from kbench.pages.tables import csv_lines, joined
from kbench.suites.base import suite_of

VENNSPACE = ("lexical", "embeddinggemma", "embeddinggemma-published")


def rows_of(file):
    with file.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def line(label, *xs, variant=""):
    return Series(label, [Point(x, 0.5, (0.4, 0.7)) for x in xs], variant)


def drawn(*panels, palette=None):
    with drawing():
        return chart_figure(Chart("c", "", "", panels), palette or Palette())


def write_page(page, title, exhibits):
    Report(title, [Section("Figures", blocks_of(exhibits))]).write(page)
    return page.with_name(f"{page.stem}-files")


def test_every_figure_and_table_of_the_site_is_also_a_file(site):
    page = (site / "small-v1.html").read_text(encoding="utf-8")
    links = re.findall(r'href="(small-v1-files/[^"]+)"', page)
    assert sorted(site / link for link in links) == sorted((site / "small-v1-files").iterdir())
    for name in ("over-n.svg", "over-n.pdf", "capacity.csv", "capacity.md", "capacity.tex", "entries.csv"):
        assert f"small-v1-files/{name}" in links
    assert b"/Type3" not in (site / "small-v1-files" / "over-n.pdf").read_bytes()
    assert 'href="small-v1.html"' in (site / "index.html").read_text(encoding="utf-8")


def test_the_page_and_its_data_hold_every_value_with_its_interval(site, runs, summary_of):
    page = (site / "small-v1.html").read_text(encoding="utf-8")
    shown = re.findall(r'data-value="([^"]+)"><span class="value[^"]*">.*?"interval">\[(.*?), (.*?)\]', page)
    due = [m for name in ("window", "exact", "bloom", "odd") for m in summary_of(runs / name)["metrics"]]
    assert sorted(shown) == sorted((str(m["value"]), *(f"{end:.4f}" for end in m["interval"])) for m in due)
    stored = [row for row in rows_of(site / "small-v1-files" / "every-number.csv") if row["kind"] == "metric"]
    assert sorted([float(row[key]) for key in ("value", "low", "high")] for row in stored) == sorted(
        [m["value"], *m["interval"]] for m in due
    )


def test_every_number_includes_state_sizes_bins_and_capacities(root):
    entry = root / "reference/keyed-v1/hebbian-4096"
    run = kbench.load(entry)
    rows = csv.DictReader(io.StringIO(joined(csv_lines(kbench.report(run).data))))
    got = {(row["task"] or row["track"], row["metric"], row["part"]): row for row in rows}
    details = run.result.summary.details["N64_L8_V16"]
    assert int(got["N64_L8_V16", "state_bits", ""]["value"]) == details["state_bits"] == 4096
    first = got["N64_L8_V16", "acc9_by_age", "from=0 to=3"]
    assert [float(first[end]) for end in ("low", "high")] == details["acc9_by_age"][0]["interval"]
    assert (
        float(got["items", "recall_capacity", ""]["value"]) == run.headlines["items", "recall_capacity"].value
    )


def test_a_report_of_two_runs_opens_with_the_verdict_of_diff(report, runs):
    pair = kbench.diff(runs / "window", runs / "odd")
    wins = sum(row.better == "A" for row in pair.paired)
    page = html.unescape(report.read_text(encoding="utf-8"))
    assert re.search("<h2>(.*?)</h2>", page)[1] == "Verdict"
    assert wins and f"window(bits=128) is better. Of {len(pair.paired)} values" in page
    first = next(row.a for row in pair.paired if row.better == "A")
    assert f"(A) is better on {wins} ({first.name} of {first.task}, " in page
    rows = {row["Task"]: row for row in rows_of(report.with_name("report-files") / "differences.csv")}
    for paired in pair.paired:
        row, name = rows[paired.a.task], paired.a.name
        assert [float(row[name + end]) for end in (" low", " high")] == [*paired.difference.interval]
        assert row[f"{name} better"] == (paired.better or "")


def test_a_suite_without_headlines_is_ranked_by_its_means_and_a_published_entry_stands_apart(root):
    results = [kbench.load(root / "reference/vennspace-v1" / name).result for name in VENNSPACE]
    results = [replace(result, label=name) for result, name in zip(results, VENNSPACE, strict=True)]
    trust = {**dict.fromkeys(VENNSPACE, "reproducible"), VENNSPACE[2]: "published elsewhere"}
    headline, others, *_, tables = sections_of(divisions(results), trust)
    (ranked, _), [published] = headline.blocks, others.blocks
    assert [(row[0], row[1].best, row[-2]) for row in ranked.rows] == [
        ("embeddinggemma", 1, None),
        ("lexical", 2, "baseline"),
    ]
    assert ranked.rows[0][2].metric.value == pytest.approx((0.9279 + 0.9210) / 2, abs=1e-4)
    assert [row[0] for row in published.rows] == [VENNSPACE[2]] and "Place" not in published.columns
    assert "agrees with embeddinggemma-published: 10 of its 10" in headline.notes[0]
    assert [len(table.rows) for table in tables.blocks] == [2, 2, 1, 1]
    posing = replace(results[0], summary=replace(results[0].summary, model=results[1].summary.model))
    assert "DISAGREES" in sections_of(divisions([posing, results[2]]), trust)[0].notes[0]


def test_a_trained_mixer_is_no_baseline_though_it_has_the_name_of_one(root):
    entries = "keyed-v1/window", "keyed-arch-v2/window-16", "skills-v1/exact"
    roles = [role_of(kbench.load(root / "reference" / entry).result) for entry in entries]
    assert roles == ["baseline", "", "ceiling"]


@pytest.mark.parametrize("name", shipped.protocols())
def test_every_metric_and_task_of_a_released_protocol_is_explained(name):
    protocol = load_protocol(name)
    glossary = glossary_of(protocol)
    assert glossary.tasks and set(protocol.metrics) <= set(glossary.terms)
    assert set(glossary.roles) <= {*getattr(protocol.suite, "models", ()), *suite_of(protocol).models}


def test_an_entrys_page_has_its_command_trust_audit_and_provenance(site, runs, summary_of):
    page = (site / "small-v1" / "window.html").read_text(encoding="utf-8")
    summary = summary_of(runs / "window")
    assert "--model window -O bits=128</code>" in page and "Reproducible." in page
    assert summary["protocol_sha256"] in page and summary["model"]["fingerprint"] in page
    assert "from the measured state alone" in page
    assert "nothing has been checked for leaks" in (site / "small-v1" / "odd.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize(
    ("xs", "ticks"),
    [
        ([0.001, 0.003, 0.01], "0.001 0.003 0.01"),
        ([0.001, 0.0011, 0.003, 0.03], "0.001 0.003 0.01 0.03"),
        ([688, 768], "512 1024 2048"),
        ([2**i for i in range(11)], "1 4 16 64 256 1024"),
    ],
)
def test_a_logarithmic_axis_has_readable_ticks_and_keeps_close_values_close(xs, ticks):
    axis = Plot(Panel("", "", "", [line("m", *xs)], log_x=True)).x
    assert [text for _, text in axis.ticks] == ticks.split()
    assert axis.share(1.12 * xs[0]) - axis.share(xs[0]) < 0.06


def test_seeds_are_small_points_and_only_a_marked_point_is_hollow():
    unchecked = Point(2, 0.5, marks=[Mark("hollow", "size unchecked")])
    series = [Series("a", [unchecked]), Series("b", [Point(9, 0.4, (0, 1), (0.1, 0.3, 0.8))])]
    figure = drawn(Panel("", "", "", series, "joined"))
    _, hollow, solid, seeds = figure.axes[0].lines
    assert (hollow.get_markerfacecolor(), solid.get_markerfacecolor()) == ("white", solid.get_color())
    assert list(seeds.get_ydata()) == [0.1, 0.3, 0.8] and seeds.get_markersize() < solid.get_markersize()
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", "b", "one seed", "size unchecked"]


@pytest.mark.parametrize("count", [12, 40])
def test_a_legend_is_never_taller_than_the_plot(count):
    labels = [f"examples/my_mixer.py:Mixer(lr=0.003, objective=recall, state={i})" for i in range(count)]
    figure = drawn(Panel("", "", "", [line(label, 1, 2) for label in labels]))
    assert figure.legends[0].get_window_extent().height <= figure.axes[0].get_window_extent().height


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_long_names_squeeze_no_panel_and_push_no_title_off_the_figure(count):
    series = [line(name, name) for name in ("gdn2", "gdn2(objective=recognition, state=32)")]
    panel = Panel("Recognition capacity, L = 8, 102,400 bits", "", "N", series, "dots")
    figure = drawn(*[panel] * count)
    with drawing():
        figure.draw_without_rendering()
    for axes in figure.axes:
        assert axes.title.get_window_extent().y1 <= figure.bbox.y1
        assert axes.bbox.width / figure.dpi > 1.5


def test_each_entry_has_its_trust_its_command_and_its_ties(site):
    entries = {row["Entry"]: row for row in rows_of(site / "small-v1-files" / "entries.csv")}
    assert (entries["window"]["Trust"], entries["odd"]["Trust"]) == ("reproducible", "self-reported")
    assert entries["window"]["Command or source"].endswith("--model window -O bits=128")
    ties = {row["Entry"]: row["acc9 ties"] for row in rows_of(site / "small-v1-files" / "N8_L4_V16.csv")}
    assert ties == {"bloom": "a", "exact": "a", "window": "", "odd": ""}


def test_names_and_notes_stay_text_in_every_format(site, hostile):
    files = site / "small-v1-files"
    page = (site / "small-v1.html").read_text(encoding="utf-8")
    assert page.count("<script") == 1
    assert all(text in html.unescape(page) for text in hostile)
    [odd] = (row for row in rows_of(files / "entries.csv") if row["Entry"] == "odd")
    assert odd["Notes"] == "'" + " ".join(hostile[1:])
    assert r"=1+1 a\textbar{}b 50\%\_x" in (files / "entries.tex").read_text(encoding="utf-8")
    for file in (files / "entries.md", site.parent / "reference" / "small-v1" / "README.md"):
        assert r"\=1+1 a\|b 50%\_x" in file.read_text(encoding="utf-8")
        assert "<script>" not in file.read_text(encoding="utf-8")


def test_variants_and_trials_share_a_report_but_not_a_ranking(cli, runs, small, tmp_path, no_exhibits):
    changes = [
        "--set",
        "name=other",
        "--set",
        "seed=1",
        "--set",
        'metrics=[{"name": "acc9", "interval": "wilson", "unit": "sample", "direction": "higher"}]',
    ]
    cli("protocol", "freeze", small, "--output", "other.json", *changes)
    cli("run", "--protocol", "other.json", "--model", "exact", "--workers", 1, "--output", "variant")
    cli("run", "--protocol", "other.json", "--model", "exact", "--workers", 1, "--output", "again")
    cli("run", "--protocol", small, "--model", "exact", "--limit", 9, "--workers", 1, "--output", "trial")
    cli("report", runs / "exact", "variant", "again", "trial", "trial/summary.json", "--output", "out/r.html")
    page = (tmp_path / "out" / "r.html").read_text(encoding="utf-8")
    assert re.findall("<h2>(Results.*?)</h2>", page) == [
        "Results: small-v1",
        "Results: other-v1",
        "Results: small-v1, limit=9",
    ]
    labels = dict.fromkeys(row["label"] for row in rows_of(tmp_path / "out" / "r-files" / "every-number.csv"))
    assert list(labels) == [
        "exact [small-v1]",
        "exact [other-v1, variant]",
        "exact [other-v1, again]",
        "exact [limit=9]",
    ]
    assert (tmp_path / "out" / "r-files" / "by-task.pdf").exists()  # The suite brought no figure.


@pytest.mark.parametrize(
    ("run", "output", "cause"),
    [("nowhere", "r.html", "no such run"), ("exact", "summary.json", "one HTML file")],
)
def test_a_bad_request_for_a_report_names_its_cause(cli, runs, run, output, cause):
    assert cause in cli("report", runs / run, "--output", output, status=2).stderr


def test_every_kind_of_exhibit_is_drawn_with_safe_names_and_the_same_bytes(tmp_path, hostile, files_of):
    series = [line(text, "a", text) for text in [*hostile, "_x", "nul\x00\ud800"]]
    panels = [
        Panel(hostile[-1], hostile[0], "", series, kind, levels={hostile[0]: 1}) for kind in ("bars", "dots")
    ]
    grid = Grid(hostile[0], [[0, 1], [12, -1]], [[False, True], [False, True]])
    exhibits = [
        Chart("../out", hostile[0], hostile[0], [*panels, Panel("empty", "", "", [], log_x=True)]),
        Gallery("out", "", "", [(hostile[-1], [grid, Grid("none", [])])]),
        Table("OUT", "", "", ["a"], [[1.5], ["text"]]),
        Chart("nothing", "", "", []),
    ]
    files = write_page(tmp_path / "a" / "p.html", hostile[0], exhibits=exhibits)
    with mpl.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        write_page(tmp_path / "b" / "p.html", hostile[0], exhibits=exhibits)
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")
    assert {file.stem for file in files.iterdir()} == {"out", "out-2", "OUT-3"}
    for svg in files.glob("*.svg"):
        assert not any("script" in element.tag for element in ElementTree.parse(svg).iter())
    page = (tmp_path / "a" / "p.html").read_text(encoding="utf-8")
    assert page.count("<script") == 1
    assert page.count("l1 1m0 -1l-1 1") == 2  # The crosses on wrong cells.


def test_a_line_has_its_band_and_the_chance_level():
    [axes] = drawn(Panel("", "", "", [line("m", 4, 1, 2)], levels={"chance": 0.25})).axes
    curve, level = axes.lines
    assert (list(curve.get_xdata()), list(level.get_ydata())) == ([1, 2, 4], [0.25, 0.25])
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {0.4, 0.7}
    assert [text.get_text() for text in axes.texts] == ["chance"]


def test_categories_keep_an_order_that_suits_every_series():
    [axes] = drawn(Panel("", "", "", [line("a", "0", "5"), line("b", "0", "3", "5", "10")], "dots")).axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0", "3", "5", "10"]


def test_forty_series_each_look_different_and_keep_their_look_in_the_next_figure():
    def looks(labels):
        figure = drawn(Panel("", "", "", [line(label, 1, 2) for label in labels]), palette=palette)
        assert figure.legends[0].get_window_extent().y1 < figure.axes[0].get_tightbbox().y0
        assert figure.legends[0].get_window_extent().width < figure.bbox.width
        return {
            label: (c.get_color(), c.get_marker())
            for label, c in zip(labels, figure.axes[0].lines, strict=True)
        }

    palette, labels = Palette(), [f"model(option={i})" for i in range(40)]
    first = looks(labels)
    assert len(set(first.values())) == 40
    assert looks(labels[::-7]).items() <= first.items()


def test_a_suites_matrix_opens_its_leaderboard_and_its_reports(matrix_site, runs):
    page = (matrix_site / "small-v1.html").read_text(encoding="utf-8")
    assert re.search('<figure id="(.*?)"', page)[1] == "skills"
    files = matrix_site / "small-v1-files"
    assert {file.suffix for file in files.glob("skills.*")} == {".svg", ".pdf", ".csv", ".md", ".tex"}
    first, *_ = rows_of(files / "skills.csv")
    assert list(first.values())[-2:] == ["1.00 (reach ≥ 512, 6 of 8 learned)", ""]
    tables = (matrix_site.parent / "reference/small-v1/README.md").read_text(encoding="utf-8")
    assert re.search("### (.*)", tables)[1] == "Mixers against skills"
    assert next(iter(kbench.report(runs / "window").figures())) == "skills"


def test_a_darker_tile_is_darker_in_greyscale_too_and_its_text_stays_readable():
    def luminance(colour):
        channels = (((c + 0.055) / 1.055) ** 2.4 for c in mpl.colors.to_rgb(colour))
        return sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    pairs = [[luminance(colour) for colour in colours(step / 100)] for step in range(101)]
    assert all(a[0] > b[0] for a, b in itertools.pairwise(pairs))
    assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in pairs) >= 4.5


def test_a_sweeps_report_opens_with_the_matrix_too_and_has_a_table_for_each_track(matrix_site, small):
    tracks = {"a": ["N2_L4_V16", "N8_L4_V16"], "b": ["N8_L4_V16", "N32_L4_V16"]}
    protocol = freeze(
        changed(load_protocol(small).unpinned(), {"name": "two", "tracks": tracks}), Path("two.json")
    )
    opening, rest, *_ = kbench.sweep(protocol.origin, ["window", "exact"], workers=1).report.sections
    assert [block.name for block in opening.blocks] == ["skills"]
    assert [(table.name, table.columns[1:]) for table in rest.blocks[:2]] == [
        ("groups", ["Recall capacity, a", "Recall capacity, b"]),
        ("groups-a", ["Recall capacity", "Recognition capacity", "State, bits"]),
    ]


def test_a_studys_label_leaves_out_its_learning_rates(root):
    names = "gdn-32", "gdn-negative-32", "linear-32"
    report = kbench.report([root / "reference/skills-v1" / name for name in names])
    assert [result.label for result in report.results] == ["gdn", "gdn(negative=true)", "linear"]
