"""The advice and the choice of trials, on made-up rates."""

import ast
import json
import os
import random
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_report import made_up, trials

from fmtbench.bench.data.plan import plan_copies
from fmtbench.bench.job.job import Job
from fmtbench.bench.results.advice import advise
from fmtbench.bench.results.file import (
    NOT_RUN,
    CaseResult,
    Fidelity,
    JobInfo,
    Results,
    StepTime,
    Utilisation,
    Variant,
    VariantInfo,
)
from fmtbench.bench.schedule.cases import plan_cases
from fmtbench.bench.schedule.leaders import undecided
from fmtbench.bench.schedule.scheduler import Scheduler
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.formats import FORMATS
from fmtbench.report.content import report_of
from fmtbench.report.html import to_html
from fmtbench.report.markdown import to_markdown
from fmtbench.report.recipe import to_json

FOLDER = {("folder", "library"): 300, ("folder", "direct"): 600}


def simulated(rates, noise, seed, seconds=60, **limits):
    """A run in which a trial gives a case's true rate, with noise."""
    results, rng = made_up(rates), random.Random(seed)
    results.settings["seconds"] = seconds
    for case in results.cases:
        case.trials, case.status = [], NOT_RUN

    class Simulation(Scheduler):
        def _next_trial(self, case, result):
            rate = rates[result.format, result.reader] * rng.lognormvariate(0, noise)
            return trials(rate, result.reuse)[1]

    scheduler = Simulation(RunSettings(adaptive=True), Job(), None, None, {}, Path(), **limits)
    cases = [(SimpleNamespace(), case) for case in results.cases]
    scheduler.run(cases, lambda *_: None, lambda: None, lambda: undecided(results, 3))
    return results


def test_formats_that_tie_give_the_same_advice_and_the_losers_one_trial():
    rates = FOLDER | {(n, r): s for n in FORMATS for r, s in (("direct", 2000), ("library", 600))}
    runs = [simulated(rates, 0.1, seed) for seed in range(40)]
    assert Counter(advise(run)[0].choice.case.format for run in runs)["hdf5"] >= 37
    for run in runs:
        (advice,) = advise(run)
        assert (5 <= advice.choice.fresh.count <= 10, advice.baseline.fresh.count) == (True, 5)
        lost = [
            c for c in run.cases if c.reuse > 1 or (c.reader == "library" and c.format in FORMATS)
        ]
        assert {len(case.trials) for case in lost} == {1}


def test_a_case_with_long_trials_gets_fewer():
    # A trial has 10,000 samples, so the baseline's take 33 s and the others' 5.
    (advice,) = advise(simulated(FOLDER | {("hdf5", "direct"): 2000}, 0.01, 0, seconds=5))
    assert (advice.choice.fresh.count, advice.baseline.fresh.count) == (5, 3)


def test_a_run_that_is_past_its_estimate_gives_up_a_close_contest():
    rates = FOLDER | {(name, "direct"): 2000 for name in FORMATS}
    run = simulated(rates, 0.1, 0, expected_end=0)
    assert (max(len(case.trials) for case in run.cases), advise(run)[0].complete) == (3, True)


def test_a_format_that_is_really_faster_beats_the_preference():
    rates = FOLDER | {(name, "direct"): 2500 if name == "zarr" else 2000 for name in FORMATS}
    assert {advise(simulated(rates, 0.04, seed))[0].choice.case.format for seed in range(20)} == {
        "zarr"
    }


def test_a_noisy_shuffle_at_half_the_speed_is_not_advised():
    results = made_up({("hdf5", "direct"): 1810})
    results.cases[0].trials = trials(1810, spread=0.4)
    results.extras.append(replace(results.cases[0], shuffle="global", trials=trials(3390, 1, 0.4)))
    results.data = replace(results.data, source_count=10**6)
    assert advise(results)[0].choice.case.shuffle == "global"


def with_variants(*variants, accepts_loss=True):
    """Each is a size, a rate and a PSNR."""
    results = made_up(FOLDER | {("hdf5", "direct"): 700})
    results.job = JobInfo("aug.py:mine", lines={"transform": "transform = 0"}, takes_images=True)
    results.settings |= {"min_psnr": 30, "fit": "shorter", "accepts_loss": accepts_loss}
    results.data = replace(results.data, size=None)
    steps = [StepTime("Crop", 0.0002, True), StepTime("Blur", 0.0007, False)]
    for size, rate, psnr in variants:
        variant = Variant("jpeg", size, 75)
        results.copies.append(replace(results.copies[1], **variant._asdict()))
        results.extras.append(replace(results.cases[4], **variant._asdict(), trials=trials(rate)))
        results.variants.append(VariantInfo(variant, Fidelity(psnr, psnr - 5, "AA=="), steps))
    return results


