import pytest
import torch

import fmtbench
from fmtbench.loading import device
from fmtbench.loading.device import STAGING_SLOTS, Copier, CudaCopier


class LazyCuda:
    """A GPU at its most hostile: a copy happens only once something waits for it."""

    def __init__(self):
        self.queued, self.done, self.pinned, self.claimed = [], 0, [], []

    def pinned_like(self, tensor):
        self.pinned.append(torch.empty_like(tensor))
        return self.pinned[-1]

    def upload(self, pinned):
        assert any(pinned is each for each in self.pinned)
        self.queued.append((pinned, torch.full_like(pinned, 77)))
        return self.queued[-1][1]

    def mark_uploads(self):
        return LazyEvent(self, len(self.queued))

    def wait_for(self, event):
        event.synchronize()

    def claim(self, tensor):
        self.claimed.append(tensor)
        return tensor


class LazyEvent:
    def __init__(self, cuda, position):
        self.cuda, self.position = cuda, position

    def synchronize(self):
        for source, target in self.cuda.queued[self.cuda.done : self.position]:
            target.copy_(source)
        self.cuda.done = max(self.cuda.done, self.position)


def send_all_then_receive(cuda):
    copier = CudaCopier(torch.device("cpu"), cuda)
    sent = [copier.send({"x": torch.full((4,), number), "note": "text"}) for number in range(10)]
    return [int(copier.receive(each)["x"][0]) for each in sent]


def test_a_staging_buffer_is_reused_only_after_its_copy():
    cuda = LazyCuda()
    assert send_all_then_receive(cuda) == list(range(10))
    assert (len(cuda.pinned), len(cuda.claimed)) == (STAGING_SLOTS, 10)


def test_the_stand_in_would_show_a_missing_wait(monkeypatch):
    cuda, real = LazyCuda(), LazyEvent.synchronize
    monkeypatch.setattr(LazyEvent, "synchronize", lambda event: None)
    cuda.wait_for = real
    assert send_all_then_receive(cuda) != list(range(10))


@pytest.mark.parametrize("reuse", [None, fmtbench.Reuse(2)])
@pytest.mark.parametrize("kind", ["cuda", "other"])
def test_the_loader_delivers_through_a_copier(many, monkeypatch, reuse, kind):
    dataset, cuda = fmtbench.open(many / "zarr"), LazyCuda()
    expected = list(fmtbench.Loader(dataset, reuse=reuse, device="cpu"))
    make = (lambda chosen: CudaCopier(chosen, cuda)) if kind == "cuda" else Copier
    monkeypatch.setattr("fmtbench.loading.loader.copier_for", make)
    for batch, wanted in zip(
        fmtbench.Loader(dataset, reuse=reuse, device="cpu"), expected, strict=True
    ):
        torch.testing.assert_close(batch, wanted, rtol=0, atol=0, check_stride=True)
    assert len(cuda.claimed) == (3 * len(expected) if kind == "cuda" else 0)


def test_auto_honours_the_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert device.resolve("auto") == torch.device("cuda:2")
    assert device.resolve("cuda:1") == torch.device("cuda:1")
    with pytest.raises(fmtbench.UsageError, match="sees 4 GPUs"):
        device.resolve("cuda:4")


@pytest.mark.cuda
@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("reuse", [None, fmtbench.Reuse(3)])
def test_content_on_a_busy_gpu(many, executor, reuse):
    dataset = fmtbench.open(many / "hdf5")
    everything = torch.stack([sample["image"] for sample in dataset])
    ballast, copies = torch.rand(4096, 4096, device="cuda"), []
    for batch in fmtbench.Loader(dataset, batch_size=16, reuse=reuse, executor=executor):
        assert batch["image"].is_cuda
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        # Queued behind slow work, so memory that was recycled too early shows in the copy.
        ballast @ ballast
        copies.append((batch["image"].clone(), batch["index"].clone()))
    assert len(copies) >= 63
    for images, indices in copies:
        assert torch.equal(images.cpu(), everything[indices.cpu()])
