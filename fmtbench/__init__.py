"""Convert image datasets to standard formats, load them fast, and measure which is best."""

import lazy_loader

from fmtbench.core import errors as _errors

__version__ = "0.2.0"

# Names load on first use, so that `fmtbench --help` does not wait for torch.
_load, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "transforms"]


def __getattr__(name: str) -> object:
    if name in __all__ and not hasattr(_errors, name):
        _errors.require_posix()
    return _load(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
