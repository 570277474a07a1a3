"""Parquet, in the layout of Hugging Face's `datasets`: a file for each shard."""

import re

from fmtbench.formats.base import Format

FORMAT = Format(
    "parquet",
    options=("classes",),
    extra="parquet",
    describes_others=True,
    signature=re.compile(rb"PAR1[\0-\x1f]").match,
)
# The key of the schema's metadata that tells `datasets` of images and class names.
FEATURES = b"huggingface"
