"""The report of compare_peers.py: each target, and then every figure."""

from statistics import median

from fmtbench.emulator.profiles import PROFILES
from fmtbench.report.document import Document, Number, Section, Table, Text, number
from fmtbench.report.markdown import to_markdown
from fmtbench.report.wording import rate

OURS, LINK, ONE_SHAPE = "fmtbench hdf5", "the link", "one shape"
SHAPES, GLOBAL = " of several shapes", "the global shuffle"


def _is_peer(name, entry):
    return not name.startswith("fmtbench") and (entry["shuffle"] or " " not in name)


def _best(entries, wanted):
    rivals = {n: e for n, e in entries.items() if _is_peer(n, e) and wanted(n, e)}
    return max(rivals, key=lambda name: median(rivals[name]["rates"]))


def _targets(scenario, entries):
    """Our entry after the format's name, what to set it against, and the least ratio."""
    scenario = scenario.replace("R", "W")  # Real photographs have the same targets.
    floats = {"W1f warm": 1.2, "W2f warm": 1, "W4f warm": 1.5, "W5f warm": 3}
    if scenario in floats:
        return [(", global", "turboloader, shuffled", floats[scenario])]
    ffcv = _best(entries, lambda name, _: name.startswith("ffcv"))
    best = _best(entries, lambda *_: True)
    fixed = {
        "W1 warm": [(", global", ffcv, 1.3)],
        "W2 warm": [(", global", "bare decoding", 0.95)],
        "W3 warm": [(", global", ffcv, 2)],
        "W4 warm": [(", global", ffcv, 1.75)],
        "W5 warm": [(", global", ffcv, 3)],
        "W1 ssd": [(", global", "ffcv, random", 1.2), (", block", "reading in sequence", 0.8)],
        "W1 convert": [("", best, 2)],
    }
    if f"{OURS}{SHAPES}, block" in entries:
        fixed[scenario] += [
            (f"{SHAPES}, global", ONE_SHAPE, 0.8),
            (f"{SHAPES}, block", GLOBAL, 0.95),
        ]
    if scenario in fixed:
        return fixed[scenario]
    truly = _best(entries, lambda _, entry: entry["shuffle"] == "global")
    targets = [(", global", truly, 1), (", block", best, 1)]
    if scenario.startswith("W1"):
        return [*targets, (", block", LINK, 0.95)]
    return [*targets, (", block", LINK, 0.9), (", block", "bare reading and decoding", 0.9)]


def _ratio(scenario, entries, order, against):
    ours = entries[OURS + order]
    if against == LINK:
        link = PROFILES[scenario.split()[1]].bandwidth / ours["sample_bytes"]
        return median(ours["rates"]) / link
    own = {ONE_SHAPE: f"{OURS}, global", GLOBAL: f"{OURS}{SHAPES}, global"}
    theirs = entries[own.get(against, against)]["rates"]
    return median(a / b for a, b in zip(ours["rates"], theirs, strict=False))


def _verdicts(scenarios):
    for scenario, entries in scenarios.items():
        for order, against, least in _targets(scenario, entries):
            ratio = _ratio(scenario, entries, order, against)
            figures = number(least, "{:g}"), number(ratio, "{:.2f}")
            yield [scenario + order, against, *figures, "missed" if ratio < least else "met"]


def _cells(name, entry):
    rates = entry["rates"]
    return [
        name,
        number(median(rates), rate),
        number(entry.get("psnr"), "{:.0f}"),
        Number(
            min(rates),
            f"{rate(min(rates))} to {rate(max(rates))}" if len(rates) > 1 else "one round",
        ),
        *(
            number(entry.get(key) and max(0, entry[key]), "{:.1%}")
            for key in ("distinct", "classes", "neighbours")
        ),
        *(
            number(1000 * median(entry[key]) if key in entry else None, "{:.2f}")
            for key in ("first_batch_seconds", "batch_cpu_seconds")
        ),
        ", ".join(f"{key}={value}" for key, value in entry.get("settings", {}).items()),
    ]


def markdown(results):
    scenarios = dict(sorted(results["scenarios"].items(), key=lambda pair: "warm" not in pair[0]))
    versions = ", ".join(f"{name} {each}" for name, each in results["versions"].items())
    opening = [
        Text("Made by make peers, with no GPU. Each case names its version and its machine."),
        Text(f"{versions}. nfs-1g is emulated. docs/performance.md has the method."),
    ]
    verdicts = Table(["case", "against", "target", "ratio", "verdict"], [*_verdicts(scenarios)])
    key = Text("fmtbench's rate over the other's, as the median of alternating rounds.")
    sections = [Section("Targets", [key, verdicts])]
    header = [
        "loader",
        "samples/s",
        "PSNR, dB",
        "range",
        "distinct",
        "classes",
        "neighbours kept",
        "first batch, ms",
        "main process's CPU a batch, ms",
        "settings",
    ]
    for scenario, entries in scenarios.items():
        ranked = sorted(entries.items(), key=lambda pair: -median(pair[1]["rates"]))
        where = "fmtbench {fmtbench}, on {cores} cores of {processor}, on {system}.".format(
            **results["machines"][scenario]
        )
        table = Table(header, [_cells(*pair) for pair in ranked])
        sections.append(Section(scenario, [Text(where), table]))
    return to_markdown(Document("fmtbench beside its peers", opening, sections))
