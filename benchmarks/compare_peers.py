"""fmtbench beside its peers: `make peers`. docs/performance.md has the method."""

import argparse
import json
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import numpy as np
import peer_table
import simplejpeg
import torch
from PIL import Image
from workloads import GENERATED, bare_gather, source

from fmtbench.bench.results.machine import describe_machine
from fmtbench.bench.trial import quality
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import PROFILES
from fmtbench.storage import pagecache

HOME = GENERATED / "peers"
# The environment of each, within --environments, and the workloads that it is given.
UINT8 = ("W1", "W2", "W3", "W4", "R4")
PEERS = {
    "ffcv": ("ffcv", (*UINT8, "W5", "R5")),
    "turboloader": ("turboloader", ("W1f", "W2f", "W4f", "W5f", "R4f", "R5f")),
    "litdata": ("streaming", UINT8),
    "mosaic": ("streaming", UINT8),
    "lance": ("streaming", UINT8),
    "dali": ("dali", UINT8),
}
# These take minutes for a cold case, and are far from the best there.
ONLY_WARM = ("mosaic", "dali")
# For each workload: its images, whether they are stored raw, and what is done to them.
WORK = {
    "W1": ("thumbnails", True, None),
    "W2": ("thumbnails", False, None),
    "W3": ("photographs", False, "resize"),
    "W4": ("photographs", False, "crop"),
    "W5": ("squares", True, "crop"),
    "R4": ("real", False, "crop"),
    "R5": ("real-squares", True, "crop"),
    "shapes": ("shapes", True, "crop"),
}
SCENARIOS = [
    *(f"{workload} warm" for workload in (*PEERS["ffcv"][1], *PEERS["turboloader"][1])),
    "W1 ssd",
    "W1 nfs-1g",
    "W2 nfs-1g",
    "W1 convert",
]
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "PYTHONPATH": f"{Path(__file__).parents[1]}:{Path(__file__).with_name('peers')}",
}


