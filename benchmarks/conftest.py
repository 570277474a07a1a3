from statistics import median

import pytest

_outcomes = []


def pytest_configure(config):
    config.addinivalue_line("markers", "scale: for `make benchmark-scale`")


@pytest.fixture
def alternate(benchmark):
    """Runs rivals in turn, each returning a figure, and gives every rival's figures by round.

    pytest-benchmark times the first rival. The others run between its rounds.
    """

    def run(rivals, rounds=3, warm_up=1):
        (first, ours), *others = rivals.items()
        figures = {name: [] for name in rivals}

        def between():
            for name, rival in others:
                figures[name].append(rival())

        benchmark.pedantic(
            lambda: figures[first].append(ours()),
            setup=between,
            rounds=rounds,
            warmup_rounds=warm_up,
        )
        figures = {name: values[-rounds:] for name, values in figures.items()}
        benchmark.extra_info.update(figures)
        return figures

    return run


@pytest.fixture
def target(request, benchmark):
    """Records the median ratio of two series of figures, and fails the benchmark on a miss."""
    missed = []

    def check(what, ours, theirs, at_least=0, at_most=float("inf")):
        theirs = theirs if isinstance(theirs, list) else [theirs] * len(ours)
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        bounds = [f">= {at_least}"] * (at_least > 0) + [f"<= {at_most}"] * (at_most < float("inf"))
        goal = " and ".join(bounds)
        met = at_least <= ratio <= at_most
        benchmark.extra_info[what] = ratio
        figures = f"{ratio:.3g} ({median(ours):,.5g} / {median(theirs):,.5g})"
        verdict = "met" if met else "MISSED"
        _outcomes.append(f"{request.node.name}: {what} {figures}, target {goal}: {verdict}")
        print(_outcomes[-1])
        missed.extend([] if met else [_outcomes[-1]])

    yield check
    assert not missed


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("targets")
    for line in _outcomes:
        terminalreporter.line(line)
