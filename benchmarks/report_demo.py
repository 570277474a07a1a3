"""The README's chart, from the results of `make demo`."""

import subprocess
import sys

from publishing import REPORTS, panels

from fmtbench.bench.results.advice import advise
from fmtbench.bench.results.file import Results
from fmtbench.report.charts import COLOURS
from fmtbench.report.options import shown_rows
from fmtbench.report.wording import rate, storage_name, times, way_name


def draw(results):
    found = advise(results)
    figure, all_axes = panels(len(found), 11, 3.2, sharex=True)
    for advice, axes in zip(found, all_axes, strict=True):
        rows, base = shown_rows(advice), advice.baseline.fresh.median
        colours = {advice.choice: COLOURS[1], advice.baseline: COLOURS[-1]}
        rates = [row.fresh.median for row in rows]
        bars = axes.barh(range(len(rows)), rates, color=[colours.get(r, COLOURS[0]) for r in rows])
        labels = [f"{rate(each)} ({times(each / base)})" for each in rates]
        axes.bar_label(bars, labels, padding=3, size=9)
        names = [
            way_name(row) + ("" if row.lossless else f"\n{row.psnr:.0f} dB PSNR") for row in rows
        ]
        axes.set_yticks(range(len(rows)), names, size=9)
        axes.set(title=f"{storage_name(advice.storage)}, cold", xlabel="training samples a second")
        axes.invert_yaxis()
    axes.set_xlim(0, 1.4 * axes.get_xlim()[1])
    return figure


if __name__ == "__main__":
    out = REPORTS / "demo"
    run = ["run", "--transform", "train", "--out", out, "--overwrite"]
    subprocess.run([sys.executable, "-m", "fmtbench", *run], check=True)
    draw(Results.read(out)).savefig(out / "chart.png", dpi=110)