@contextmanager
def served(python, module, log):
    """With no network but loopback, since some of them call out."""
    private = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
    arguments = [*private, "sh", "-c", 'ip link set lo up; exec "$@"', "sh", python]
    arguments += [Path(__file__).with_name("peers") / "serve.py", f"with_{module}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
    with subprocess.Popen(arguments, env=os.environ | QUIET, **pipes) as process:

        def ask(method, **arguments):
            print(json.dumps([method, arguments], default=str), file=process.stdin, flush=True)
            return json.loads(
                process.stdout.readline() or sys.exit(f"{module} failed: see {log.name}")
            )

        yield ask


class Images:
    """A workload's files in one shuffled order, which every contender stores."""

    def __init__(self, workload):
        images, self.raw, geometry = WORK[workload.removesuffix("f")]
        self.work = {"raw": self.raw, "geometry": geometry, "floats": workload.endswith("f")}
        self.name = images + "-raw" * self.raw
        found = sorted(source(images).rglob("*.jpg"))
        self.files = [found[place] for place in np.random.default_rng(0).permutation(len(found))]
        self.classes = np.unique([file.parent.name for file in self.files], return_inverse=True)[1]
        self.folder = HOME / self.name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.listing = HOME / f"{self.name}.txt"
        self.listing.write_text("\n".join(map(str, self.files)))

    def psnr(self, batch, positions):
        """The median, from Pillow's decoding and antialiased bilinear. 99 stands for identical."""
        batch = batch.transpose(0, 2, 3, 1) if batch.shape[1] == 3 else batch
        if self.work["floats"]:
            batch = np.rint((batch * STD + MEAN) * 255)
        errors = []
        for image, position in zip(batch, positions, strict=True):
            exact = Image.open(self.files[position]).resize(
                image.shape[:2], Image.Resampling.BILINEAR
            )
            errors.append(np.mean(np.square(image - np.asarray(exact, float))))
        return min(99, 10 * np.log10(255**2 / max(median(errors), 1e-9)))


@dataclass
class Entry:
    name: str
    # "global" or "partial" for a loader, and empty for anything else.
    shuffle: str
    measure: object
    rates: list = field(default_factory=list)
    facts: dict = field(default_factory=dict)


def convert(ask, images, out, options):
    for stale in (out, out.with_suffix(".done")):
        shutil.rmtree(stale, ignore_errors=True)
    seconds = ask("convert", listing=images.listing, out=out, raw=images.raw, **options)
    out.with_suffix(".done").mkdir()
    return len(images.files) / seconds


def evict(ask, path):
    # Reads that an epoch left under way can land after the first try.
    for _ in range(20):
        ask("unmap", folder=str(path.resolve()))
        if pagecache.evict(pagecache.files_under(path)) < 0.02:
            return
        sleep(0.1)
    sys.exit(f"{path} stays cached")


def loading(name, ask, images, where, root):
    """An entry for each of its orders, with the best of its settings."""
    path, described = root / name.replace(" ", "-"), ask("describe")

    def epoch(order, settings, work=images.work, **options):
        if where == "warm":
            pagecache.load(pagecache.files_under(path))
        else:
            pagecache.load(
                pagecache.files_under(images.folder / path.name) if where != "ssd" else ()
            )
            evict(ask, path)
        return ask("epoch", path=path, work=work, order=order, settings=settings, **options)

    def briefly(order, settings):
        return epoch(order, settings, seconds=0.5)["steady_rate"]

    def psnr(order, settings):
        """Nobody tells where a random crop lay, so the same decoder resizes the whole picture."""
        work = images.work | {"geometry": images.work["geometry"] and "resize"}
        with tempfile.NamedTemporaryFile(suffix=".npy") as first:
            found = epoch(order, settings, work, seconds=1e-9, keep=first.name)
            return images.psnr(np.load(first.name), found["batches"][0])

    def whole(entry, order):
        found = epoch(order, entry.facts["settings"])
        batches = [np.array(batch) for batch in found["batches"]]
        delivered = np.concatenate(batches)
        entry.facts["distinct"] = len(np.unique(delivered)) / len(images.files)
        entry.facts["classes"] = quality.diversity(batches, images.classes)
        entry.facts["neighbours"] = quality.neighbours(batches, len(images.files))
        for fact in ("first_batch_seconds", "batch_cpu_seconds"):
            entry.facts.setdefault(fact, []).append(found[fact])
        return len(delivered) / found["seconds"]

    for order, shuffle in described["orders"].items():
        only_global = len(described["orders"]) > 1 and "several shapes" not in name
        if where == "warm" and shuffle == "partial" and only_global:
            continue
        # The search also leaves compiling and the like out of what is timed.
        settings = max(described["settings"], key=partial(briefly, order))
        entry = Entry(f"{name}, {order}", shuffle, None, facts={"settings": settings})
        if where == "warm":
            entry.facts["psnr"] = psnr(order, settings)
        entry.measure = partial(whole, entry, order)
        yield entry


def bare_decoding(files, shuffled=False):
    """simplejpeg from memory into one buffer, in a process for each core.

    `shuffled` does the least that a loader must: it takes the files from where they lie, in a new
    order, and fills a few batches of shared memory in turn. The function that this gives may be
    told what else to do meanwhile.
    """
    contents = [file.read_bytes() for file in files]
    cores, forking = os.cpu_count(), get_context("fork")
    stored, edges = memoryview(b"".join(contents)), np.cumsum([0, *map(len, contents)]).tolist()

    def decode(barrier, own):
        count = 128 * (5 if shuffled else 1)
        memory = np.frombuffer(mmap.mmap(-1, count * 64 * 64 * 3), np.uint8)
        memory[:] = 0
        targets = [*(memory if shuffled else memory.copy()).reshape(count, 64, 64, 3)]
        order = np.random.default_rng(own).permutation(len(files))[own::cores].tolist()
        spans = [slice(edges[at], edges[at + 1]) for at in order]
        copies = [] if shuffled else [bytes(bytearray(data)) for data in contents[own::cores]]
        barrier.wait()
        for place, data in enumerate(copies or map(stored.__getitem__, spans)):
            simplejpeg.decode_jpeg(data, buffer=targets[place % count])
        barrier.wait()

    def rate(meanwhile=lambda: None):
        barrier = forking.Barrier(cores + 1)
        workers = [forking.Process(target=decode, args=(barrier, n)) for n in range(cores)]
        for worker in workers:
            worker.start()
        barrier.wait()
        start = perf_counter()
        meanwhile()
        barrier.wait()
        seconds = perf_counter() - start
        for worker in workers:
            worker.join()
        return len(contents) / seconds

    return rate


def ceilings(scenario, images, root):
    """What the machine can do with no loader, in samples a second."""
    workload, where = scenario.split()
    files = [*pagecache.files_under(root / "fmtbench-hdf5")]

    def in_sequence():
        """As fio would: 1 MiB at a time, eight deep, past the page cache."""
        places = [(f, at) for f in files for at in range(0, os.path.getsize(f), 1 << 20)]

        def read(share):
            buffers = [mmap.mmap(-1, 1 << 20)]
            handles = {file: os.open(file, os.O_RDONLY | os.O_DIRECT) for file in files}
            for file, at in share:
                os.preadv(handles[file], buffers, at)
            for handle in handles.values():
                os.close(handle)

        start = perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(read, (places[first::8] for first in range(8))))
        return len(images.files) / (perf_counter() - start)

    if scenario == "W1 warm":
        with tempfile.NamedTemporaryFile(dir=HOME) as pixels:
            pixels.writelines(map(Path.read_bytes, map(Path, files)))
            pixels.flush()
            os.fsync(pixels.fileno())
            gather = bare_gather(pixels.name)
        yield Entry("bare gather", "", lambda: max(gather(), gather()))
    if workload == "W2":
        yield Entry("bare decoding", "", decoding := bare_decoding(images.files))
        if where == "warm":
            yield Entry("bare decoding in a shuffled order", "", bare_decoding(images.files, True))
        if where in PROFILES:
            # The emulator takes its share of the cores, however little a loader does.
            yield Entry("bare reading and decoding", "", partial(decoding, in_sequence))
    if where == "ssd":
        yield Entry("reading in sequence", "", in_sequence)


