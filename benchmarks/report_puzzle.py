"""Why pickle batches were 10 times faster on one disk and 4 times slower on another."""

import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from others import python2_pickle
from PIL import Image
from publishing import publish
from workloads import GENERATED, source

from fmtbench.bench.results.advice import advise
from fmtbench.bench.results.file import Results
from fmtbench.bench.results.summary import rows_of
from fmtbench.core.units import show_bytes
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import PROFILES
from fmtbench.report.document import Section, Table, Text, number
from fmtbench.report.wording import copy_name, rate, times
from fmtbench.storage import pagecache

BATCH, ROUNDS = 128, 5
PICKLES = {
    "protocol 0, as Python 2 wrote it": lambda batch: python2_pickle(batch, 0),
    "protocol 0, as Python 3 writes it": lambda batch: pickle.dumps(batch, 0),
    "protocol 5": lambda batch: pickle.dumps(batch, 5),
}
LOOSE, DISKS = "loose JPEG files", ("slow-cloud", "SSD, cold", "SSD, cached")
RUN = (
    "--size 64 --storage network:slow-cloud --format pickle --reader direct --reuse 1 --limit 10240"
)
PYTHON_2 = Path(__file__).parents[1] / ".venvs/python2/bin/python"
IN_PYTHON_2 = """
import cPickle, glob, json, pickle, sys, timeit, numpy
from PIL import Image

def loose():
    return [[numpy.array(Image.open(file)), [0]] for file in glob.glob(sys.argv[1] + "/*")]

with open(sys.argv[2], "wb") as file:
    pickle.dump(loose(), file)
ways = [loose] + [lambda m=m: m.load(open(sys.argv[2], "rb")) for m in (pickle, cPickle)]
print(json.dumps([[timeit.timeit(way, number=1) for way in ways] for _ in range(15)]))
"""


def under_python_2(folder):
    arguments = [PYTHON_2, "-c", IN_PYTHON_2, folder / LOOSE, folder / "python2.pkl"]
    rounds = np.array(json.loads(subprocess.check_output(arguments)))
    names = (LOOSE, "protocol 0, by pickle", "protocol 0, by cPickle")
    rows = [
        [name, number(1000 * median(each), "{:.1f} ms"), number(median(rounds[:, 0] / each), times)]
        for name, each in zip(names, rounds.T, strict=True)
    ]
    text = "The same batch from the page cache, with real Python 2.7, over 15 alternating rounds."
    return Section("Under Python 2", [Text(text), Table(["stored as", "time", "gain"], rows)])


def write(folder):
    files = sorted(source("thumbnails").glob("*/*"))[:BATCH]
    (folder / LOOSE).mkdir()
    for file in files:
        shutil.copy(file, folder / LOOSE)
    batch = [[np.array(Image.open(file)), [number]] for number, file in enumerate(files)]
    for name, dumps in PICKLES.items():
        (folder / name).mkdir()
        (folder / name / "0.pkl").write_bytes(dumps(batch))


def seconds_for(folder, name, disk):
    """One batch, with a plain loop on one thread."""
    files = sorted(pagecache.files_under(folder / name))
    (pagecache.evict if disk == "SSD, cold" else pagecache.load)(files)
    with EmulatedDisk(folder, PROFILES[disk]) if disk in PROFILES else nullcontext() as mount:
        paths = [(mount.path if mount else folder) / name / Path(file).name for file in files]
        start = perf_counter()
        if name == LOOSE:
            images = [np.asarray(Image.open(path)) for path in paths]
        else:
            with open(paths[0], "rb") as file:
                images = [image for image, _ in pickle.load(file, encoding="bytes")]
        assert np.stack(images).shape == (BATCH, 64, 64, 3)
        return perf_counter() - start


def main(folder):
    write(folder)
    cases = [(name, disk) for name in (LOOSE, *PICKLES) for disk in DISKS]
    rounds = [{case: seconds_for(folder, *case) for case in cases} for _ in range(ROUNDS)]
    seconds = {case: median(each[case] for each in rounds) for case in cases}

    def cell(name, disk):
        gain = median(each[LOOSE, disk] / each[name, disk] for each in rounds)
        return f"{1000 * seconds[name, disk]:,.1f} ms" + f" ({times(gain)})" * (name != LOOSE)

    sizes = {n: sum(f.stat().st_size for f in (folder / n).iterdir()) for n in (LOOSE, *PICKLES)}
    halves = [[name, show_bytes(sizes[name]), *(cell(name, d) for d in DISKS)] for name in sizes]
    run = [sys.executable, "-m", "fmtbench", "run", source("thumbnails"), *RUN.split()]
    subprocess.run([*run, "--out", folder / "run"], check=True, stdout=subprocess.DEVNULL)
    results, one_at_a_time = Results.read(folder / "run"), BATCH / seconds[LOOSE, "slow-cloud"]
    chosen = advise(results)[0].choice.case
    reached = [
        [
            f"{copy_name(row)}, {row.case.reader}, {row.case.shuffle}"
            + " (advised)" * (row.case is chosen),
            number(row.fresh.median, rate),
            number(row.fresh.median / one_at_a_time, times),
        ]
        for row in sorted(
            rows_of(results, results.cases + results.extras), key=lambda r: -r.fresh.median
        )
    ]
    claim = (
        "One report (cnblogs.com/zhengmeisong/p/9903539.html) has 128 loose 64x64 images take 1.9 "
        "to 3.2 s on a cloud disk and 0.05 s on a laptop's SSD, and a protocol-0 pickle of them "
        "0.2 s on both. The emulated profile slow-cloud was fitted to the first half of that, so "
        "agreeing with it is no evidence. Below are the times for one batch on one thread, as "
        f"medians of {ROUNDS} alternating rounds, with the gain over loose files in brackets."
    )
    advice = (
        f"From fmtbench run on the same generated images with {RUN}. Loose files read one at a "
        f"time give {rate(one_at_a_time)} samples/s there."
    )
    sections = [
        Section("Both halves", [Text(claim), Table(["stored as", "size", *DISKS], halves)]),
        under_python_2(folder),
        Section(
            "What the advice reaches",
            [Text(advice), Table(["case", "samples/s", "against one at a time"], reached)],
        ),
    ]
    publish("puzzle", "The pickle puzzle", "make report-puzzle", sections)


if __name__ == "__main__":
    source("thumbnails")
    with tempfile.TemporaryDirectory(dir=GENERATED) as scratch:
        main(Path(scratch))
