"""Imported by the fork server in a run with the user's code, to save each trial some seconds."""

from contextlib import suppress
from importlib import import_module

# It is optional, and one that is built for another torch raises nearly anything.
with suppress(Exception):
    import_module("torchvision.transforms.v2")
