"""Against a real SeaweedFS, directly and through a relay that injects faults."""

import csv
import itertools
import os
import subprocess
import sys
import time
import traceback
import uuid
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import command, forking, make_photos, run_python, snapshot
from rivals import Scene
from servers import KEY, SECRET, WEED, FaultyRelay, running, s3_environment, seaweedfs

import fmtbench
from fmtbench.conversion import uploading
from fmtbench.conversion.verify import damage_in
from fmtbench.core.urls import Url
from fmtbench.formats import EVERY_FORMAT
from fmtbench.loading.order.mixing import well_mixed
from fmtbench.loading.order.planner import Planner
from fmtbench.storage import engine
from fmtbench.storage.bucket import Bucket

pytestmark = pytest.mark.skipif(not WEED, reason="SeaweedFS (weed) is not installed")


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("weed")) as port, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3_environment(port).items():
            patch.setenv(name, value)
        yield port


@pytest.fixture
def url(port):
    return Url(f"s3://data/{uuid.uuid4().hex}")


@pytest.fixture(scope="module")
def uploaded(port, photos):
    fmtbench.convert(photos, "s3://data/all", formats=EVERY_FORMAT, encoding="raw", shards=3)
    return Url("s3://data/all")


@pytest.fixture
def relay(port, monkeypatch):
    quick = {"init_backoff": timedelta(seconds=0.001), "max_backoff": timedelta(seconds=0.01)}
    monkeypatch.setitem(engine.RETRIES, "backoff", quick | {"base": 2})
    monkeypatch.setattr(engine, "PATIENCE", 0.1)
    with FaultyRelay(port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_port}")
        yield relay
        relay.shutdown()


def epoch(dataset, **settings):
    settings = {"batch_size": 16, "shuffle": False, "device": "cpu"} | settings
    return list(fmtbench.Loader(dataset, **settings))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_discreet(text):
    assert not any(secret in text for secret in (KEY, SECRET, "127.0.0.1")), text


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format_reads_as_it_does_from_a_disk(uploaded, converted, name):
    local = fmtbench.open(converted("raw") / name)
    dataset = fmtbench.open(uploaded / name)
    assert (dataset.fingerprint, dataset.keys) == (local.fingerprint, local.keys)
    assert_same(epoch(dataset, shuffle="global"), epoch(local, shuffle="global"))
    # A bucket's blocks are its own, so only the order may differ.
    [stored], [mixed] = epoch(local, batch_size=61), epoch(dataset, batch_size=61, shuffle="block")
    assert_same({field: rows[mixed["index"].argsort()] for field, rows in mixed.items()}, stored)
    if name in ("hdf5", "pickle", "webdataset", "zarr", "parquet"):
        assert_same(epoch(fmtbench.open(uploaded / name, "library")), epoch(local))
    else:
        with pytest.raises(fmtbench.UnsupportedError, match="cannot read from a bucket"):
            fmtbench.open(uploaded / name, "library")


def test_plain_http_inspect_verify_and_converting_back(cli, uploaded, converted, port, tmp_path):
    expected = epoch(fmtbench.open(converted("raw") / "hdf5"))
    assert_same(epoch(fmtbench.open(f"http://127.0.0.1:{port}/data/all/hdf5")), expected)
    assert "61 samples" in cli("inspect", uploaded / "lmdb").out
    assert cli("verify", uploaded / "zarr").out.endswith(": ok\n")
    assert (
        cli("convert", uploaded / "lmdb", tmp_path, "--format", "hdf5", "--keep-order").status == 0
    )
    assert_same(epoch(fmtbench.open(tmp_path / "hdf5")), expected)
    assert "such as s3://data/all/hdf5" in cli("inspect", uploaded).err
    assert_discreet(Bucket(uploaded / "hdf5").read("fmtbench.json").decode())


