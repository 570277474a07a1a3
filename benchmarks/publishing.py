"""What the scripts that write reports/ share."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from fmtbench.bench.results.machine import describe_machine, library_versions
from fmtbench.report.document import Document, Text
from fmtbench.report.markdown import to_markdown

REPORTS = Path(__file__).parents[1] / "reports"


def publish(name, title, command, sections, chart=None):
    machine = describe_machine(torch.device("cpu"))
    versions = ", ".join(f"{package} {each}" for package, each in library_versions().items())
    made = (
        f"Made by {command} on {machine['cores']} cores of {machine['processor']}, with no GPU, "
        f"on {machine['system']}, with {versions}."
    )
    text = to_markdown(Document(title, [Text(made)], sections))
    (REPORTS / name).mkdir(exist_ok=True)
    if chart is not None:
        chart.savefig(REPORTS / name / "chart.png", dpi=110)
        text = text.replace("\n## ", f"\n![{title}](chart.png)\n\n## ", 1)
    (REPORTS / name / "report.md").write_text(text)
    print(text)


def panels(count, width, height, **options):
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots(1, count, **options)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes
