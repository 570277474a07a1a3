"""The results as JSON and as Markdown. A row's keys are the headings of its part's table."""

import json

from fmtbench.report.document import Document, Section, Table, Text, number
from fmtbench.report.markdown import to_markdown

PARTS = {
    "stage": ("The device stage", "The pixels that process_on='device' gives, and its memory."),
    "beside": ("Beside a training script", "What loaders must not get in the way of."),
    "speed": (
        "Recipes on two cores",
        "The loader alone, from unconverted photographs to floats on the device. The spread is the "
        "range of three timings against their median. A target is raised to DALI's rate.",
    ),
    "content": (
        "Content",
        "Every pixel, label and index that reaches the device is compared with the source.",
    ),
    "copy": (
        "The copy to the device",
        "In GB a second. The bus's own rate is that of one pinned tensor, copied again and again.",
    ),
    "data": ("Making the data", "Images that an earlier run generated are used again."),
    "workloads": (
        "W1 to W5",
        "Samples a second onto the device, as uint8, from cached files. fmtbench reads HDF5 with "
        "its defaults. torch's DataLoader reads the folder, with a worker for each core and, on a "
        "GPU, pinned memory. The spread is the range of three timings against their median.",
    ),
    "scaling": ("Workers", "Samples a second onto the device, measured as above but once."),
    "advice": ("The advice", "What a short run with the transform train advises here."),
    "training": (
        "Training on two cores",
        "From unconverted photographs, with crop, flip and normalise, in bfloat16.",
    ),
}


def earlier_parts(results, out):
    """Each name and result that an earlier run saved, if its machine and libraries were these."""
    if not (out / "results.json").exists():
        return []
    earlier = json.loads((out / "results.json").read_text())
    alike = all(
        earlier.get(name) == results[name] for name in ("machine", "versions", "photographs")
    )
    return earlier["parts"].items() if alike else []


def save(results, out):
    machine, parts = results["machine"], results["parts"]
    rehearsal = machine["device"] == "cpu"
    command = "make gpu-rehearsal" if rehearsal else "make gpu"
    versions = ", ".join(f"{name} {each}" for name, each in results["versions"].items())
    made = (
        f"Made by {command} with the device {machine['device']} and {machine['cores']} "
        f"cores of {machine['processor']}, on {machine['system']}, with {versions}."
    )
    opening = [Text(made), Text(results["photographs"])]
    if rehearsal:
        opening.append(Text("This is a rehearsal, which says nothing about a GPU.", "caution"))
    ends = [{"part": n, "status": p["status"], "seconds": p["seconds"]} for n, p in parts.items()]
    sections = [
        Section.explained(*PARTS[name], [_table(part["rows"])])
        for name, part in parts.items()
        if part["rows"]
    ]
    text = to_markdown(Document("fmtbench on a GPU", [*opening, _table(ends)], sections))
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (out / "report.md").write_text(text)
    return text


def _table(rows):
    header = [*dict.fromkeys(name for row in rows for name in row)]
    return Table(header, [[_cell(row.get(name, "")) for name in header] for row in rows])


def _cell(value):
    if isinstance(value, str):
        return value
    return number(value, "{:,.0f}" if value >= 100 else "{:.3g}")
