"""The Loader's batches under a `BucketSampler`, each at the size of its bucket."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Resize
from fmtbench.loading.job import Request
from fmtbench.loading.maker import SampleMaker
from fmtbench.loading.order.buckets import BucketSampler
from fmtbench.transforms.batching import Batching


@dataclass
class BucketMaker(SampleMaker):
    """Its own `resize` is the largest bucket's, by which memory is planned."""

    sampler: BucketSampler = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.by_sample = True  # So that batches of different buckets are never made as one.

    def batch(self, request: Request, batching: Batching) -> Any:
        size = self.sampler.sizes[self.sampler.buckets[request.indices[0]]]
        # Threads share this maker, so each batch has one of its own, with the same program.
        own = object.__new__(SampleMaker)
        vars(own).update(vars(self), resize=Resize.of(size, "crop"), program=self.program)
        return own.batch(request, batching)


def with_buckets(maker: SampleMaker, sampler: object, **others: object) -> SampleMaker:
    """`others` are the Loader's arguments that need all batches to have one size."""
    if not isinstance(sampler, BucketSampler):
        return maker
    for name in (name for name, value in ({"size": maker.resize} | others).items() if value):
        raise UsageError(f"A BucketSampler gives each batch its own size. Leave out {name}=.")
    if len(sampler.buckets) != len(maker.dataset):
        raise UsageError("This BucketSampler was made for another dataset. Give both the same one.")
    own: dict[str, Any] = {each.name: getattr(maker, each.name) for each in fields(maker)}
    largest = Resize.of(max(sampler.sizes, key=math.prod), "crop")
    own.update(resize=largest, staged=False)
    return BucketMaker(**own, sampler=sampler)
