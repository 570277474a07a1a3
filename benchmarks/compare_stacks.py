"""The emulator against real network storage: `make stacks`. It needs root, for a loop device."""

import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from pathlib import Path
from statistics import median

from helpers import wait_until
from publishing import publish
from servers import free_ports, running, sshfs
from workloads import GENERATED, converted, epoch_rate

import fmtbench
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import Profile
from fmtbench.formats import FORMATS
from fmtbench.report.document import Section, Table, Text, number
from fmtbench.report.wording import rate
from fmtbench.storage import pagecache

LATENCY, BANDWIDTH, COUNT, ROUNDS, AGREEMENT = 0.002, 125e6, 8192, 3, 0.25
# The shuffle, the workers and the samples in a trial. Two of the readers can only stream.
WAYS = {
    "block shuffle, no workers": ("block", 0, COUNT),
    "block shuffle, 4 processes": ("block", 4, COUNT),
    "global shuffle, no workers": ("global", 0, 128),
}


def run(*arguments):
    return subprocess.run(
        [*map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout.strip()


@contextmanager
def emulated(data, kind):
    with EmulatedDisk(data, Profile(LATENCY, BANDWIDTH, None, kind)) as disk:
        yield disk.path


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def block_device(data, scratch, stack):
    """An ext4 image behind nbdkit's delay and rate filters."""
    (port,), image, fuse = free_ports(1), scratch / "disk.img", scratch / "nbd"
    fuse.mkdir()
    run("mkfs.ext4", "-q", "-b", 4096, "-d", data, image, "900M")
    shaping = (f"rdelay={LATENCY * 1000:.0f}ms", f"rate={8 * BANDWIDTH:.0f}", "burstiness=0.01")
    serving = f"nbdkit -f -r -i 127.0.0.1 -p {port} -t 64 --filter=delay --filter=rate file"
    stack.enter_context(running(*serving.split(), image, *shaping))
    wait_until(lambda: is_listening(port))
    stack.enter_context(running("nbdfuse", "-r", "-C", 1, fuse / "disk", f"nbd://127.0.0.1:{port}"))
    wait_until((fuse / "disk").exists)
    stack.callback(run, "fusermount3", "-u", "-z", fuse)
    device = run("losetup", "-f", "--show", "-r", "--direct-io=on", fuse / "disk")
    stack.callback(run, "losetup", "-d", device)
    return device, image


@contextmanager
def ext4(device, image, mountpoint):
    pagecache.load([image])
    run("mount", "-o", "ro,noload", device, mountpoint)
    try:
        yield mountpoint
    finally:
        run("umount", mountpoint)


def trial(mount, data, name, shuffle, workers, samples):
    pagecache.load(pagecache.files_under(data / name))
    with mount() as path, fmtbench.open(path / name, "library") as dataset:
        if shuffle == "global" and dataset.traits.streams is not None:
            return None
        settings = {"workers": workers, "executor": "process", "reuse": fmtbench.Reuse(1, 2048)}
        loader = fmtbench.Loader(dataset, shuffle=shuffle, device="cpu", **settings)
        loader.truncate(samples)
        return epoch_rate(loader)


def section(title, rates):
    """`rates` has the emulator's and the real stack's, by way and format."""
    rows, swapped = [], []
    for way in WAYS:
        found = {
            n: [median(each) for each in rates[way, n]] for n in FORMATS if rates[way, n][0][0]
        }
        for name, (ours, theirs) in found.items():
            verdict = "yes" if abs(ours / theirs - 1) <= AGREEMENT else "no"
            rows.append(
                [
                    way,
                    name,
                    number(ours, rate),
                    number(theirs, rate),
                    number(ours / theirs, "{:.2f}"),
                    verdict,
                ]
            )
        for first, second in combinations(found, 2):
            gaps = [a / b for a, b in zip(found[first], found[second], strict=True)]
            if min(gaps) < 1 / 1.1 and max(gaps) > 1.1:
                swapped.append(f"{first} and {second} ({way})")
    header = ["way", "format", "emulator", "real", "ratio", "within 25%"]
    ranking = "Pairs that rank the other way round, where gaps under 10% are ties: "
    ranking += f"{'; '.join(swapped) or 'none'}."
    return Section(title, [Table(header, rows), Text(ranking)])


def main(scratch, stack):
    data, mountpoint = scratch / "data", scratch / "mount"
    mountpoint.mkdir()
    fmtbench.convert(fmtbench.subset(fmtbench.open(converted("W1", "hdf5")), range(COUNT)), data)
    device, image = block_device(data, scratch, stack)
    pairs = {
        "The block kind against nbdkit with ext4": (
            lambda: emulated(data, "block"),
            lambda: ext4(device, image, mountpoint),
        ),
        "The file kind against sshfs": (
            lambda: emulated(data, "file"),
            lambda: sshfs(data, mountpoint, LATENCY, BANDWIDTH),
        ),
    }
    method = (
        f"Samples a second from the five library readers, on {COUNT:,} raw 64x64 images, at "
        f"2 ms and 125 MB/s on loopback. Each trial has a new mount. "
        f"Medians of {ROUNDS} alternating rounds."
    )
    sections = [Section("Method", [Text(method)])]
    for title, mounts in pairs.items():
        rates = {(way, name): ([], []) for way in WAYS for name in FORMATS}
        for _ in range(ROUNDS):
            for (way, name), sides in rates.items():
                for mount, side in zip(mounts, sides, strict=True):
                    side.append(trial(mount, data, name, *WAYS[way]))
                print(title, way, name, *(side[-1] for side in sides), sep=", ", flush=True)
        sections.append(section(title, rates))
    publish("stacks", "The emulator against real storage", "make stacks", sections)


if __name__ == "__main__":
    GENERATED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=GENERATED) as scratch, ExitStack() as stack:
        main(Path(scratch), stack)