def test_forks_work_until_the_parent_has_read_and_never_hang(uploaded):
    code = """if True:
        import sys, torch, fmtbench
        dataset = fmtbench.open(sys.argv[1])
        def forked():
            return len(list(torch.utils.data.DataLoader(dataset, batch_size=32, num_workers=1)))
        loader = fmtbench.Loader(dataset, transform=lambda sample, rng: sample, workers=1)
        print(forked(), len(list(loader)), loader.executor)
        dataset[0]
        print(len(list(loader)), loader.executor)
        try:
            forked()
        except fmtbench.StorageError as error:
            print("spawn" in str(error))
    """
    assert run_python(forking(code), uploaded / "hdf5") == "2 1 process\n1 thread\nTrue\n"


def test_a_program_that_uses_obstore_itself(uploaded):
    code = """if True:
        import sys, fmtbench, obstore.store
        store = obstore.store.from_url(sys.argv[1], client_options={"allow_http": True})
        store.get("fmtbench.json")
        print(len(fmtbench.open(sys.argv[1])))
    """
    assert run_python(code, uploaded / "hdf5") == "61\n"


def test_the_manifest_goes_last_and_neighbours_share_a_request(relay, url, photos):
    fmtbench.convert(photos, url, formats="hdf5", encoding="raw", shards=2)
    paths = (path for method, path, _ in relay.requests if method == "PUT")
    puts = [path.rpartition("/")[2] for path in paths if ".fmtbench-partial" not in path]
    assert puts[-2:] == ["fmtbench-index.npz", "fmtbench.json"]
    assert sorted(Bucket(url).listing()) == sorted(f"hdf5/{name}" for name in puts)
    dataset = fmtbench.open(url / "hdf5")
    relay.requests.clear()
    epoch(dataset, batch_size=61)
    assert len(relay.requests) == 2


def test_block_shuffle_takes_long_runs_from_a_bucket(uploaded, converted, url, photos):
    def runs(place, files=None):
        """The lengths of the requests for 1 GiB of samples, with room for a quarter of them."""
        traits = fmtbench.open(place / "hdf5").traits
        traits = replace(traits, stored_bytes=1 << 16, files=files, order=None)
        ring = fmtbench.Reuse(1, 1 << 12)
        fetch = Planner(1 << 14, traits, shuffle="block", batch_size=16, reuse=ring).plan(0).fetch
        assert sorted(fetch.indices) == list(range(1 << 14))
        return Counter(np.diff(fetch.cuts, append=1 << 14).tolist())

    assert runs(converted("raw")) == {16: 1024}
    assert runs(uploaded) == {341: 48, 16: 1}
    assert fmtbench.open(uploaded / "hdf5").traits.files.tolist() == [0, 21, 41, 61]
    assert runs(uploaded, np.arange(33) * 512) == {256: 64}
    # Sorted classes need more blocks in the ring to mix.
    fmtbench.convert(photos, url, formats="hdf5", keep_order=True)
    assert runs(url) == {128: 128}


def test_the_usual_ring_leaves_a_buckets_blocks_long(uploaded):
    dataset = fmtbench.open(uploaded / "hdf5")
    traits = replace(dataset.traits, stored_bytes=12_288, files=np.arange(11) * 4000)
    usual = Planner(40_000, traits, shuffle="block", reuse=fmtbench.Reuse(1), held_bytes=12_288)
    assert well_mixed(usual, dataset).block == usual.block > 1000


def test_a_batch_from_a_bucket_is_the_callers_to_change(uploaded):
    dataset = fmtbench.open(uploaded / "hdf5")
    expected = epoch(dataset)
    for batch in epoch(dataset):
        assert batch["image"].numpy().flags.writeable
        batch["image"].zero_()
    assert_same(epoch(dataset), expected)


