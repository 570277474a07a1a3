"""The loader alone, from unconverted photographs, on two cores."""

from statistics import median

from gpu import feeds, timing
from gpu.part import attempt, verdict

TARGETS = dict(zip(feeds.RECIPES, (10_000, 8_000, 3_000), strict=True))


def measure(make):
    found = timing.rates(make(), seconds=0.7)
    return {"samples a second": median(found), "spread": timing.spread(found)}


def rows(device, work):
    feeds.hold_to_few_cores()
    size, later = timing.batch_size(device), []
    for recipe, target in TARGETS.items():
        ways = [
            ({"recipe": recipe, "loader": n}, f)
            for n, f in feeds.feeds(recipe, device, size).items()
        ]
        ours, *rivals = (attempt(row, measure, make) for row, make in ways[:-2])
        goal = max([target, *(rival.get("samples a second", 0) for rival in rivals)])
        yield from (ours | verdict(ours.get("samples a second"), goal, "{:,.0f}"), *rivals)
        later += ways[-2:]
    for row, make in later:
        yield attempt(row, measure, make)