def reported(cli, results, out):
    results.write(out / "results.json")
    return cli("report", out).out, json.loads(to_json(Results.read(out)))["ssd"]


def test_the_fastest_size_that_is_faithful_enough(cli, tmp_path):
    results = with_variants(("160", 3000, 27), ("256", 2000, 35))
    text, advice = reported(cli, results, tmp_path)
    assert advice["with_loss"]["convert"] == advice["convert"]
    assert "With no loss, the best gain is about 2.3x" in text
    flags = "--format hdf5 --encoding jpeg --quality 75 --size 256 --fit shorter"
    assert (advice["convert"], advice["speedup"]) == (flags.split(), pytest.approx(2000 / 300))
    assert "35.0 dB PSNR, and 30.0 in the worst crop" in text
    assert "reached 3,000 samples/s, but its PSNR is 27.0 dB, and --min-psnr asks for 30" in text
    assert "the transform. Its slowest step is Blur, at 0.70 of its 0.90 ms" in text
    assert to_html(report_of(results)).count('src="data:image/png;base64,AA=="') == 2


def test_a_loss_is_only_offered_unless_the_user_accepted_one(cli, tmp_path):
    results = with_variants(("160", 3000, 27), ("256", 2000, 35), accepts_loss=False)
    text, advice = reported(cli, results, tmp_path)
    offer = advice.pop("with_loss")
    assert offer.keys() == advice.keys()
    assert (advice["lossless"], advice["psnr"], advice["complete"]) == (True, None, True)
    assert "--size" not in advice["convert"]
    assert (offer["lossless"], offer["psnr"], "256" in offer["convert"]) == (False, 35, True)
    assert [advice["speedup"], offer["speedup"]] == pytest.approx([700 / 300, 2000 / 300])
    first, second = text.partition("What to use")[2].split("Offer, if the pixels may change")
    assert "The pixels do not change" in first
    assert all(
        words in second for words in ("6.7x as fast", "2.9x as fast as the advice", "35.0 dB PSNR")
    )
    assert "fmtbench convert photos smaller --format hdf5 --encoding jpeg" in text


@pytest.mark.parametrize(
    ("stored", "lossless"),
    [({}, True), ({"min_psnr": 33}, False), ({"size": "256"}, False), ({"qualities": [75]}, False)],
)
def test_earlier_results_accept_a_loss_by_the_flags_that_they_had(stored, lossless):
    results = with_variants(("256", 2000, 35))
    del results.settings["accepts_loss"]
    results.settings |= stored
    assert advise(results)[0].choice.lossless == lossless


@pytest.mark.parametrize("status", [NOT_RUN, "crashed: its process ended"])
@pytest.mark.parametrize("measured", [0, 1, 2, 3])
def test_too_little_is_never_taken_for_advice(cli, tmp_path, status, measured):
    results = with_variants(("256", 2000, 35))
    for case in sorted(results.all_cases, key=lambda case: case.reuse)[measured:]:
        case.status, case.trials = status, []
    text, advice = reported(cli, results, tmp_path)
    assert "Too little was measured to advise" in text
    assert not any(words in text for words in ("Do not convert", "Convert to", "make_loader"))
    assert (advice["complete"], advice["speedup"] is None) == (False, measured < 2)


def test_advice_from_what_decides_says_that_the_rest_is_missing(cli, tmp_path):
    results = made_up(FOLDER | {("hdf5", "direct"): 2000, ("lmdb", "direct"): 1})
    for case in results.cases[-2:]:
        case.status, case.trials = NOT_RUN, []
    text, advice = reported(cli, results, tmp_path)
    assert ("Convert to hdf5" in text, "another choice may be faster" in text) == (True, True)
    assert advice["complete"] is False


def test_no_best_lossless_gain_is_stated_where_no_such_conversion_ran(cli, tmp_path):
    results = with_variants(("256", 2000, 35))
    del results.cases[4:]
    assert "With no loss" not in reported(cli, results, tmp_path)[0]