def test_overwriting_keeps_the_earlier_dataset_whole_until_the_end(cli, url, tmp_path):
    photos = make_photos(tmp_path / "photos", 9)
    arguments = ("convert", photos, url, "--format", "zarr", "--shards", 3, "--keep-order")
    assert cli(*arguments).status == 0
    first, before = fmtbench.open(url / "zarr"), Bucket(url / "zarr").listing()
    assert "--overwrite" in cli(*arguments).err
    (photos / "cat" / "z.jpg").write_text("not an image")
    assert "z.jpg" in cli(*arguments, "--overwrite", "--size", 8).err
    assert Bucket(url / "zarr").listing() == before
    assert "Skipped 1" in cli(*arguments, "--overwrite", "--size", 8, "--on-error", "skip").out
    assert fmtbench.open(url / "zarr")[0]["image"].shape == (3, 8, 8)
    assert not any(
        name.startswith("shard") for name in before.keys() & Bucket(url / "zarr").listing()
    )
    with pytest.raises(fmtbench.StorageError, match="404"):
        first[0]


def test_appending_keeps_a_whole_dataset_at_every_step(cli, url, tmp_path, monkeypatch):
    photos = make_photos(tmp_path / "photos", 6)
    fmtbench.convert(photos, url, formats="zarr", size=8)
    first, before = fmtbench.open(url / "zarr"), Bucket(url / "zarr").listing()
    put, counts = Bucket.put, []

    def checked(bucket, name, content):
        put(bucket, name, content)
        if name.startswith("fmtbench"):
            assert damage_in(url / "zarr") == []
            counts.append(len(fmtbench.open(url / "zarr").keys))

    monkeypatch.setattr(Bucket, "put", checked)
    assert fmtbench.convert(make_photos(photos, 10), url, append=True).count == 4
    assert (counts, len(fmtbench.open(url / "zarr"))) == ([6], 10)
    after = Bucket(url / "zarr").listing()
    assert all(after[name] == before[name] for name in before if name.startswith("shard"))
    assert sum(not name.startswith("shard") for name in after) == 2
    assert_same(list(fmtbench.open(url / "zarr", "library"))[:6], list(first))
    assert cli("verify", url / "zarr", "--source", photos).status == 0
    assert fmtbench.convert(photos, url, append=True).count == 0


@pytest.fixture
def scene(url, tmp_path, monkeypatch):
    return Scene(url, tmp_path, monkeypatch)


@pytest.mark.parametrize(("first", "second"), [("append", "append"), ("overwrite", "append")])
def test_a_second_writer_is_refused(scene, first, second):
    scene.second_is_refused(first, second)


@pytest.mark.parametrize(("first", "second"), [("overwrite", "append"), ("convert", "convert")])
def test_a_writer_that_stalls_at_any_request(scene, first, second):
    steps = [(uploading, "_claim"), *((Bucket, n) for n in ("put_files", "replace", "delete"))]
    stride = 3 if first == "overwrite" else 1  # Its second writer takes longer.
    assert scene.stall_at_each(steps, first, second, stride) == {True, False}


@pytest.mark.parametrize("action", ["append", "overwrite"])
def test_a_reader_sees_before_or_after(scene, action):
    steps = [(Bucket, "manifest"), (Bucket, "_fetch_rest"), (Bucket, "listing")]
    assert len(scene.write_at_each(steps, action)) == 2


def test_a_killed_writer_is_not_waited_for_long(scene):
    scene.kill_then_write()


