"""Many clients on one storage, emulation over HTTP, and a real network mount."""

import csv
import http.client
import json
import os
import shutil
import subprocess
import sys
import time
from urllib.parse import urlsplit

import psutil
import pytest
from helpers import command, is_gone, our_mounts, wait_until
from servers import SFTP_SERVER, sshfs

import fmtbench
from fmtbench.emulator.disk import EmulatedStore
from fmtbench.emulator.profiles import Profile

QUICK = ("--repeats", 1, "--seconds", 0.01, "--reuse", 1, "--shuffle", "block")
DIRECT = (*QUICK, "--reader", "direct")


def rows_in(out):
    with open(out / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def data(many, tmp_path_factory):
    out = tmp_path_factory.mktemp("clients")
    return fmtbench.convert(many / "photos", out, formats="hdf5", size=32).datasets["hdf5"]


@pytest.mark.mount
def test_clients_share_one_link(cli, data, tmp_path):
    options = ("--storage", "network:bandwidth=3MB/s", "--clients", "1,2", "--batch-size", 32)
    result = cli("run", data, *DIRECT, *options, "--out", tmp_path)
    one, two = rows_in(tmp_path)
    assert (one["clients"], two["clients"], two["status"]) == ("1", "2", "ok")
    assert float(two["fresh_samples_per_s"]) * 32 * 32 * 3 <= 3e6
    assert float(two["slowest_client_per_s"]) <= float(two["fresh_samples_per_s"]) / 1.999
    assert "Projection, not a measurement" in result.out
    assert 'aria-label="Clients on' in (tmp_path / "report.html").read_text()


def as_rank(rank, port):
    """What torchrun sets. Gloo would otherwise listen on the address of the host's name."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    return [f"{name}={value}" for name, value in (place | ranks).items()]


def in_own_network(script, *arguments, **options):
    """torch's store listens on every address, so it gets a network that has only loopback."""
    private = ["unshare", "--net", "sh", "-c"]
    if not shutil.which("ip") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("it needs a network namespace of its own")
    return subprocess.Popen([*private, f"ip link set lo up; {script}", "sh", *arguments], **options)


@pytest.mark.mount
def test_under_torchrun_the_ranks_are_one_benchmark(data, tmp_path):
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 -m fmtbench run"
    arguments = [sys.executable, *launch.split(), data, *DIRECT, "--storage", "network"]
    script = 'GLOO_SOCKET_IFNAME=lo exec "$@"'
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with in_own_network(script, *map(str, arguments), **options) as run:
        out = run.communicate()[0]
    assert (run.returncode, os.listdir(tmp_path)) == (0, ["fmtbench-results"])
    assert (out.count("What to use"), "slowest" in out) == (1, True)
    (case,) = json.loads((tmp_path / "fmtbench-results/results.json").read_text())["cases"]
    assert (case["clients"], len(case["trials"][0]["client_rates"])) == (2, 2)


@pytest.mark.mount
def test_a_rank_that_dies_ends_the_run(data, tmp_path):
    # Without torchrun, which would end the other rank itself.
    ranks = [" ".join(["env", *as_rank(rank, 29500), '"$@"']) for rank in (0, 1)]
    arguments = command(
        "run", data, *DIRECT, "--storage", "network:latency=200ms", "--out", tmp_path
    )
    script = f"{ranks[1]} & echo $!; exec {ranks[0]}"
    with in_own_network(script, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        follower = int(run.stdout.readline())
        wait_until(lambda: (tmp_path / "results.json").exists() and our_mounts(), 45)
        family = psutil.Process(run.pid).children(recursive=True)
        os.kill(follower, 9)
        err = run.communicate(timeout=60)[1].decode()
    assert (run.returncode, "Another rank has died" in err, "Traceback" in err) == (1, True, False)
    wait_until(lambda: all(map(is_gone, family)) and not our_mounts())


def get(url, name, **headers):
    place = urlsplit(url)
    connection = http.client.HTTPConnection(place.netloc)
    connection.request("GET", f"{place.path}/{name}", headers=headers)
    answer = connection.getresponse()
    return answer.status, answer.read(), connection.close()


def test_the_emulated_store_serves_ranges_of_its_folder_alone(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "secret").write_bytes(b"secret")
    (tmp_path / "in" / "a b").write_bytes(content := os.urandom(2_500_000))
    with EmulatedStore(tmp_path / "in", Profile(0.02, None, None, "object")) as store:
        start = time.perf_counter()
        assert get(store.path, "a%20b")[:2] == (200, content)
        assert get(store.path, "a%20b", Range="bytes=5-9")[:2] == (206, content[5:10])
        assert get(store.path, "a%20b", Range="bytes=-4")[:2] == (206, content[-4:])
        assert time.perf_counter() - start >= 0.06
        assert (store.counters().requests, store.counters().bytes) == (3, 2_500_009)
        for url, name in ((store.path, "%2e%2e/secret"), (store.path[:-1], "a%20b")):
            assert get(url, name)[0] == 404


def test_without_fuse_the_network_is_emulated_over_http(photos, tmp_path):
    hidden = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind /dev/null /dev/fuse && exec "$@"',
        "sh",
    ]
    if subprocess.run([*hidden, "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace of its own")
    options = ("--format", "lmdb", "--encoding", "original", "--out", tmp_path)
    storages = ("--storage", "network", "--storage", "network:s3")
    arguments = [*hidden, *command("run", photos, *QUICK, *options, *storages)]
    out = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert "network (emulated over HTTP)" in out
    assert [(row["status"].partition(":")[0], row["over_http"]) for row in rows_in(tmp_path)] == [
        ("ok", "true"),
        ("unsupported", "true"),
        ("ok", "true"),
    ] * 2


@pytest.mark.mount
@pytest.mark.skipif(not (shutil.which("sshfs") and SFTP_SERVER), reason="sshfs is not installed")
def test_a_real_sshfs_mount(cli, converted, tmp_path):
    for name in ("server", "mount"):
        (tmp_path / name).mkdir()
    with sshfs(tmp_path / "server", tmp_path / "mount") as mount:
        options = ("--format", "hdf5,lmdb", "--storage", f"nas={mount}", "--out", tmp_path / "out")
        assert cli("run", converted("raw"), *QUICK, *options).status == 0
    assert [(row["status"], row["emulated"]) for row in rows_in(tmp_path / "out")] == [
        ("ok", "false")
    ] * 4
    assert "fuse.sshfs" in (tmp_path / "out" / "report.md").read_text()
    assert not os.listdir(tmp_path / "server")
