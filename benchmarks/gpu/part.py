"""One part, in this process. It yields rows, and each is saved at once."""

import json
import sys
import traceback
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch


def attempt(row, measure, *arguments):
    """The row with what was measured, or with why not, so that the next row is still tried."""
    try:
        return row | measure(*arguments)
    except Exception as error:
        traceback.print_exc()
        return row | {"failure": f"{type(error).__name__}: {str(error).strip()[-300:]}"}


def verdict(found, target, form):
    met = "" if found is None else ": met" if found >= target else ": MISSED"
    return {"target": form.format(target) + met}


def machine(device):
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. `make gpu-rehearsal` runs the same parts on the CPU.")
    try:
        from fmtbench.bench.results.machine import describe_machine, library_versions

        versions = library_versions() | {name: version(name) for name in ("torchvision", "timm")}
    except (ModuleNotFoundError, PackageNotFoundError) as error:
        sys.exit(
            f"This Python lacks {error.name}. Install it, or bring `make gpu-wheels`'s folder."
        )
    from gpu import feeds

    files = [path for path in feeds.folder().glob("*/*") if path.is_file()][:20_000]
    size = sum(path.stat().st_size for path in files) / max(1, len(files))
    kind = "generated images" if feeds.are_generated() else "photographs"
    about = f"The {kind} are {len(files):,} files of {size / 1000:,.0f} kB on average."
    return {"machine": describe_machine(device), "versions": versions, "photographs": about}


def main(device, work, name, saved):
    device = torch.device(device)
    if name == "machine":
        rows = [machine(device)]
    else:
        from fmtbench.core import forks
        from fmtbench.loading.device import resolve

        # For torch's workers. The checks of content must show that fmtbench's need no help.
        if name not in ("content", "beside"):
            forks.freeze_in_every_fork()
        rows = import_module(f"gpu.{name}").rows(resolve(device), Path(work))
    with open(saved, "w") as file:
        for row in rows:
            print(json.dumps(row), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