def test_a_process_holds_its_lease_until_it_is_killed(url, photos, monkeypatch):
    code = """if True:
        import sys, time, fmtbench.conversion.leases
        fmtbench.conversion.leases.PULSE_SECONDS = 0.05
        def hang(done, total):
            print("obstore" in sys.modules, flush=True)
            time.sleep(60)
        fmtbench.convert(*sys.argv[1:], formats="hdf5", progress=hang)
    """
    arguments = [sys.executable, "-c", forking(code), photos, url]
    monkeypatch.setattr("fmtbench.conversion.leases.SILENCE_SECONDS", 1000)
    with running(*arguments, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"False\n"
        monkeypatch.setenv("XDG_CACHE_HOME", os.environ["XDG_CACHE_HOME"] + "/another")
        with pytest.raises(fmtbench.DatasetError, match=f"Another conversion is writing to {url}"):
            fmtbench.convert(photos, url, formats="hdf5")
    assert fmtbench.convert(photos, url, formats="hdf5").count == 61
    assert (damage_in(url / "hdf5"), len(Bucket(url / "hdf5").listing())) == ([], 3)


@pytest.mark.parametrize("manifest", [b'{"version": 99}', b"cut sh", None])
def test_a_failed_overwrite_leaves_a_dataset_in_any_state(url, tmp_path, manifest):
    photos, bucket = make_photos(tmp_path / "photos", 6), Bucket(url / "hdf5")
    options = {"formats": "hdf5", "shards": 3, "workers": 1, "keep_order": True}
    fmtbench.convert(photos, url, **options)
    bucket.put("fmtbench.json", manifest) if manifest else bucket.delete(["fmtbench.json"])
    before, bad = Bucket(url).listing(), photos / "cat/z.jpg"
    bad.write_text("not an image")
    with pytest.raises(fmtbench.SourceError, match=r"z\.jpg"):
        fmtbench.convert(photos, url, overwrite=True, size=8, **options)
    with pytest.raises(fmtbench.DatasetError):
        fmtbench.convert(photos, url, append=True, on_error="skip", **options)
    assert Bucket(url).listing() == before
    result = fmtbench.convert(photos, url, overwrite=True, size=8, on_error="skip", **options)
    assert (damage_in(url / "hdf5"), len(Bucket(url).listing())) == ([], 6)
    assert b"z.jpg" in bucket.read(result.skipped_list.rpartition("/")[2])


def test_a_manifest_whose_answer_was_lost_counts_as_written(url):
    bucket = Bucket(url)
    assert [bucket.replace("a", text, None) for text in (b"1", b"1", b"2")] == [True, True, False]
    first = bucket.version("a")
    assert [bucket.replace("a", text, first) for text in (b"2", b"2", b"3")] == [True, True, False]


def test_a_store_without_conditional_writes(url, photos, monkeypatch):
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    for size in (4, 8):
        fmtbench.convert(photos, url, formats="hdf5", size=size, overwrite=True, workers=1)
        assert fmtbench.open(url / "hdf5").fields["image"].shape[0] == size
    assert not Bucket(url).replace("hdf5/fmtbench.json", b"", None)


def test_somebodys_objects_are_never_replaced(cli, url, photos):
    Bucket(url / "webdataset").put("shard-00000.tar", b"mine")
    assert (
        "did not make" in cli("convert", photos, url, "--format", "webdataset", "--overwrite").err
    )
    assert Bucket(url).read("webdataset/shard-00000.tar") == b"mine"


def test_an_upload_that_fails_resumes(relay, url, photos, converted):
    settings = {"formats": "lmdb", "encoding": "raw", "shards": 3, "workers": 1}
    relay.fault = lambda method, path: "503" if method == "PUT" and "00002" in path else None
    with pytest.raises(fmtbench.StorageError, match=r"Cannot write s3://.*503"):
        fmtbench.convert(photos, url, **settings)
    with pytest.raises(fmtbench.DatasetError, match="There is no"):
        fmtbench.open(url / "lmdb")
    relay.fault, relay.requests = lambda *_: None, []
    fmtbench.convert(photos, url, resume=True, **settings)
    assert sum(method == "PUT" and "shard" in path for method, path, _ in relay.requests) == 1
    assert_same(epoch(fmtbench.open(url / "lmdb")), epoch(fmtbench.open(converted("raw") / "lmdb")))


def test_resuming_never_publishes_shards_that_have_gone(relay, url, photos):
    settings = {"formats": "hdf5", "shards": 3, "workers": 1}
    relay.fault = lambda method, path: "503" if method == "PUT" and "00002" in path else None
    with pytest.raises(fmtbench.StorageError):
        fmtbench.convert(photos, url, **settings)
    relay.fault = lambda *_: None
    Bucket(url).delete(["hdf5/shard-00000.h5"])
    with pytest.raises(fmtbench.DatasetError, match="now missing"):
        fmtbench.convert(photos, url, resume=True, **settings)
    assert "hdf5/fmtbench.json" not in Bucket(url).listing()


def test_an_outage_is_not_a_sample_to_skip(relay, uploaded, tmp_path):
    def after_the_first_look(*_):
        relay.fault = lambda *_: "503"

    with pytest.raises(fmtbench.StorageError, match="503"):
        fmtbench.convert(
            uploaded / "hdf5", tmp_path, on_error="skip", progress=after_the_first_look
        )


def test_a_listing_of_several_pages(relay, url, port, monkeypatch):
    with monkeypatch.context() as direct:
        direct.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        bucket = Bucket(url)
        bucket.each(lambda number: bucket.put(str(number), b""), range(1005))
    assert (len(Bucket(url).listing()), len(relay.requests)) == (1005, 2)


@pytest.mark.parametrize("fault", ["503", "reset", "short"])
@pytest.mark.parametrize(("name", "reader"), [("lmdb", "direct"), ("webdataset", "library")])
def test_passing_faults_leave_the_data_right(
    relay, uploaded, converted, fault, name, reader, monkeypatch
):
    monkeypatch.setattr(engine, "PATIENCE", 60)
    faults = itertools.cycle([fault, None, None])
    relay.fault = lambda *_: next(faults)
    assert_same(
        epoch(fmtbench.open(uploaded / name, reader), workers=0),
        epoch(fmtbench.open(converted("raw") / name)),
    )
    assert any(spoilt and "shard" in path for _, path, spoilt in relay.requests)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("503", "503"), ("reset", "connection"), ("short", "cut short"), ("no range", "ignores byte")],
)
@pytest.mark.parametrize(("name", "reader"), [("lmdb", "direct"), ("hdf5", "library")])
def test_lasting_faults_are_clear_errors(relay, uploaded, fault, words, name, reader):
    dataset = fmtbench.open(uploaded / name, reader)
    relay.fault = lambda method, path: fault if "shard" in path else None
    with pytest.raises(
        fmtbench.StorageError, match=f"s3://data/all/{name}/shard.*{words}"
    ) as caught:
        epoch(dataset, batch_size=4, workers=0)
    assert_discreet("".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize("trouble", ["503", "outage"])
def test_an_epoch_outlasts_throttling_and_an_outage(
    relay, uploaded, converted, monkeypatch, trouble
):
    monkeypatch.setattr(engine, "PATIENCE", 60)
    # An endpoint that has answered once is waited for in full.
    monkeypatch.setattr(engine, "FIRST_PATIENCE", 0)
    for name, reader in [("hdf5", "direct"), ("zarr", "library"), ("webdataset", "library")]:
        dataset = fmtbench.open(uploaded / name, reader)
        ending = relay.trouble(trouble, 0.2)
        assert_same(epoch(dataset, workers=0), epoch(fmtbench.open(converted("raw") / name)))
        assert relay.fault() is None, "the epoch needed nothing from the server"
        ending.join()


def test_a_stream_that_breaks_off_goes_on_where_it_stopped(relay, url, monkeypatch):
    monkeypatch.setattr(engine, "PATIENCE", 60)
    monkeypatch.setitem(engine.RETRIES, "max_retries", 0)
    Bucket(url).put("long", content := os.urandom(5 << 20))
    faults = iter(["short", "429", "short"])
    relay.fault = lambda *_: next(faults, None)
    assert Bucket(url).open("long").read() == content


def test_an_upload_outlasts_an_outage(relay, url, monkeypatch):
    monkeypatch.setattr(engine, "PATIENCE", 60)
    monkeypatch.setattr(engine, "FIRST_PATIENCE", 0)
    ending = relay.trouble("outage", 0.3)
    Bucket(url).put("shard", b"whole")
    ending.join()
    assert Bucket(url).read("shard") == b"whole"


def test_an_endpoint_that_never_answered_is_not_waited_for(relay, uploaded, monkeypatch):
    monkeypatch.setattr(engine, "PATIENCE", 600)
    monkeypatch.setattr(engine, "FIRST_PATIENCE", 0)
    relay.fault = lambda *_: "reset"
    with pytest.raises(fmtbench.StorageError, match=r"connection failed.*endpoint"):
        fmtbench.open(uploaded / "hdf5")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("redirect", "another region.*AWS_REGION"), ("region", "AWS_REGION.*eu-west-1")],
)
def test_a_wrong_region_is_named_at_once(relay, uploaded, fault, words):
    relay.fault = lambda *_: fault
    with pytest.raises(fmtbench.StorageError, match=words):
        fmtbench.open(uploaded / "hdf5")
    assert len(relay.requests) == 1


