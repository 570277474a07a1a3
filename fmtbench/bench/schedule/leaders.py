"""Which cases are worth another trial."""

from fmtbench.bench.results.advice import LEAST_TRIALS, NEAR, Advice, advise, preference
from fmtbench.bench.results.file import OK, CaseResult, Results
from fmtbench.bench.results.statistics import CLEAR_GAP
from fmtbench.bench.results.summary import Row
from fmtbench.bench.settings import NO_CACHE

# The promise rests on the advised case and the baseline, so they get this many. So does a rival
# that stays too close to call.
MOST_TRIALS = 5
# The fastest of many cases is partly lucky. If it kept a preferred case out by luck alone, the
# advice would change from run to run, so such a contest goes on for longer.
MOST_IN_A_CONTEST = 10
_LONG = 1.5
# One trial can be unlucky, though not by this much.
_HOPELESS = 0.5


def undecided(results: Results, repeats: int) -> list[CaseResult]:
    """Cases that no advice is about, such as those with a cache, get `repeats` trials."""
    found = promised(results)
    for advice in advise(results):
        found += [row.case for row in _contenders(advice, results.settings["seconds"])]
        if offer := advice.offer:
            found += [row.case for row in _contenders(offer, results.settings["seconds"], False)]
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


def promised(results: Results) -> list[CaseResult]:
    """Those whose figures the advice gives, and that have too few trials for an interval."""
    each = ((a.best, a.baseline, a.with_loss and a.with_loss.best) for a in advise(results))
    return [row.case for rows in each for row in rows if row and row.fresh.count < LEAST_TRIALS]


def _contenders(advice: Advice, seconds: float, contested: bool = True) -> list[Row]:
    choice, fastest = advice.choice, advice.eligible[0]

    def is_open(row: Row) -> bool:
        if row.fresh.count == 1:
            return row.fresh.median > _HOPELESS * choice.fresh.median
        if row is fastest and row.fresh.count < LEAST_TRIALS:
            return True
        return not (row.fresh.differs_from(choice.fresh) or row.fresh.ties_with(choice.fresh, NEAR))

    rivals = [row for row in (fastest, *advice.options) if row in advice.eligible and is_open(row)]
    most = dict.fromkeys((choice, advice.baseline, *rivals), MOST_TRIALS)
    preferred = _preferred_and_unbeaten(advice) if contested else []
    if any(_lacks(row, MOST_IN_A_CONTEST, seconds) for row in preferred):
        # All in the same rounds, since the speed of a machine drifts.
        most |= dict.fromkeys((choice, fastest, *preferred), MOST_IN_A_CONTEST)
    return [row for row in advice.rows if row in most and _lacks(row, most[row], seconds)]


def _lacks(row: Row, trials: int, seconds: float) -> bool:
    return lacks_trials([trial.seconds for trial in row.case.trials], trials, seconds)


def lacks_trials(lengths: list[float], trials: int, seconds: float) -> bool:
    """Many workers need long trials, and fewer of those tell as much."""
    enough = len(lengths) >= LEAST_TRIALS and sum(lengths) >= _LONG * trials * seconds
    return len(lengths) < trials and not enough


def _preferred_and_unbeaten(advice: Advice) -> list[Row]:
    """Of each thing that could be stored, the first case that would be advised were it faster."""
    fastest, found = advice.eligible[0].fresh, dict[object, Row]()
    for row in sorted(advice.eligible, key=lambda row: preference(row, advice.sampled)):
        if row is advice.best:
            break
        gap = fastest.over(row.fresh)
        unbeaten = gap.least < CLEAR_GAP and gap.low < NEAR
        if gap.count == 1:
            unbeaten = _HOPELESS * gap.median < 1
        if unbeaten and gap.median > NEAR:
            found.setdefault((row.case.is_source, row.case.variant), row)
    return [*found.values()]
