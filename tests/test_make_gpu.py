"""`make gpu` gets few chances to run, so its checks must be able to fail, and lose nothing."""

import time

import numpy as np
import pytest
import torch
from gpu import __main__ as runner
from gpu.content import CLASSES, Checker


def test_a_part_that_fails_or_hangs_keeps_its_rows_and_does_not_stop_the_rest():
    ends = {"content": "exit 3", "copy": "sleep 60", "data": "true"}
    commands = {n: ["sh", "-c", f"echo '{{\"a\": 1}}' >$0; {end}"] for n, end in ends.items()}
    commands["training"] = ["sh", "-c", 'echo \'{"failure": "why"}\' >$0']
    results = dict(runner.run_parts(commands, time.monotonic() + 12))
    statuses = [result["status"].split()[0] for result in results.values()]
    assert statuses == ["failed:", "stopped", "ok", "failed"]
    assert [len(result["rows"]) for result in results.values()] == [1] * 4


@pytest.mark.parametrize("damaged", [None, "image", "label", "index", "count"])
def test_the_check_of_content_sees_one_wrong_value(damaged):
    pixels, index = (
        np.random.default_rng(0).integers(0, 256, (4, 2, 2, 3), np.uint8),
        torch.arange(4),
    )
    checker = Checker(pixels, torch.device("cpu"))
    batch = {"image": checker.pixels.clone(), "label": index % CLASSES, "index": index}
    if damaged in batch:
        batch[damaged][(-1,) * batch[damaged].ndim] += 1
    checker.check(batch)
    if damaged is None:
        checker.require(1)
    else:
        with pytest.raises(AssertionError, match="not every" if damaged == "count" else "differ"):
            checker.require(2 if damaged == "count" else 1)
