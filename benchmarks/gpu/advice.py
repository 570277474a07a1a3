"""A short `fmtbench run` with this device, which also puts its trials on a GPU."""

import json
import subprocess
import sys

from gpu import feeds

# Cached, as the other parts are, and without the cases that no advice is about.
_RUN = (
    "--transform train --storage ssd --page-cache warm --format hdf5 --reader direct --reuse 1 "
    "--shuffle global --repeats 1"
)


def advice_in(folder):
    return json.loads((folder / "advice.json").read_text())["ssd"]


def rows(device, work):
    seconds = "1" if device.type == "cuda" else "0.1"
    run = [feeds.folder(), *_RUN.split(), "--seconds", seconds]
    run += ["--device", str(device), "--out", work / "advice"]
    ended = subprocess.run([sys.executable, "-m", "fmtbench", "run", *run])
    if not (work / "advice" / "advice.json").exists():
        sys.exit("The run gave no advice. Its own output, above, says why.")
    advice = advice_in(work / "advice")
    yield {
        "convert with": " ".join(advice["convert"] or ["nothing: keep the folder"]),
        "samples a second": advice["samples_per_s"],
        "from the folder under torch": advice["baseline_samples_per_s"] or "",
    }
    if ended.returncode:
        yield {"failure": "Some of its cases failed. Its own output says which."}