def test_a_web_address_is_never_taken_for_a_cloud_that_wants_signatures(monkeypatch):
    """obstore chooses by the host's name. With its stores replaced, no client is made."""
    made = []
    for kind in ("HTTPStore", "S3Store", "AzureStore"):
        stand_in = SimpleNamespace(from_url=lambda *_, kind=kind, **settings: made.append(kind))
        monkeypatch.setattr(f"obstore.store.{kind}", stand_in)
    for host in ("data.s3.us-east-1.amazonaws.com", "data.blob.core.windows.net"):
        engine.client_for(Url(f"https://{host}/hdf5"))
    assert made == ["HTTPStore"] * 2


def test_a_server_that_falls_silent(relay, uploaded, monkeypatch):
    monkeypatch.setitem(engine.CLIENT, "read_timeout", "50ms")
    relay.fault = lambda *_: time.sleep(0.3)
    with pytest.raises(fmtbench.StorageError, match="in time"):
        fmtbench.open(uploaded / "hdf5")


def test_an_object_that_changes_while_it_is_open(url, photos):
    fmtbench.convert(photos, url, formats="hdf5", size=8, shards=1)
    dataset, bucket = fmtbench.open(url / "hdf5"), Bucket(url / "hdf5")
    bucket.put("shard-00000.h5", bytes(len(bucket.read("shard-00000.h5"))))
    with pytest.raises(fmtbench.DatasetError, match="replaced while it was open"):
        dataset[0]
    bucket.put("shard-00000.h5", b"short")
    with pytest.raises(fmtbench.DatasetError, match=r"shard-00000\.h5 is damaged"):
        fmtbench.open(url / "hdf5")


