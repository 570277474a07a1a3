import csv
import json
import os
import re
import shutil
import subprocess
from dataclasses import asdict, replace

import pytest
from markdown_it import MarkdownIt

from fmtbench.bench.results.advice import advise
from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.file import CaseResult, CopyInfo, DataInfo, Results, StorageInfo, Trial
from fmtbench.bench.results.statistics import Estimate
from fmtbench.bench.results.summary import rows_of
from fmtbench.bench.settings import RunSettings
from fmtbench.report.wording import gain

HOSTILE = "=1+1 <img src=x onerror=alert(1)> [red]|*a*$x$ \x1b[2J"


def trials(rate, reuse=1, spread=0.01):
    return [
        Trial(
            10_000 / (rate * factor),
            1,
            10_000,
            10_000 * reuse,
            0.1,
            1,
            10**8,
            None,
            None,
            0,
            2,
            "thread",
            "cpu",
        )
        for factor in (1 - spread, 1, 1 + spread)
    ]


def made_up(rates, storage="ssd"):
    """Results with these fresh rates, by format and reader, for testing what is said of them."""

    def encoding(name):
        return "original" if name == "folder" else "raw"

    cases = [
        CaseResult(
            name,
            encoding(name),
            None,
            reader,
            storage,
            "cold",
            "block",
            reuse,
            "none",
            "ok",
            trials=trials(rate, reuse),
        )
        for (name, reader), rate in rates.items()
        for reuse in (1, 4)
    ]
    copies = [
        CopyInfo(
            name,
            encoding(name),
            None,
            10**8 * (1 + (name == "lmdb")),
            10_000,
            None if name == "folder" else 9.0,
            None,
        )
        for name in dict.fromkeys(name for name, _ in rates)
    ]
    machine = {"system": "Linux", "processor": "x", "cores": 2, "memory_bytes": 1, "device": "cpu"}
    data = DataInfo(storage, 10_000, 10_000, 10, [64, 64, 3], 12288, 128, 2500, "64x64", "", [])
    settings = asdict(RunSettings(source="photos").settled(False))
    storages = [StorageInfo(storage, True, "latency=1ms")]
    return Results("2026-01-01", settings, machine, {}, data, storages, copies, cases, [])


RATES = {
    ("folder", "library"): 1000,
    ("folder", "direct"): 2000,
    ("hdf5", "direct"): 9000,
    ("lmdb", "direct"): 9100,
    ("lmdb", "library"): 4000,
}


def test_an_estimate():
    estimate = Estimate.of([90, 100, 110])
    assert (estimate.median, round(estimate.low), round(estimate.high)) == (100, 78, 128)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([99, 100, 101], [100, 102, 104], "1.0x tie"),
        ([190, 200, 210], [90, 100, 110], "2.0x"),
        ([110, 120, 130], [90, 100, 110], "1.2x unclear"),
        ([100], [101], "1.0x unclear"),
        # Two trials give an interval that holds nearly anything.
        ([900, 1400], [100, 140], "9.6x"),
    ],
)
def test_too_few_trials_are_never_a_tie(ours, theirs, verdict):
    assert gain(Estimate.of(ours), Estimate.of(theirs)).text == verdict


def test_a_tie_goes_to_the_smaller_dataset():
    (advice,) = advise(made_up(RATES))
    assert advice.choice.case.format == "hdf5"
    assert [row.case.format for row in advice.ties] == ["lmdb"]


@pytest.mark.parametrize(
    ("sampled", "global_rate", "expected"),
    [(False, 10_100, "global"), (True, 10_100, "block"), (True, 20_000, "global")],
)
def test_a_tie_of_shuffles_goes_to_block_only_on_a_sample(sampled, global_rate, expected):
    results = made_up({("hdf5", "direct"): 10_000})
    results.cases.append(replace(results.cases[0], shuffle="global", trials=trials(global_rate)))
    results.data = replace(results.data, source_count=results.data.count * (1 + sampled))
    assert advise(results)[0].choice.case.shuffle == expected


def test_it_says_when_not_to_convert(cli, tmp_path):
    made_up(RATES | {("folder", "direct"): 8500}).write(tmp_path / "results.json")
    out = cli("report", tmp_path).out
    assert "Do not convert" in out
    assert "fmtbench convert" not in out


