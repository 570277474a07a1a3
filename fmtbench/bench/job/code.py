"""Code that a flag names. A run executes the same lines that its advice then shows."""

import keyword
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fmtbench.core.errors import Error, SourceError, StorageError, UsageError


class CodeError(Error):
    """The user's code failed."""


@dataclass(frozen=True)
class Code:
    # "transform", "dataset", "baseline" or "step": the flag, and the variable that `lines` define.
    role: str
    # As the user gave it.
    label: str
    lines: str
    # The user's file, or the folder of their package.
    home: str | None = None

    @classmethod
    def named(cls, role: str, label: str) -> "Code":
        """From FILE.py:NAME or MODULE:NAME. Nothing is imported yet."""
        where, _, name = label.rpartition(":")
        is_file = where.endswith(".py")
        if not (_is_name(name) and (is_file or all(map(_is_name, where.split("."))))):
            presets = "train, eval, " * (role == "transform")
            raise UsageError(
                f"Cannot read --{role} {label!r}. Give {presets}FILE.py:NAME or MODULE:NAME."
            )
        return (cls._in_file if is_file else cls._in_module)(role, label, where, name)

    @classmethod
    def _in_file(cls, role: str, label: str, where: str, name: str) -> "Code":
        path = Path(os.path.abspath(os.path.expanduser(where)))
        if not path.is_file():
            raise UsageError(f"--{role} names {where}, which does not exist. Check the path.")
        lines = _searching(path.parent)
        if _is_name(path.stem) and _location(path.stem) in (None, str(path)):
            return cls(role, label, lines + _importing(path.stem, name, role), str(path))
        # Its name is another module's, or no module's.
        lines += f"import runpy\n{role} = runpy.run_path({str(path)!r})[{name!r}]"
        return cls(role, label, lines, str(path))

    @classmethod
    def _in_module(cls, role: str, label: str, module: str, name: str) -> "Code":
        top, lines = module.partition(".")[0], _importing(module, name, role)
        if home := _location(top, Path.cwd()):
            return cls(role, label, _searching(Path.cwd()) + lines, home)
        if home := _location(top):
            return cls(role, label, lines, home)
        raise UsageError(
            f"--{role} names the module {top}, which is neither installed nor in this folder. "
            "Install it, or give FILE.py:NAME."
        )

    def followed_by(self, lines: str) -> "Code":
        return replace(self, lines=self.lines + lines)

    def load(self) -> Any:
        with self.blamed():
            return _executed(self.lines)[self.role]

    @contextmanager
    def blamed(self, surely: bool = True) -> Iterator[None]:
        """Gives an error the flag, file and line that it came from.

        Unless it is `surely` this code's, that is only for one that passed through its file.
        """
        try:
            yield
        except (CodeError, SourceError, StorageError):
            raise
        except (Exception, SystemExit) as error:
            # From the text, since that is all that comes back from a DataLoader's worker.
            text = "".join(traceback.format_exception(error))
            if self.home is None or not (surely or f'File "{self.home}' in text):
                raise
            raise CodeError(f"--{self.role} {self.label} {self._explained(error, text)}") from error

    def _explained(self, error: BaseException, text: str) -> str:
        frames = re.findall(r'File "(.*?)", line (\d+)', text)
        theirs = [(file, line) for file, line in frames if file.startswith(str(self.home))]
        name = self.label.rpartition(":")[2]
        if not theirs and re.search(rf"(cannot import name|KeyError:) '{name}'", text):
            return f"is missing: {self.home} defines no {name}. Check the name."
        reason = str(error) if isinstance(error, Error) else text.strip().splitlines()[-1]
        file, line = theirs[-1] if theirs else (str(self.home), _line_defining(self.home, name))
        place = f"{file}, line {line}" if line else file
        return f"failed at {place}: {reason.rstrip('.')}. Correct that, and run again."


@cache
def _executed(lines: str) -> dict[str, Any]:
    # Or a __pycache__ would be left beside the user's file.
    sys.dont_write_bytecode = True
    names: dict[str, Any] = {}
    exec(lines, names)
    return names


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _searching(folder: Path) -> str:
    return f"import sys\nsys.path.insert(0, {str(folder)!r})\n"


def _importing(module: str, name: str, role: str) -> str:
    return f"from {module} import {name}" + (f" as {role}" if name != role else "")


def _location(module: str, folder: Path | None = None) -> str | None:
    """A module's file or a package's folder, in `folder` or else wherever Python would look."""
    try:
        spec = PathFinder.find_spec(module, [str(folder)]) if folder else find_spec(module)
    except ValueError:  # __main__ has no spec.
        return module
    return next(iter(spec.submodule_search_locations or ()), spec.origin) if spec else None


def _line_defining(file: str | None, name: str) -> int | None:
    """For an error that arose within a library, such as in a Compose of its steps."""
    if file is None or not os.path.isfile(file):
        return None
    lines = Path(file).read_text(errors="replace").splitlines()
    found = (n for n, line in enumerate(lines, 1) if re.match(rf"(def |class )?{name}\b", line))
    return next(found, None)
