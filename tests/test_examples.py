import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    "name", ["classifier", "siamese", "segmentation", "volumes", "detection", "captions"]
)
def test_the_loss_falls(name, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    sys.modules.pop("shapes")._scratch.cleanup()
    losses = [*map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))]
    assert losses[-1] < losses[0] / 2
