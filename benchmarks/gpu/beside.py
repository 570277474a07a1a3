"""Whether a loader keeps out of the way of what else a training script does."""

import time
from contextlib import closing, contextmanager

import recipes
import torch
from torch.nn.parallel import DistributedDataParallel

import fmtbench
from gpu import feeds
from gpu.part import attempt


def model_on(device):
    layers = [torch.nn.Conv2d(3, 8, 7, 7), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers).to(device)


def images(process_on, device, count=8):
    size = 64 if device.type == "cuda" else 2
    options = {"device": "cuda", "process_on": process_on}
    with closing(feeds.loader(recipes.flat(), size, count, **options)) as loader:
        for batch, _ in loader:
            yield batch


@torch.no_grad()
def graph_capture(process_on, device, work):
    """In its default mode, and for long enough that the next batch is sent meanwhile."""
    model = model_on(device)
    if device.type != "cuda":
        return {"result": "not tried, since it needs a GPU"}
    for batch in images(process_on, device):
        wanted, graph = model(batch), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = model(batch)
            time.sleep(0.2)
        graph.replay()
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)
    return None


def forks(process_on, device, work):
    """Threads' memory is page-locked first, and workers that allocate much are then forked."""
    options = {"size": 224, "workers": 2, "device": "cuda", "process_on": process_on}
    dataset = fmtbench.subset(
        fmtbench.open(feeds.folder()), range(128 if device.type == "cuda" else 8)
    )
    sums = []
    for executor in ("thread", "process", "thread", "process"):
        with fmtbench.Loader(dataset, 4, shuffle=False, executor=executor, **options) as loader:
            sums.append(sum(int(batch["image"].sum()) for batch in loader))
    assert len({*sums}) == 1, f"the passes differ: {sums}"


class Slowing(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        time.sleep(3 * index)
        return index


def first_batch(process_on, device, work):
    with closing(fmtbench.DataLoader(Slowing(), num_workers=2, device="cuda")) as loader:
        batches = iter(loader)
        start, _ = time.monotonic(), next(batches)
        assert time.monotonic() - start < 2, "the first batch waited for the second"


def trains(model, batches):
    for batch in batches:
        model(batch).square().mean().backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in model.parameters())


@contextmanager
def process_group(device, work):
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{work}/group", rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def distributed(process_on, device, work):
    with process_group(device, work):
        trains(DistributedDataParallel(model_on(device)), images(process_on, device))


def compiled(process_on, device, work):
    how = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "eager"}
    model = torch.compile(plain := model_on(device), **how)
    with torch.no_grad():
        for batch in images(process_on, device):
            torch.testing.assert_close(model(batch), plain(batch), rtol=0, atol=1e-2)


def outcome(check, *arguments):
    return check(*arguments) or {"result": "ok"}


def rows(device, work):
    feeds.with_stage(device)
    cases = [(check, place) for check in (graph_capture, forks) for place in ("auto", "device")]
    cases += [(first_batch, "auto"), (distributed, "device"), (compiled, "device")]
    for check, place in cases:
        row = {"beside": check.__name__.replace("_", " "), "process_on": place}
        yield attempt(row, outcome, check, place, device, work)