def measured(scenario, contenders, rounds):
    (workload, where), entries = scenario.split(), []
    images = Images(workload)
    given = {
        name: (images, *contender)
        for name, contender in contenders.items()
        if (name not in PEERS or workload in PEERS[name][1])
        and (where == "warm" or name not in ONLY_WARM)
    }
    if workload == "W5":
        shapes = Images("shapes")
        ours = (name for name in contenders if name not in PEERS)
        given |= {f"{name} of several shapes": (shapes, *contenders[name]) for name in ours}
    with ExitStack() as stack:
        mount = None
        if where in PROFILES:
            mount = stack.enter_context(EmulatedDisk(images.folder, PROFILES[where])).path
        for name, (own, ask, options) in given.items():
            out = own.folder / name.replace(" ", "-")
            converting = partial(convert, ask, own, out, options)
            stack.callback(ask, "forget")
            if where == "convert":
                pagecache.load(own.files)
                entries.append(Entry(name, "", converting))
                continue
            if not out.with_suffix(".done").exists():
                converting()
            entries += loading(name, ask, own, where, mount or own.folder)
            size = sum(map(os.path.getsize, pagecache.files_under(out)))
            for entry in (each for each in entries if each.name.startswith(f"{name},")):
                entry.facts["sample_bytes"] = size / len(own.files)
        entries += ceilings(scenario, images, mount or images.folder) if where != "convert" else []
        peers = [entry for entry in entries if entry.name.partition(",")[0] in PEERS]
        for number in range(rounds):
            for entry in entries:
                # A peer at under a third of a like one's rate cannot be the best, and takes long.
                like = [
                    e
                    for e in peers
                    if number and e.shuffle == entry.shuffle and "ffcv" not in e.name
                ]
                if not (entry in like and 3 * entry.rates[0] < max(e.rates[0] for e in like)):
                    entry.rates.append(entry.measure())
    return {e.name: {"shuffle": e.shuffle, "rates": e.rates} | e.facts for e in entries}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environments", type=Path, default=Path(".venvs"))
    parser.add_argument("--out", type=Path, default=Path("reports/peers"))
    parser.add_argument(
        "--only", action="append", choices=SCENARIOS, help="Keeps the rest of --out."
    )
    parser.add_argument("--peer", action="append", choices=PEERS, help="Default: all.")
    given = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)
    given.out.mkdir(parents=True, exist_ok=True)
    file = given.out / "results.json"
    results = {"scenarios": {}, "machines": {}, "versions": {}}
    if given.only and file.exists():
        results = json.loads(file.read_text())
    with ExitStack() as stack, open(HOME / "peers.log", "w") as log:
        ours = stack.enter_context(served(sys.executable, "fmtbench", log))
        # The direct reader reads all formats alike, so one stands for them.
        chosen, contenders = given.peer or PEERS, {"fmtbench hdf5": (ours, {"format": "hdf5"})}
        for name, (environment, _) in ((n, peer) for n, peer in PEERS.items() if n in chosen):
            python = given.environments / environment / "bin/python"
            contenders[name] = (stack.enter_context(served(python, name, log)), {})
        machine = describe_machine(torch.device("cpu"))
        for name in PEERS.keys() & contenders.keys():
            results["versions"][name] = contenders[name][0]("describe")["version"]
        for scenario in given.only or SCENARIOS:
            workload, where = scenario.split()
            # From memory, an epoch of raw images takes about a tenth of a second, and says little.
            raw = WORK[workload.removesuffix("f")][1]
            rounds = {"warm": 25 if raw else 7, "ssd": 5}.get(where, 3)
            results["scenarios"][scenario] = found = measured(scenario, contenders, rounds)
            results["machines"][scenario] = machine | {"fmtbench": version("fmtbench")}
            print(
                scenario,
                {name: round(median(each["rates"])) for name, each in found.items()},
                flush=True,
            )
            file.write_text(json.dumps(results, indent=1) + "\n")
    if {"ffcv", "turboloader"} <= {*chosen}:  # The targets need these.
        (given.out / "report.md").write_text(peer_table.markdown(results))


if __name__ == "__main__":
    main()
