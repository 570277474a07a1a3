"""Block shuffle from a real SeaweedFS on loopback, against downloads and through outages."""

import os
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import pytest
import torch
from helpers import make_photos
from obstore.store import from_url
from servers import WEED, FaultyRelay, s3_environment, seaweedfs
from workloads import converted, epoch_rate

import fmtbench


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("weed")) as port, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3_environment(port).items():
            patch.setenv(name, value)
        yield port


@pytest.mark.skipif(not WEED, reason="SeaweedFS (weed) is not installed")
def test_block_shuffle_against_downloads(alternate, target, server):
    url, path = "s3://data/hdf5", converted("W1", "hdf5")
    store = from_url(url, client_options={"allow_http": True})
    files = [str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()]
    for file in files:
        store.put(file, path / file)
    dataset = fmtbench.open(url)

    def download(file):
        return sum(map(len, store.get(file).stream(1 << 20)))

    def downloads():
        """Whole objects, eight at a time, with their bytes thrown away."""
        start = perf_counter()
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(download, files)) > dataset.manifest.size
        return len(dataset) / (perf_counter() - start)

    loader = fmtbench.Loader(dataset, shuffle="block", device="cpu")
    rates = alternate({"ours": lambda: epoch_rate(loader), "downloads": downloads}, rounds=5)
    target("against downloads", rates["ours"], rates["downloads"], at_least=0.8)


@pytest.mark.skipif(not WEED, reason="SeaweedFS (weed) is not installed")
def test_an_epoch_outlasts_an_outage_of_20_seconds(server, tmp_path, monkeypatch):
    """With the retries that users get."""
    photos, url = make_photos(tmp_path, 600, 8, 8), "s3://data/outage"
    fmtbench.convert(photos, url, formats="hdf5", size=8, keep_order=True, shards=8)
    expected = torch.stack([sample["image"] for sample in fmtbench.open(photos)])
    with FaultyRelay(server) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_port}")
        dataset = fmtbench.open(f"{url}/hdf5")
        epoch = iter(fmtbench.Loader(dataset, batch_size=8, shuffle="global", device="cpu"))
        first, ending = next(epoch), relay.trouble("outage", 20)
        batches = [first, *epoch]
        assert relay.fault() is None, "the epoch needed nothing from the server"
        ending.join()
        relay.shutdown()
    indices, images = (torch.cat([b[name] for b in batches]) for name in ("index", "image"))
    assert sorted(indices.tolist()) == [*range(600)]
    assert torch.equal(images, expected[indices])
