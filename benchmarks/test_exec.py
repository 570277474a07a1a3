"""One script on real photographs: by itself, under `exec`, observed, and edited by hand.

A rate is that of a whole epoch, with the start of its workers. Starting Python is left out.
"""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from workloads import real_photographs

from fmtbench.core.resources import usable_cores

SCRIPT = Path(__file__).with_name("unchanged_script.py")
# The gain to reach, the samples in torch's epoch, how many times longer the others' are, so that
# their starts weigh about the same, and whether there are workers.
CASES = {
    "folder": (0.95, 768, 2, True),
    "global": (2, 768, 2, True),
    "closure": (2, 768, 2, True),
    "timm": (0.95, 512, 2, True),
    "unfusable": (0.95, 768, 1, True),
    "small arrays": (0.95, 8192, 1, True),
    "tensors": (0.95, 131072, 1, False),
}


@pytest.fixture(scope="module")
def rate():
    script, command = [SCRIPT, real_photographs()], [sys.executable, "-m", "fmtbench", "exec"]
    commands = {
        "torch": [sys.executable, *script],
        "edited": [sys.executable, *script, "--edited"],
        "exec": [*command, *script],
        "observed": [*command, "--observe", *script],
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        started = {
            n: stack.enter_context(subprocess.Popen(c, **pipes)) for n, c in commands.items()
        }

        def epoch(way, case, count, workers):
            print(case, count, workers, sep=",", file=started[way].stdin, flush=True)
            return float(started[way].stdout.readline())

        for way in started:  # Until all have started, and have loaded or compiled their kernels.
            for case in CASES:
                epoch(way, case, 64, 0)
        yield epoch


@pytest.mark.parametrize("case", CASES)
def test_exec(rate, alternate, target, case):
    gain, count, longer, has_workers = CASES[case]
    counts = {"exec": count * longer, "edited": count * longer, "torch": count}
    workers = usable_cores() * has_workers
    rates = alternate({w: partial(rate, w, case, n, workers) for w, n in counts.items()}, 3, 0)
    target("against torch", rates["exec"], rates["torch"], at_least=gain)
    target("against the edited script", rates["exec"], rates["edited"], at_least=0.9)


def test_observing(rate, alternate, target):
    epoch = ("global", 1024, usable_cores())
    rates = alternate({way: partial(rate, way, *epoch) for way in ("observed", "torch")}, 9, 0)
    target("against torch", rates["observed"], rates["torch"], at_least=0.97)
