"""Runs each part in a process of its own, and writes the report again as each one ends."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS, REPORT = ROOT / ".gpu-wheels", ROOT / "reports" / "gpu"
REHEARSAL = ROOT / "fmtbench-results-gpu-rehearsal"
# Of the ten minutes, the rest is for starting and for cleaning up.
SECONDS = 570
# Each part's share of the time. What one leaves goes to those after it. The first three settle
# whether the results are right, within three minutes.
SHARES = {
    "stage": 65,
    "beside": 60,
    "content": 50,
    "speed": 90,
    "training": 80,
    "copy": 20,
    "advice": 75,
    "data": 45,
    "workloads": 50,
    "scaling": 35,
}
NOT_RUN = {"status": "not run", "seconds": 0, "rows": []}


def unpack_wheels(site):
    """Those that this Python lacks, into a folder of our own, so that it stays as it is."""
    present = {(each.name or "").lower().replace("-", "_") for each in distributions()}
    wheels = [path for path in WHEELS.glob("*.whl") if path.name.split("-")[0] not in present]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    if wheels and subprocess.run([*install, "--target", site, *wheels]).returncode:
        sys.exit(f"The wheels in {WHEELS} do not install. They are for Python 3.12 on x86-64.")


def run_part(command, seconds):
    """Its status, and the rows that it gave before it ended, failed or was stopped."""
    start = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as rows:
        process = subprocess.Popen([*command, rows.name], start_new_session=True)
        try:
            code = process.wait(seconds)
            status = f"failed: its process ended with status {code}" if code else "ok"
        except subprocess.TimeoutExpired:
            status = f"stopped after {seconds:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is stuck in the GPU's driver may outlast SIGKILL.
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        found = [json.loads(line) for line in rows if line.endswith("\n")]
    if status == "ok" and (failed := sum("failure" in row for row in found)):
        status = f"failed in {failed} of {len(found)} rows"
    return {"status": status, "seconds": round(time.monotonic() - start, 1), "rows": found}


def run_parts(commands, deadline):
    """Each part's name and result, as it ends."""
    left = sum(SHARES[name] for name in commands)
    for name, command in commands.items():
        seconds = (deadline - time.monotonic()) * SHARES[name] / left
        left -= SHARES[name]
        print(f"{name}, for at most {seconds:.0f} s", flush=True)
        yield name, run_part(command, seconds)


def main():
    parser = argparse.ArgumentParser(prog="gpu", description="Check and time the CUDA path.")
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(SHARES)}. Default: all.")
    parser.add_argument("--rehearse", action="store_true", help="Use the CPU as the device.")
    parser.add_argument("--photographs", type=Path, help="A folder with a folder for each class.")
    asked, deadline = parser.parse_args(), time.monotonic() + SECONDS
    if unknown := set(asked.parts) - SHARES.keys():
        parser.error(f"There is no part {min(unknown)!r}. Give some of {', '.join(SHARES)}.")
    if asked.photographs:
        if not asked.photographs.is_dir():
            parser.error(f"There is no folder {asked.photographs}.")
        os.environ["FMTBENCH_PHOTOGRAPHS"] = str(asked.photographs.resolve())
    device, out = ("cpu", REHEARSAL) if asked.rehearse else ("cuda", REPORT)
    # So that a part does not outlive a run that is told to end.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    (generated := ROOT / "datasets" / "generated").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-", dir=generated) as work:
        unpack_wheels(site := f"{work}/site")
        sys.path[:0] = paths = [str(ROOT), str(ROOT / "benchmarks"), str(ROOT / "tests"), site]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        if asked.rehearse:
            os.environ.update(CUDA_VISIBLE_DEVICES="", FMTBENCH_DIVISOR="16", OMP_NUM_THREADS="1")
        part = [sys.executable, "-m", "gpu.part", device, work]
        machine = run_part([*part, "machine"], 90)
        if machine["status"] != "ok":
            sys.exit(
                f"Nothing was measured, since the first look at the machine {machine['status']}."
            )
        # It needs fmtbench, which has only now been put on the path.
        from gpu.report import earlier_parts, save

        names = [name for name in SHARES if name in (asked.parts or SHARES)]
        results = machine["rows"][0]
        kept = {name: part for name, part in earlier_parts(results, out) if name not in names}
        results["parts"] = dict.fromkeys(SHARES, NOT_RUN) | kept
        for name, result in run_parts({name: [*part, name] for name in names}, deadline):
            results["parts"][name] = result
            text = save(results, out)
    print(f"{text}\nThis is in {out}.")
    return any(results["parts"][name]["status"] != "ok" for name in names)


if __name__ == "__main__":
    sys.exit(main())
