"""The README's chart, from the results of a bare `fmtbench run`."""

import subprocess
import sys

import numpy as np
from publishing import REPORTS, panels

from fmtbench.bench.results.file import Results
from fmtbench.bench.results.summary import groups_of
from fmtbench.report.charts import COLOURS
from fmtbench.report.wording import by_copy, rate, storage_name

WAYS = {
    ("library", 1): "the format's library",
    ("direct", 1): "direct reader",
    ("direct", 4): "direct reader, each sample reused 4 times",
}


def draw(results):
    groups = [group for group in groups_of(results) if group.rows]
    figure, all_axes = panels(len(groups), 9, 4.2, sharey=True)
    for group, axes in zip(groups, all_axes, strict=True):
        table = by_copy(group)
        for place, (way, label) in enumerate(WAYS.items()):
            rates = [rows[way].delivered.median for rows in table.values()]
            places = np.arange(len(table)) + 0.27 * (place - 1)
            bars = axes.barh(places, rates, 0.27, color=COLOURS[place], label=label)
            axes.bar_label(bars, [*map(rate, rates)], padding=2, size=8)
        axes.set_yticks(range(len(table)), table)
        axes.set(title=f"{storage_name(group.storage)}, cold", xlabel="samples delivered a second")
        axes.set(ylim=(len(table) - 0.5, -0.5), xlim=(0, 1.12 * axes.get_xlim()[1]))
        axes.xaxis.set_major_formatter(lambda value, _: f"{value / 1000:g}k")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure


if __name__ == "__main__":
    out = REPORTS / "demo"
    subprocess.run(
        [sys.executable, "-m", "fmtbench", "run", "--out", out, "--overwrite"], check=True
    )
    draw(Results.read(out)).savefig(out / "chart.png", dpi=110)
