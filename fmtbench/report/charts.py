"""Charts as inline SVG that takes its text colour from the page."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fmtbench.bench.results.statistics import Estimate
from fmtbench.core.text import printable
from fmtbench.report.wording import rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
COLOURS = ("#e69f00", "#0f84c4", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#888888")
# Drawn with this, then replaced by the page's own colour.
_INK = "#010203"
# One more than there are colours, so that the pairs do not repeat.
_MARKERS = "osD^vPX*"
_WIDTH_INCHES = 5.2


def bars(
    labels: Sequence[str],
    series: Mapping[str, Sequence[Estimate | None]],
    unit: str,
    one_each: bool = False,
) -> str:
    """Horizontal bars from zero, with their intervals: a cluster for each label, or one each."""
    clustered = 1 if one_each else len(series)
    figure, axes = _canvas(0.9 + len(labels) * (0.12 + 0.2 * clustered), unit)
    top = max(each.median for values in series.values() for each in values if each)
    thickness = 0.82 / clustered
    for number, (name, values) in enumerate(series.items()):
        shift = (number % clustered - (clustered - 1) / 2) * thickness
        drawn = [(row + shift, value) for row, value in enumerate(values) if value]
        places, lengths = [place for place, _ in drawn], [value.median for _, value in drawn]
        axes.barh(places, lengths, thickness, color=COLOURS[number % len(COLOURS)], label=name)
        for place, value in drawn:
            # A wide interval ends in an arrow, rather than shrink every bar.
            high = min(value.high, 1.2 * top)
            end: dict[str, Any] = {
                "marker": ">" if high < value.high else "",
                "markevery": [1],
                "markersize": 3,
            }
            axes.plot([value.low, high], [place, place], color=_INK, linewidth=0.9, **end)
            axes.text(
                1.5 * top, place, rate(value.median), va="center", ha="right", size=9, color=_INK
            )
    axes.set_yticks(range(len(labels)), [*map(printable, labels)], parse_math=False)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlim=(0, 1.5 * top))
    return _svg(figure)


def scatter(points: Sequence[tuple[str, str, float, float]], across: str, up: str) -> str:
    """Each point is a name, a reader, and its place across and up."""
    figure, axes = _canvas(3.9, across, up)
    for number, name in enumerate(dict.fromkeys(point[0] for point in points)):
        colour, marker = COLOURS[number % len(COLOURS)], _MARKERS[number % len(_MARKERS)]
        axes.plot([], [], marker, color=colour, label=name)
        for _, reader, x, y in (point for point in points if point[0] == name):
            fill = colour if reader == "direct" else "none"
            axes.plot(x, y, marker, color=colour, markerfacecolor=fill, markersize=7, clip_on=False)
    widest, highest = max(point[2] for point in points), max(point[3] for point in points)
    axes.set(xlim=(0, 1.08 * widest or 1), ylim=(0, 1.08 * highest))
    return _svg(figure, columns=3 if max(len(point[0]) for point in points) < 18 else 2)


def lines(
    series: Mapping[str, Mapping[int, Estimate]], across: str, up: str, ceiling: float | None
) -> str:
    """`ceiling` is of the first series."""
    figure, axes = _canvas(4.4, across, up)
    for number, (name, points) in enumerate(series.items()):
        style = {"color": COLOURS[number], "marker": _MARKERS[number], "label": printable(name)}
        axes.plot([*points], [point.median for point in points.values()], **style)  # type: ignore[arg-type]
    top = max(point.median for points in series.values() for point in points.values())
    if ceiling and ceiling < 3 * top:
        axes.axhline(ceiling, color=COLOURS[0], linestyle=":", label="its storage ceiling")
        top = max(top, ceiling)
    axes.set(xticks=sorted({x for points in series.values() for x in points}), ylim=(0, 1.08 * top))
    return _svg(figure)


def _short(value: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _canvas(height: float, across: str, up: str = "") -> "tuple[Figure, Axes]":
    from matplotlib.figure import Figure

    figure = Figure((_WIDTH_INCHES, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_INK)
    axes.tick_params(colors=_INK)
    axes.set_xlabel(across, color=_INK)
    axes.set_ylabel(up, color=_INK)
    (axes.yaxis if up else axes.xaxis).set_major_formatter(lambda value, _: _short(value))
    return figure, axes


def _svg(figure: "Figure", columns: int = 2) -> str:
    import matplotlib

    figure.legend(
        loc="outside upper center",
        ncols=columns,
        columnspacing=0.8,
        handletextpad=0.3,
        frameon=False,
        labelcolor=_INK,
    )
    stream = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fmtbench"}):
        figure.savefig(stream, format="svg", transparent=True, metadata=nothing)
    svg = stream.getvalue()
    # Several charts share a page, and the numbered ids of their groups would clash.
    svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
    return re.sub(r"\s*(<[^>]*>)", _compact, svg).replace(_INK, "currentColor")


def _compact(found: re.Match[str]) -> str:
    """Of a tag. Matplotlib gives six decimals, and a dozen fonts for each label."""
    tag = re.sub(r"font-family:[^;\"]*", "font-family: sans-serif", found[1])
    tag = re.sub(r' transform="rotate\(-0 [^"]*"', "", tag)
    return re.sub(r"(\.\d\d)\d+", r"\1", " ".join(tag.split()))
