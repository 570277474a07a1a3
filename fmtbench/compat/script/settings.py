"""What `exec` was asked, as it travels to every process in the environment."""

import os
from pathlib import Path

MODE, DEVICE, LEDGER = "FMTBENCH_EXEC", "FMTBENCH_EXEC_DEVICE", "FMTBENCH_EXEC_LEDGER"
_OBSERVE = "observe"


def environment(observe: bool, device: str) -> dict[str, str]:
    """For the script. It is otherwise this process's."""
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    changes = {MODE: _OBSERVE if observe else "take over", DEVICE: device}
    changes["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return {name: value for name, value in os.environ.items() if name != LEDGER} | changes


# Read once, since a script may clear its environment.
observing, device = os.environ.get(MODE) == _OBSERVE, os.environ.get(DEVICE, "cpu")
