"""`fmtbench probe`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fmtbench.core.text import printable


def probe(
    spec: Annotated[str, Argument(help="A storage, as for `run --storage`.")],
    seconds: Annotated[float, Option(help="For each of the five measurements.")] = 1.0,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure a storage's latency, IOPS, bandwidth and cost of opening a file.

    \b
    Example:
      fmtbench probe /mnt/nas
    """
    from fmtbench.bench.settings import require_seconds
    from fmtbench.bench.storage.probe import imitation, probe_storage
    from fmtbench.bench.storage.scratch import local_home
    from fmtbench.bench.storage.spec import parse_storage
    from fmtbench.storage.probe import DEPTHS

    require_seconds(seconds)
    storage = parse_storage(spec)
    found = probe_storage(storage, local_home(Path(), Path()), seconds)
    like = f"network:{imitation(found)}"
    if as_json:
        facts = asdict(found) | {"iops": dict(zip(DEPTHS, found.iops, strict=True))}
        print(json.dumps(facts | {"emulated": storage.profile is not None, "spec": like}, indent=1))
        return
    lines = [
        f"{storage.name}{' (emulated)' if storage.profile else ''}",
        f"  latency of a 4 KiB read  {found.latency * 1000:,.3f} ms",
        *(
            f"  IOPS at depth {d:<9}  {rate:,.0f}"
            for d, rate in zip(DEPTHS, found.iops, strict=True)
        ),
        f"  bandwidth                {found.bandwidth / 1e6:,.1f} MB/s",
        f"  opening a file           {found.open_seconds * 1000:,.3f} ms",
    ]
    if found.cpu_bound:
        lines.append("The deepest queue kept this program busy, so the storage may do more.")
    if storage.profile is None:
        lines.append(
            "Its files were just written, so a server's or a drive's cache may have helped."
        )
    print(printable("\n".join([*lines, f"To imitate it: --storage {like}"])))
