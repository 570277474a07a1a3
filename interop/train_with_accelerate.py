"""Metrics gathered by accelerate. Every rank asserts."""

import tempfile
import warnings

import numpy as np
from accelerate import Accelerator

import fmtbench

built_first = fmtbench.Loader(range(21), 4, workers=0, device="cpu")
accelerator = Accelerator(cpu=True)
ranks = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
assert accelerator.num_processes > 1


def gathered(loader):
    each = (batch["image"] if isinstance(batch, dict) else batch for batch in loader)
    return [value for values in each for value in accelerator.gather_for_metrics(values).tolist()]


warnings.filterwarnings("ignore", "Another loader has taken this sampler over")
for loader in (
    accelerator.prepare(built_first),
    fmtbench.Loader(range(21), 1, workers=0, device="cpu"),
    accelerator.prepare(fmtbench.DataLoader(range(21), 4, shuffle=True, num_workers=1)),
    accelerator.prepare(fmtbench.DataLoader(range(21), 4, shuffle="block")),
    fmtbench.DataLoader(range(21), 5, shuffle=True, **ranks),
):
    first, second = gathered(loader), gathered(loader)
    assert sorted(first) == sorted(second) == [*range(21)], first
    assert first != second
for loader in (
    fmtbench.Loader(range(101), 8, shuffle=False, workers=0, device="cpu"),
    fmtbench.Loader(range(101), 8, shuffle=False, workers=0, device="cpu", **ranks),
    fmtbench.DataLoader(range(101), 8, **ranks),
):
    assert gathered(loader) == [*range(101)]
with tempfile.TemporaryDirectory() as folder:
    fmtbench.convert([np.float32(number) for number in range(101)], folder, formats="hdf5")
    in_blocks = fmtbench.Loader(fmtbench.open(f"{folder}/hdf5"), 8, shuffle="block", device="cpu")
    assert sorted(gathered(in_blocks)) == [*range(101)]
accelerator.end_training()
