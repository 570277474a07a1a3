"""Which cases the advice turns on, and whether they were measured."""

from collections import defaultdict
from collections.abc import Sequence

from fmtbench.bench.results.file import FAULTS, NOT_RUN, OK, CaseResult
from fmtbench.bench.settings import DATASET_READERS, NO_CACHE

DECIDING, DIRECT, LIBRARY, ASIDE = range(4)


def questions(cases: Sequence[CaseResult]) -> list[list[CaseResult]]:
    """For each storage: each way to read the source, and each thing that could be stored.

    Any one case answers its question, and the first is the best to ask.
    """
    plain = [case for case in cases if not case.control and case.cache == NO_CACHE]
    plain = [case for case in plain if case.page_cache == "cold"] or plain
    most = max((case.clients for case in plain), default=0)
    found = defaultdict[object, list[CaseResult]](list)
    for case in (case for case in plain if case.clients == most):
        way = case.reader if case.is_source or case.reader in DATASET_READERS else None
        found[case.storage, case.variant, way].append(case)
    return [sorted(each, key=lambda c: (c.reuse, c.reader != "direct")) for each in found.values()]


def urgencies(cases: Sequence[CaseResult]) -> list[int]:
    """For each case. A run measures the lowest first, so that a short one can still decide."""
    found = dict[int, int]()
    for first, *others in questions(cases):
        rivals = (case for case in others if case.reuse == first.reuse)
        found |= {id(case): DIRECT if case.reader == "direct" else LIBRARY for case in rivals}
        found[id(first)] = DECIDING
    return [found.get(id(case), ASIDE) for case in cases]


def unanswered(cases: Sequence[CaseResult]) -> list[CaseResult]:
    """The first case of each question that could have had an answer, and has none."""
    return [
        each[0]
        for each in questions(cases)
        if all(case.status != OK for case in each) and any(map(is_missing, each))
    ]


def is_missing(case: CaseResult) -> bool:
    return case.outcome in (NOT_RUN, *FAULTS)
