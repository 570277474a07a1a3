"""The report of `make demo`, and the README's chart from it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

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
    with tempfile.TemporaryDirectory() as out:
        run = ["run", "--transform", "train", "--out", out]
        subprocess.run([sys.executable, "-m", "fmtbench", *run], check=True)
        for name in ("report.html", "report.md", "advice.json"):
            shutil.copy(Path(out, name), REPORTS / "demo")
        draw(Results.read(Path(out))).savefig(REPORTS / "demo/chart.png", dpi=90)
