import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fmtbench.loading.reuse.schedule import Schedule


@settings(max_examples=200)
@given(st.data())
def test_every_schedule_keeps_its_promises(data):
    count = data.draw(st.integers(1, 700), label="count")
    times = data.draw(st.integers(1, 6), label="times")
    batch = data.draw(st.integers(1, min(count, 40)), label="batch")
    least = Schedule.least_capacity(count, times, batch)
    capacity = least + data.draw(st.sampled_from([0, 1, 7, 50, 300, 5000]), label="spare")
    rng = np.random.default_rng(count)
    sizes, varying = [], data.draw(st.booleans(), label="varying")
    while (left := count * times - sum(sizes)) > 0:
        sizes.append(min(left, rng.integers(1, batch + 1) if varying else batch))

    schedule = Schedule.within(capacity, count, times, batch)
    steps = list(schedule.steps(np.array(sizes), rng))

    assert schedule.slots <= capacity
    assert [len(set(step.positions)) for step in steps] == sizes
    assert np.bincount(np.concatenate([s.positions for s in steps])).tolist() == [times] * count
    assert [s.oldest for s in steps] == sorted(s.oldest for s in steps)
    for step in steps:
        window_end = schedule.edges[np.searchsorted(schedule.edges, step.positions.max(), "right")]
        assert step.oldest <= step.positions.min()
        assert window_end <= step.oldest + schedule.slots


def test_uses_of_a_sample_lie_far_apart():
    schedule = Schedule.within(4096, 40_000, 4, 128)
    steps = schedule.steps(np.full(1250, 128), np.random.default_rng(0))
    delivered = np.concatenate([step.positions for step in steps])
    batches = np.argsort(delivered, kind="stable").reshape(-1, 4) // 128
    assert np.median(np.diff(batches)) > 20
