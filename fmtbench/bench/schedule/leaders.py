"""Which cases are worth another trial."""

from fmtbench.bench.results.advice import NEAR, Advice, advise, preference
from fmtbench.bench.results.file import OK, CaseResult, Results
from fmtbench.bench.results.summary import Row
from fmtbench.bench.settings import NO_CACHE

# The promise rests on the advised case and the baseline, so they get this many. So does a rival
# that stays too close to call.
MOST_TRIALS = 5
_LEAST_FOR_A_LEADER = 3
# One trial can be unlucky, though not by this much.
_HOPELESS = 0.5


def undecided(results: Results, repeats: int) -> list[CaseResult]:
    """Cases that no advice is about, such as those with a cache, get `repeats` trials."""
    found: list[CaseResult] = []
    for advice in advise(results):
        found += [row.case for row in _contenders(advice) if row.fresh.count < MOST_TRIALS]
        chosen = advice.choice.case
        decided_on = (chosen.page_cache, NO_CACHE, chosen.clients)
        found += [
            case
            for case in results.cases
            if (case.storage, case.status) == (chosen.storage, OK)
            and (case.page_cache, case.cache, case.clients) != decided_on
            and len(case.trials) < repeats
        ]
    return found


def _contenders(advice: Advice) -> list[Row]:
    choice, fastest = advice.choice, advice.eligible[0]
    rivals = [fastest, *advice.options]
    rivals += [
        row
        for row in advice.eligible
        if row.case.variant == choice.case.variant
        and preference(row, advice.sampled) < preference(choice, advice.sampled)
    ]

    def is_open(row: Row) -> bool:
        if row.fresh.count == 1:
            return row.fresh.median > _HOPELESS * choice.fresh.median
        if row is fastest and row.fresh.count < _LEAST_FOR_A_LEADER:
            return True
        return not (row.fresh.differs_from(choice.fresh) or row.fresh.ties_with(choice.fresh, NEAR))

    open_rivals = [row for row in rivals if row in advice.eligible and is_open(row)]
    return [row for row in advice.rows if row in (choice, advice.baseline, *open_rivals)]
