"""The report of compare_peers.py: each target, and then every figure."""

from statistics import median

from fmtbench.emulator.profiles import PROFILES
from fmtbench.formats import FORMATS
from fmtbench.report.document import Document, Number, Section, Table, Text, number
from fmtbench.report.markdown import to_markdown
from fmtbench.report.wording import rate


def _is_peer(name, entry):
    return not name.startswith("fmtbench") and (entry["shuffle"] or " " not in name)


def _best(entries, wanted):
    rivals = {n: e for n, e in entries.items() if _is_peer(n, e) and wanted(n, e)}
    return max(rivals, key=lambda name: median(rivals[name]["rates"]))


def _targets(scenario, entries):
    """Our order, the entry to set it against, and the least ratio."""
    ffcv = _best(entries, lambda name, _: name.startswith("ffcv"))
    best = _best(entries, lambda *_: True)
    fixed = {
        "W1 warm": [(", global", ffcv, 1.5), (", global", "bare gather", 0.85)],
        "W2 warm": [(", global", ffcv, 1.2), (", global", "bare decoding", 0.9)],
        "W3 warm": [
            (", global", ffcv, 2),
            (", global", _best(entries, lambda n, _: n != ffcv), 1.4),
        ],
        "W4 warm": [(", global", best, 1.5)],
        "W1 ssd": [(", global", "ffcv, random", 1.2), (", block", "reading in sequence", 0.85)],
        "W1 convert": [("", best, 2)],
    }
    if scenario in fixed:
        return fixed[scenario]
    truly = _best(entries, lambda _, entry: entry["shuffle"] == "global")
    return [(", global", truly, 1), (", block", best, 1), (", block", "the link", 0.95)]


def _ratio(scenario, entries, ours, against):
    if against == "the link":
        theirs = [PROFILES[scenario.split()[1]].bandwidth / ours["sample_bytes"]] * len(
            ours["rates"]
        )
    else:
        theirs = entries[against]["rates"]
    if (
        against == "reading in sequence"
    ):  # It is of the HDF5 files, and other formats have more bytes.
        theirs = [
            r * entries["fmtbench hdf5, block"]["sample_bytes"] / ours["sample_bytes"]
            for r in theirs
        ]
    return median(a / b for a, b in zip(ours["rates"], theirs, strict=False))


def _verdicts(scenarios):
    for scenario, entries in scenarios.items():
        for order, against, least in _targets(scenario, entries):
            ours = [entries[f"fmtbench {name}{order}"] for name in FORMATS]
            ratios = [_ratio(scenario, entries, each, against) for each in ours]
            missed = sum(ratio < least for ratio in ratios)
            verdict = f"missed in {missed}" if missed else "met"
            yield [
                scenario + order,
                against,
                number(least, "{:g}"),
                *(number(r, "{:.2f}") for r in ratios),
                verdict,
            ]


def _cells(name, entry):
    rates = entry["rates"]
    return [
        name,
        number(median(rates), rate),
        Number(
            min(rates),
            f"{rate(min(rates))} to {rate(max(rates))}" if len(rates) > 1 else "one round",
        ),
        *(
            number(entry.get(key) and max(0, entry[key]), "{:.1%}")
            for key in ("distinct", "classes", "neighbours")
        ),
        number(entry.get("psnr"), "{:.0f}"),
        ", ".join(f"{key}={value}" for key, value in entry.get("settings", {}).items()),
    ]


def markdown(results):
    machine, scenarios = results["machine"], results["scenarios"]
    versions = ", ".join(f"{name} {each}" for name, each in results["versions"].items())
    opening = [
        Text(
            f"Made by make peers on {machine['cores']} cores of {machine['processor']}, "
            f"with no GPU, on {machine['system']}."
        ),
        Text(
            f"{versions}. nfs-1g and ebs-gp3 are emulated. "
            "docs/performance.md has the method and the misses."
        ),
    ]
    verdicts = Table(["case", "against", "target", *FORMATS, "verdict"], [*_verdicts(scenarios)])
    key = Text("fmtbench's rate over the other's, as the median over alternating rounds.")
    sections = [Section("Targets", [key, verdicts])]
    header = [
        "loader",
        "samples/s",
        "range",
        "distinct",
        "classes",
        "neighbours kept",
        "PSNR, dB",
        "settings",
    ]
    for scenario, entries in scenarios.items():
        ranked = sorted(entries.items(), key=lambda pair: -median(pair[1]["rates"]))
        sections.append(Section(scenario, [Table(header, [_cells(*pair) for pair in ranked])]))
    return to_markdown(Document("fmtbench beside its peers", opening, sections))