def test_credentials(cli, uploaded, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    refused = cli("inspect", uploaded / "hdf5")
    assert (refused.status, "403" in refused.err) == (1, True)
    in_url = cli("inspect", f"s3://{KEY}:{SECRET}/x@data/all/hdf5")
    assert in_url.status == 2
    assert_discreet(refused.err + in_url.err)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no credentials" in cli("inspect", uploaded / "hdf5").err
    (tmp_path / "keys").write_text(
        f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert cli("inspect", uploaded / "hdf5").status == 0


def test_a_bucket_as_the_storage_of_a_run(url, photos, tmp_path):
    Bucket(url).put("mine", b"mine")
    options = (
        "--repeats 1 --seconds 0.01 --reuse 1 --format lmdb --shuffle block --encoding original"
    )
    arguments = command(
        "run", photos, *options.split(), "--storage", f"lab={url}", "--out", tmp_path
    )
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    with open(tmp_path / "results.csv") as file:
        rows = {(row["format"], row["reader"]): row for row in csv.DictReader(file)}
    assert "cannot read from a bucket" in rows.pop(("lmdb", "library"))["status"]
    assert [(r["status"], float(r["storage_mb_per_s"]) > 0) for r in rows.values()] == [
        ("ok", True)
    ] * 2
    assert_discreet(result.stdout + result.stderr + str(snapshot(tmp_path)))
    assert list(Bucket(url).listing()) == ["mine"]
