import os
from collections import OrderedDict, UserDict, defaultdict
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from stand_in import LazyCuda, LazyEvent
from torch.nn.utils.rnn import pack_sequence

import fmtbench
from fmtbench.core import buffers
from fmtbench.loading import device
from fmtbench.loading.device import UPLOADS, Copier, CudaCopier


def send_all_then_receive(cuda):
    copier, pool = CudaCopier(torch.device("cpu"), cuda), buffers.Pool()
    batches = ({"x": torch.from_numpy(pool.lend(1 << 17)).fill_(n), "note": "a"} for n in range(10))
    return [int(copier.receive(each)["x"][0]) for each in [*map(copier.send, batches)]]


def test_a_slot_is_locked_once_and_filled_again_only_after_its_upload():
    cuda = LazyCuda()
    assert send_all_then_receive(cuda) == list(range(10))
    assert (cuda.lockings, cuda.staged, len(cuda.claimed)) == (UPLOADS + 1, [], 10)
    assert not cuda.locked
    # That would hold each upload back until the training step had ended.
    assert not cuda.follows_workers


def test_memory_that_cannot_be_locked_is_staged_with_a_warning():
    cuda = LazyCuda(can_lock=False)
    with pytest.warns(UserWarning, match="could not page-lock"):
        assert send_all_then_receive(cuda) == list(range(10))
    assert (cuda.lockings, len(cuda.staged)) == (1, 10)


def test_the_stand_in_would_show_a_missing_wait(monkeypatch):
    cuda, real = LazyCuda(), LazyEvent.synchronize
    monkeypatch.setattr(LazyEvent, "synchronize", lambda event: None)
    cuda.wait_for = real
    assert send_all_then_receive(cuda) != list(range(10))


def test_a_tensor_that_is_on_a_device_already_is_waited_for_and_not_pinned():
    cuda = LazyCuda()
    batch, _ = CudaCopier(torch.device("meta"), cuda).send([torch.empty(3, device="meta")])
    assert (batch[0].is_meta, cuda.staged, cuda.follows_workers) == (True, [], True)


def test_an_expanded_tensor_is_uploaded():
    copier, tensor = CudaCopier(torch.device("cpu"), LazyCuda()), torch.arange(3).expand(4, 3)
    assert torch.equal(copier.receive(copier.send(tensor)), tensor)


@pytest.mark.parametrize(("shared", "lockings"), [(False, 2), (True, 1)])
def test_private_memory_is_locked_again_after_a_fork(shared, lockings):
    cuda = LazyCuda()
    copier = CudaCopier(torch.device("cpu"), cuda)
    tensor = torch.from_numpy(buffers.Pool(shared).lend(1 << 17))
    copier.send(tensor)
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    copier.send(tensor)
    # The upload that was under way had to end before its memory was unlocked.
    assert (cuda.lockings, cuda.done, cuda.staged) == (lockings, lockings - 1, [])
    copier.send(tensor)
    copier.close()
    del tensor
    assert (cuda.lockings, cuda.locked) == (lockings, {})


def test_every_pass_uploads_on_the_same_stream(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "Stream", lambda _, priority: SimpleNamespace(record_event=object)
    )
    first, second, other = (device.Cuda(torch.device("cuda", n))._side for n in (5, 5, 6))
    device._side_stream.cache_clear()
    assert first is second is not other


def test_preload_sends_its_indices_on_the_side_stream(monkeypatch):
    samples, cuda = [(torch.full((3,), n), n) for n in range(20)], LazyCuda()
    loader = fmtbench.Loader(samples, batch_size=4, preload=True, workers=0, device="cpu")
    expected = list(loader)
    monkeypatch.setattr("fmtbench.loading.preload.copier_for", lambda on: CudaCopier(on, cuda))
    loader.set_epoch(0)
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)
    assert len(cuda.staged) == len(cuda.claimed) == len(expected)


@pytest.mark.parametrize("reuse", [None, fmtbench.Reuse(2)])
@pytest.mark.parametrize("kind", ["cuda", "other"])
def test_the_loader_delivers_through_a_copier(many, monkeypatch, reuse, kind):
    dataset, cuda = fmtbench.open(many / "zarr"), LazyCuda()
    expected = list(fmtbench.Loader(dataset, size=32, reuse=reuse, device="cpu"))
    make = (lambda chosen: CudaCopier(chosen, cuda)) if kind == "cuda" else Copier
    monkeypatch.setattr("fmtbench.loading.loader.copier_for", make)
    for batch, wanted in zip(
        fmtbench.Loader(dataset, size=32, reuse=reuse, device="cpu"), expected, strict=True
    ):
        torch.testing.assert_close(batch, wanted, rtol=0, atol=0, check_stride=True)
    assert len(cuda.claimed) == (3 * len(expected) if kind == "cuda" else 0)
    assert (cuda.lockings > 0) == (kind == "cuda")


def test_the_current_gpu_comes_before_the_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert [device.resolve(name).index for name in ("auto", "cuda")] == [2, 0]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert [device.resolve(name).index for name in ("auto", "cuda")] == [3, 3]
    assert device.resolve("cuda:1") == torch.device("cuda:1")
    with pytest.raises(fmtbench.UsageError, match="sees 4 GPUs"):
        device.resolve("cuda:4")


class OwnBatch:
    def __init__(self):
        self.x = torch.ones(2)

    def pin_memory(self):
        return self


def test_a_batch_keeps_its_types_on_the_way():
    packed = pack_sequence([torch.ones(3), torch.ones(2)])
    mappings = [kind(x=torch.ones(2)) for kind in (OrderedDict, UserDict)]
    mappings += [defaultdict(list, x=torch.ones(2)), MappingProxyType({"x": torch.ones(2)})]
    batch, copier = [packed, OwnBatch(), *mappings], Copier(torch.device("meta"))
    moved = copier.receive(batch)
    assert [*map(type, moved)] == [*map(type, batch)]
    assert (moved[0].data.is_meta, moved[0].batch_sizes.is_cpu, moved[1].x.is_meta) == (True,) * 3
    assert all(each["x"].is_meta for each in moved[2:])
    assert all(each["x"].is_cpu for each in mappings) and batch[1].x.is_cpu
    bare = type("Bare", (), {})()
    bare.x = torch.ones(2)
    assert copier.receive(bare).x.is_meta


def test_a_batch_does_not_wait_for_the_next():
    made = []
    batches = (made.append(number) or torch.tensor(number) for number in range(4))
    ready = iter([False, True, True, False]).__next__
    copied = device.copied(batches, Copier(torch.device("cpu")), fmtbench.Stats(), ready)
    assert [(int(batch), len(made)) for batch in copied] == [(0, 1), (1, 3), (2, 4), (3, 4)]


@pytest.mark.cuda
@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("reuse", [None, fmtbench.Reuse(3)])
def test_content_on_a_busy_gpu(many, executor, reuse):
    dataset = fmtbench.open(many / "hdf5")
    in_order = fmtbench.Loader(dataset, shuffle=False, size=64, device="cpu")
    everything = torch.cat([batch["image"] for batch in in_order])
    ballast, copies = torch.rand(4096, 4096, device="cuda"), []
    for batch in fmtbench.Loader(dataset, batch_size=16, size=64, reuse=reuse, executor=executor):
        assert batch["image"].is_cuda
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        # Queued behind slow work, so memory that was recycled too early shows in the copy.
        ballast @ ballast
        copies.append((batch["image"].clone(), batch["index"].clone()))
    assert len(copies) >= 63
    for images, indices in copies:
        assert torch.equal(images.cpu(), everything[indices.cpu()])
