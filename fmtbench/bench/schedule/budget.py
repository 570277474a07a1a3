"""What a run will measure and cost, before any of it is made."""

from dataclasses import dataclass, replace

from fmtbench import formats
from fmtbench.bench.data.copies import size_of
from fmtbench.bench.data.plan import Outline
from fmtbench.bench.schedule.cases import plan_cases
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.bench.trial.spec import Case
from fmtbench.core.resources import usable_cores

_LEAST_SECONDS, _LEAST_SAMPLES = 0.25, 500
# Of a budget. A busy machine takes half as long again as the forecast.
_PLANNED_SHARE = 0.6
# The mean, where only the leaders are repeated.
_ADAPTIVE_REPEATS = 1.6


@dataclass(frozen=True)
class Forecast:
    cases: list[Case]
    seconds: float
    # On the local disk, and again on each real storage.
    disk_bytes: int

    @classmethod
    def of(cls, settings: RunSettings, storages: list[Storage], outline: Outline) -> "Forecast":
        """Rough: the constants are from two cores and a fast disk."""
        cases, count = [*plan_cases(settings, storages, outline.copies)], outline.count
        disk = size_of(outline.copies)
        copying = sum(3 + disk / 100e6 for storage in storages if storage.profile is None)
        making = count * (0.002 + 8 * outline.decode_seconds / usable_cores())
        measuring, repeats = 0.0, _ADAPTIVE_REPEATS if settings.adaptive else settings.repeats
        for case in cases:
            searched = (4 if case.reader == "library" else 1) * (case.reuse == min(settings.reuse))
            # A cold trial ends with its data. Each also takes a process and an eviction.
            length = settings.seconds if case.warm else min(settings.seconds, count / 12_000)
            overhead = 0.25 + count * 3e-5 * (case.copy.format == formats.FOLDER)
            if settings.transform:
                length, searched = settings.seconds, min(searched, 1)
            measuring += (repeats + 0.8 * searched) * (length + overhead)
        stepping = len(storages) * (
            20 if settings.step else min(40, 300 * (settings.step_time or 0))
        )
        return cls(cases, making + copying + measuring + stepping, disk)


def within_budget(
    settings: RunSettings, storages: list[Storage], outline: Outline, seconds: float
) -> tuple[RunSettings, Outline]:
    """Shorter trials and fewer samples, by turns, until the forecast fits or both are least."""
    while Forecast.of(settings, storages, outline).seconds > _PLANNED_SHARE * seconds:
        shorter = max(min(settings.seconds, _LEAST_SECONDS), 0.8 * settings.seconds)
        fewer = max(min(outline.count, _LEAST_SAMPLES), int(0.8 * outline.count))
        fewer = fewer if outline.decode_seconds else outline.count
        if (shorter, fewer) == (settings.seconds, outline.count):
            break
        settings, outline = replace(settings, seconds=round(shorter, 2)), outline.with_count(fewer)
    return settings, outline