def test_a_short_run_measures_what_decides_on_every_storage_and_repeats_it():
    settings = RunSettings(transform="train", adaptive=True, budget=90).settled(True)
    copies, order = plan_copies(settings, ("256", None), "jpeg"), []
    cases = plan_cases(settings, [Storage("ssd"), Storage("network")], copies)
    cases = [(case, CaseResult(**case.describe())) for case in cases]

    class Simulation(Scheduler):
        def _next_trial(self, case, result):
            order.append(result)
            return trials(1000)[1]

    scheduler = Simulation(settings, Job(), None, None, {}, Path())
    scheduler.run(cases, lambda *_: None, lambda: None, lambda: order[:1] * (len(order) < 20))
    deciding = [("folder", "original", "library"), ("folder", "original", "direct")]
    deciding += [("hdf5", encoding, "direct") for encoding in ("original", "jpeg", "raw")]
    assert [(c.storage, c.format, c.encoding, c.reader, c.reuse) for c in order[:10]] == [
        (storage, *way, 1) for storage in ("ssd", "network") for way in deciding
    ]
    assert order[10] is order[11] is order[0]
    assert [case.reuse for case in order] == sorted(case.reuse for case in order)


@pytest.mark.parametrize("source", ["-photos", "a\tb", "it's $HOME!\n\x1b%s\\n\udcff.", "data/x"])
def test_the_pasted_command_and_code_name_the_very_source(tmp_path, source):
    results = made_up(FOLDER | {("hdf5", "direct"): 2000})
    results.settings |= {"source": source, "source_options": {"masks": f"-{source}"}}
    pasted = to_markdown(report_of(results)).split("```sh\n")[1].split("\n```")[0]
    script = f"fmtbench() {{ printf '%s\\0' \"$@\"; }}; {pasted}"
    words = os.fsdecode(subprocess.check_output(["sh", "-c", script])).split("\0")
    assert (Path(words[1]), words[1][0] != "-", words[-2]) == (Path(source), True, f"-{source}")
    assert words[2] not in Path(source).parts
    results = made_up(FOLDER)
    results.settings["source"] = source
    code = to_markdown(report_of(results)).split("```python\n")[1].split("\n```")[0]
    assert ast.parse(code).body[-1].value.args[0].value == source


def test_a_loss_must_gain_more_than_a_copy(cli, tmp_path):
    results = with_variants(("256", 1150, 35))
    results.cases[2].trials = trials(1000)
    assert reported(cli, results, tmp_path)[1]["convert"] is None


def test_the_reason_not_to_convert_gives_the_gain_that_was_weighed():
    """The fastest would have been enough, but a preferred one is within a tenth of it."""
    results = made_up(FOLDER | {("zarr", "direct"): 700, ("hdf5", "direct"): 657})
    text = to_markdown(report_of(results))
    assert "Do not convert" in text and "9% faster, and a second copy should gain 10%" in text


@pytest.mark.parametrize(
    ("busy", "rate", "words", "speedup"),
    [
        (0.39, 39, "Your step waits for data 61% of the time; with this, 4%", 2000 / 300),
        (0.95, 48, "Training runs 2.0x as fast", 2000 / 300),
        (0.95, 95, "Loading is not your bottleneck: change nothing", 1),
    ],
)
def test_a_step_that_never_waits_needs_no_change(cli, tmp_path, busy, rate, words, speedup):
    results = with_variants(("256", 2000, 35))
    results.job.step = "aug.py:step"
    results.feeding = [
        Utilisation("ssd", "folder", "original", "library", 1, busy, rate=rate),
        Utilisation("ssd", "hdf5", "jpeg", "direct", 1, 0.96, "256", 75, 96),
    ]
    text, advice = reported(cli, results, tmp_path)
    assert words in text
    assert (advice["speedup"], advice["convert"] is None) == (pytest.approx(speedup), speedup == 1)
    compile(advice["code"], "advice", "exec")


def test_somebodys_advice_file_is_kept(cli, tmp_path):
    made_up(FOLDER).write(tmp_path / "results.json")
    (tmp_path / "advice.json").write_text("{}")
    assert "did not write it" in cli("report", tmp_path, "--out", tmp_path).err
    assert (tmp_path / "advice.json").read_text() == "{}"
