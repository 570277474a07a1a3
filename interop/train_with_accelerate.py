"""Metrics gathered by accelerate. Every rank asserts."""

import warnings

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
accelerator.end_training()