def test_flags():
    results = made_up(RATES)
    late = [replace(trial, lateness=0.8) for trial in trials(1000)]
    greedy = [replace(trial, fresh=1000) for trial in trials(1000)]
    for case, these in zip(
        results.cases, (trials(1000, spread=0.3), trials(10**6), late, greedy), strict=False
    ):
        case.trials = these
    flags = [row.flags for row in rows_of(results, results.cases)]
    assert flags[:5] == [["unstable"], ["short"], ["late"], ["readahead"], []]


def test_results_read_back_and_the_figures_follow_from_them(cli, tmp_path):
    made_up(RATES).write(tmp_path / "results.json")
    assert Results.read(tmp_path).cases == made_up(RATES).cases
    result = cli("report", tmp_path / "results.json", "--out", tmp_path)
    assert "9.0x as fast as the folder under torch's DataLoader" in result.out
    assert "(95% interval 8.7x to 9.3x): 9,000 samples/s cold, against 1,000" in result.out
    assert "repaid in 2 epochs" in result.out
    assert "Reuse(4) delivers 36,000 samples/s, but reuse repeats samples" in result.out
    assert "\x1b" not in result.out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data | {"version": 99}, "Upgrade"),
        (lambda data: data | {"cases": [{"format": "x"}]}, "Cannot read"),
        (lambda data: data | {"copies": []}, "Cannot read"),
        (lambda data: data | {"machine": {}}, "Cannot read"),
        (lambda data: data | {"data": data["data"] | {"count": "many"}}, "$.data.count"),
        (lambda data: [], "Cannot read"),
    ],
)
def test_a_damaged_results_file(cli, tmp_path, change, message):
    path = tmp_path / "results.json"
    made_up(RATES).write(path)
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    result = cli("report", path)
    assert result.status == 1
    assert message in result.err


def test_comparing_runs(cli, tmp_path):
    slower = made_up(RATES | {("hdf5", "direct"): 6000})
    slower.machine["cores"] = 4
    for name, results in (("a", made_up(RATES)), ("b", slower)):
        results.write(tmp_path / name)
    worse = cli("report", tmp_path / "a", tmp_path / "b", "--fail-on-regression", "--out", tmp_path)
    assert (worse.status, worse.err) == (1, "Error: 2 cases regressed.\n")
    assert "unlike in: cores (2, 4)" in worse.out
    assert cli("report", tmp_path / "b", tmp_path / "a", "--fail-on-regression").status == 0


@pytest.fixture
def hostile_report(cli, tmp_path):
    made_up(RATES, storage=HOSTILE).write(tmp_path / "results.json")
    return cli("report", tmp_path, "--out", tmp_path).out


def test_names_stay_text(hostile_report, tmp_path):
    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert shown in hostile_report
    assert "\x1b" not in hostile_report
    with open(tmp_path / "results.csv", newline="") as file:
        assert {row["storage"] for row in csv.DictReader(file)} == {f"'{shown}"}
    rendered = MarkdownIt().enable("table").render((tmp_path / "report.md").read_text())
    assert f"<td>{shown.replace('<', '&lt;').replace('>', '&gt;')} (emulated)</td>" in rendered
    assert "<img" not in rendered + (tmp_path / "report.html").read_text()


