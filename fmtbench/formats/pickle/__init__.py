"""Pickle batches: a file for each batch, holding a dict with an array or a list for each field."""

import re

from fmtbench.formats.base import Format

FORMAT = Format(
    "pickle",
    options=("pickle_protocol",),
    signature=re.compile(rb"\x80[\x02-\x05]|\(+[dl]p\d+\n|\(?[}\]]q[\0\x01]|\(?cnumpy\.").match,
    # The first bytes of other formats can match by chance.
    priority=-1,
    # CIFAR-10 and CIFAR-100 name their classes in these.
    metadata_files=("batches.meta", "meta"),
)
