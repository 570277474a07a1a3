"""Any one file of a copy: a picture, a list or an annotation that is kept true, or itself."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fmtbench.conversion.folder import pictures
from fmtbench.conversion.folder.paths import redirected, require_inside
from fmtbench.conversion.folder.records import json_document, json_lines
from fmtbench.conversion.folder.scales import Scales
from fmtbench.conversion.folder.settings import CopySettings, UntrueError
from fmtbench.conversion.folder.tables import table_document
from fmtbench.conversion.folder.tree import Tree
from fmtbench.conversion.folder.voc import xml_document
from fmtbench.conversion.prepare import BadSampleError
from fmtbench.core.errors import (
    SourceError,
    StorageError,
    UsageError,
    blame_machine,
    cause,
    parse_failure,
)
from fmtbench.images import codec
from fmtbench.sources.annotations.coco import MOST_BYTES
from fmtbench.sources.files.lines import read_document
from fmtbench.storage.files import read_whole
from fmtbench.storage.unpacked import as_given

# From the key and the text of a list or an annotation, its new text.
Edit = Callable[[str, str], str]
# What became of a file that is no picture.
AS_IS, UPDATED = "as is", "updated"
_PARSERS = {
    ".json": json_document,
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".xml": xml_document,
}
# Text that describes no image, though it may hold paths.
_PROSE = (".md", ".rst", ".html", ".py", ".ipynb", ".sh", ".log", ".bib", ".yaml", ".yml", ".toml")
# Files that no dataset reads as annotations. YOLO makes its cache again when the images change.
_HARMLESS = (".pdf", ".docx", ".zip", ".tar", ".tgz", ".wav", ".mp3", ".flac", ".pyc", ".cache")


class Files:
    def __init__(self, tree: Tree, settings: CopySettings, target: Path) -> None:
        """`target` is where the copy will be."""
        self._tree, self._settings, self._target = tree, settings, os.path.abspath(target)
        self._scales = Scales(tree, settings)

    def copied(self, key: str, is_picture: bool) -> tuple[bytes | None, str]:
        """Its bytes in the copy, or None for the source's own, and what became of it."""
        if self._settings.leaves(key):
            return None, pictures.KEPT if is_picture else AS_IS
        if not is_picture:
            return self.document(key, self._scaled if self._settings.resize else None)
        with self._naming(key) as path:
            return self._picture(key, path)

    def document(self, key: str, edit: Edit | None) -> tuple[bytes | None, str]:
        """As `copied`, for a file that is no picture."""
        with self._naming(key) as path:
            try:
                return self._document(key, path, edit)
            except UsageError:
                raise
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
                raise UntrueError(f"it cannot be read ({parse_failure(error):.200})") from None

    @contextmanager
    def _naming(self, key: str) -> Iterator[str]:
        try:
            yield (path := os.path.join(self._tree.top, key))
        except UntrueError as error:
            raise SourceError(
                f"Cannot keep {as_given(path)} true in the copy: {error}. To copy it unchanged all "
                f"the same, pass --as-is {shlex.quote(key)}, or a pattern for several."
            ) from None

    def _scaled(self, key: str, text: str) -> str:
        parse = _PARSERS.get(os.path.splitext(key)[1].lower(), table_document)
        return parse(key, text, self._scales)

    def _picture(self, key: str, path: str) -> tuple[bytes, str]:
        try:
            return pictures.copied(key, data := read_whole(path), self._settings)
        except (UntrueError, SourceError):
            raise
        except StorageError as error:
            blame_machine(error, f"copy {path}")
            if not self._tree.top.is_dir():  # Its storage has gone, which is no fault of one file.
                raise
            raise BadSampleError(as_given(str(error))) from error
        except Exception as error:  # Decoders raise nearly anything on damaged input.
            blame_machine(error, f"copy {path}")
            reason = codec.failure(data, error)
            raise BadSampleError(f"Cannot decode {as_given(path)}: {reason}.") from error

    def _document(self, key: str, path: str, edit: Edit | None) -> tuple[bytes | None, str]:
        suffix = os.path.splitext(key)[1].lower()
        if not os.path.isfile(path):
            raise BadSampleError(f"Cannot copy {as_given(path)}: there is no such file.")
        if suffix in _HARMLESS or (charset := self._charset(path)) is None:
            if self._settings.resize and suffix not in _HARMLESS:
                raise UntrueError("it is not text, and could hold masks, sizes or coordinates")
            return None, AS_IS
        text = read_document(Path(path), MOST_BYTES).decode(charset, "surrogateescape")
        mark, new = "\ufeff" * text.startswith("\ufeff"), text.removeprefix("\ufeff")
        if suffix not in _PROSE:
            require_inside(key, new, self._tree.top, self._settings.root)
            new = edit(key, new) if edit else new
        if (new := mark + redirected(new, suffix, self._tree, self._target)) == text:
            return None, AS_IS
        return new.encode(charset, "surrogateescape"), UPDATED

    def _charset(self, path: str) -> str | None:
        """One in which its bytes come back as they are, or None if it is not text."""
        try:
            with open(path, "rb") as file:
                start = file.read(4096)
        except OSError as error:
            raise SourceError(f"Cannot read {path}: {cause(error)}. Make it readable.") from error
        if start.startswith((b"\xff\xfe", b"\xfe\xff")):
            return "utf-16-le" if start[0] == 0xFF else "utf-16-be"
        return None if b"\0" in start else self._settings.charset or "utf-8"