PROBE = """<script>
const table = [...document.querySelectorAll("table")].find(t => t.rows[0].cells.length > 10);
const column = [...table.rows[0].cells].find(cell => cell.textContent == "fresh/s");
column.click();
document.title = JSON.stringify({
  sorted: [...table.tBodies[0].rows].map(row => +row.cells[column.cellIndex].dataset.value),
  charts: [...document.querySelectorAll("svg")].map(svg => svg.getBoundingClientRect().width),
  overflow: document.documentElement.scrollWidth - innerWidth,
  fetched: performance.getEntriesByType("resource").length,
  decided: document.querySelector("article dd").getBoundingClientRect().bottom < innerHeight,
  first: document.querySelector("h2").textContent,
  dark: getComputedStyle(document.body).backgroundColor != "rgb(255, 255, 255)",
});
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
@pytest.mark.parametrize(("width", "dark"), [(1280, False), (390, True)])
def test_the_page_in_a_browser(hostile_report, tmp_path, width, dark):
    page = tmp_path / "probed.html"
    page.write_text((tmp_path / "report.html").read_text() + PROBE)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        f"--disable-component-update --disable-sync --window-size={width},900 --dump-dom "
        f"--blink-settings=preferredColorScheme={int(not dark)}"
    ).split() + ["--no-sandbox"] * (os.geteuid() == 0)
    arguments = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(arguments, capture_output=True, text=True, timeout=90).stdout
    seen = json.loads(re.search("<title>(.*?)</title>", dom)[1])
    assert [*map(round, seen["sorted"][::2])] == [9100, 9000, 4000, 2000, 1000]
    assert len(seen["charts"]) >= 2
    assert min(seen["charts"]) > 300
    assert (seen["overflow"] <= 0, seen["decided"]) == (True, True)
    assert (seen["fetched"], seen["first"], seen["dark"]) == (0, "What to use", dark)


def test_a_poor_shuffle_is_never_preferred_silently(cli, tmp_path):
    results = made_up(RATES | {("pickle", "direct"): 20_000})
    for case in results.cases[-2:]:
        case.trials = [replace(trial, diversity=0.2) for trial in case.trials]
    results.write(tmp_path / "results.json")
    out = cli("report", tmp_path).out
    assert "Convert to hdf5" in out
    assert "pickle raw with block shuffle reached 20,000 samples/s, but it shuffles poorly" in out


def test_the_advice_weighs_another_encoding_and_projects_to_the_whole(cli, tmp_path):
    results = made_up(RATES)
    results.data = replace(results.data, source_count=1_000_000)
    results.settings["accepts_loss"] = True
    results.copies.append(replace(results.copies[1], encoding="jpeg", bytes_on_disk=2 * 10**7))
    results.extras.append(replace(results.cases[4], encoding="jpeg", trials=trials(30_000)))
    results.write(tmp_path / "results.json")
    out = cli("report", tmp_path).out
    assert "It changes the pixels" in out
    assert "With no loss, the best gain is about 9.0x" in out
    assert "2.0 GB and about 15.0 min to convert on the local disk (projected to all" in out
    assert "--format hdf5 --encoding jpeg" in out
    cli("report", tmp_path, "--out", tmp_path)
    assert "\nhdf5,jpeg,direct," in (tmp_path / "results.csv").read_text()


@pytest.mark.parametrize(
    ("limits", "decode_rate", "cpu_seconds", "bottleneck"),
    [
        ({"bandwidth": 11e6}, None, 1, "bandwidth"),
        ({"iops": 1100}, None, 1, "requests"),
        ({"bandwidth": 1e9}, 1200, 1, "decoding"),
        ({"bandwidth": 1e9}, 9000, 10, "CPU"),
        ({"bandwidth": 1e9}, 9000, 1, "latency"),
    ],
)
def test_the_bottleneck_is_named(limits, decode_rate, cpu_seconds, bottleneck):
    results = made_up(RATES)
    results.storages = [replace(results.storages[0], **limits)]
    case = results.cases[0]
    case.decode_rate = decode_rate
    case.trials = [replace(trial, cpu_seconds=cpu_seconds) for trial in case.trials]
    assert ceilings_of(rows_of(results, [case])[0], results).bottleneck == bottleneck


def test_a_busy_machine_is_named_and_hides_no_bottleneck(cli, tmp_path):
    def shown(queued, others):
        results = made_up({("folder", "library"): 1000})
        results.cases[0].decode_rate = 9000
        # Of the 20 s that two cores have in a trial.
        times = {"cpu_seconds": 5, "queued_seconds": queued, "others_seconds": others}
        for case in results.cases:
            case.trials = [replace(each, executor="process", **times) for each in case.trials]
        results.write(tmp_path / "results.json")
        return cli("report", tmp_path).out

    busy = shown(15, 15)
    assert ("other programs took 75%" in busy, "bottleneck is then the CPU" in busy) == (True, True)
    # Others used cores that it did not want, or its own workers kept each other waiting.
    assert "the wait for each request" in shown(0, 15)
    assert "busy" not in shown(0, 15) + shown(15, 0)
