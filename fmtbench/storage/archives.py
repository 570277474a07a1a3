"""The members of a zip or a tar, and unpacking them within limits.

`extractall` has no limits, renames or overwrites in silence, and takes a damaged tar for a short
one. So the libraries only read here, and every file is made by `unpack`.
"""

import os
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from fmtbench.core.errors import Error, SourceError, StorageError, cause
from fmtbench.core.units import show_bytes
from fmtbench.storage.base import STREAM_BUFFER
from fmtbench.storage.files import MAX_FILE_BYTES

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_MEMBERS = 5_000_000
MAX_NAME, MAX_DEPTH = 1024, 64
# An archive may unpack to this much, plus this many times its own size.
FREE_BYTES, MAX_GROWTH = 256 << 20, 100
# What a file or a folder is counted as beside its content, so that empty ones have a limit too.
_BLOCK = 4096
_DAMAGED = "the header of a member is damaged"


class Member(NamedTuple):
    name: str
    # "file", "folder", "link", or "other" for a device or a pipe.
    kind: str
    size: int
    open: Callable[[], Any]
    # Where a link leads, from the folder that it is in.
    target: str = ""


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged header for the end of the archive."""

    # Not `frombuf`, which the later patch releases of Python no longer call.
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError":
                raise
            short = kind in ("EmptyHeaderError", "TruncatedHeaderError")
            raise ValueError("it is truncated" if short else _DAMAGED) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        # Records that only describe the next member are read whole.
        if self.size < 0 or (not self.isreg() and self.size > 1 << 20):
            raise ValueError(_DAMAGED)
        return super()._proc_member(archive)  # type: ignore[misc]


def is_tar_header(head: bytes) -> bool:
    """The oldest kind of tar has no signature, so that is told by its checksum."""
    if re.match(rb"(?s).{257}ustar(\x0000|  \0)", head):
        return True
    stated = re.fullmatch(rb" *([0-7]+)[ \0]*", head[148:156])
    return bool(stated and int(stated[1], 8) == sum(head[:148] + b" " * 8 + head[156:512]))


def is_tar(path: Path) -> bool:
    """By its content, compressed or not."""
    with suppress(Exception), tarfile.open(path, tarinfo=StrictHeader) as archive:
        return archive.next() is not None
    return False


def members_of(archive: Path, charset: str | None = None) -> Iterator[Member]:
    """In their order. One can be opened until the next is taken. `charset` is of their names."""
    is_zip = archive.name.lower().endswith(".zip") and not is_tar(archive)
    if is_zip:
        return _of_zip(archive, charset)
    # Nearly all tars are in UTF-8, whatever the character set of a list that they hold.
    odd = charset and any(re.search("[\udc80-\udcff]", m.name) for m in _of_tar(archive, None))
    return _of_tar(archive, charset if odd else None)


def _of_tar(path: Path, charset: str | None) -> Iterator[Member]:
    with tarfile.open(path, tarinfo=StrictHeader, encoding=charset or "utf-8") as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if info.size < 0:
                raise ValueError(_DAMAGED)
            require_within_growth(path, info.offset_data + info.size)
            if says_nothing(info):
                continue
            target = info.linkname
            if info.islnk():  # Its target starts from the top of the archive.
                target = "../" * (len(_steps(info.name)) - 1) + "/".join(_steps(target))
            kind = "file" if info.isreg() else "folder" if info.isdir() else "other"
            opener = partial(archive.extractfile, info)
            yield Member(info.name, "link" if target else kind, info.size, opener, target)
        if another_follows(archive.fileobj):
            raise ValueError("it is several tars joined end to end")


def says_nothing(info: tarfile.TarInfo) -> bool:
    """The tar's own label, or the link to itself that a file gets when it is packed twice."""
    return info.type == b"V" or (info.islnk() and info.linkname == info.name)


def another_follows(file: Any) -> bool:
    """Reads what follows a tar's end. Only that shows whether a compressed stream was whole."""
    return is_tar_header(file.read(16 * STREAM_BUFFER).lstrip(b"\0")[:512])


def _of_zip(path: Path, charset: str | None) -> Iterator[Member]:
    # Many programs write UTF-8 and do not set the flag that says so.
    with zipfile.ZipFile(path, metadata_encoding=charset or "utf-8") as archive:
        infos = archive.infolist()
        # Unlike a tar, it says beforehand what it holds.
        _check_totals(path, len(infos), sum(info.file_size + _BLOCK for info in infos))
        for info in infos:
            name, target = info.filename.replace("\\", "/"), ""
            if info.flag_bits & 1:
                raise ValueError(f"its member {name!r} is encrypted")
            # zipfile sets no bound on what one read of the other methods gives.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"its member {name!r} is compressed, and not with deflate")
            if stat.S_ISLNK(info.external_attr >> 16):
                with archive.open(info) as link:
                    target = os.fsdecode(link.read(MAX_NAME))
            kind = "link" if target else "folder" if name.endswith("/") else "file"
            yield Member(name, kind, info.file_size, partial(archive.open, info), target)


def _steps(name: str) -> list[str]:
    steps = [step for step in name.split("/") if step not in ("", ".")]
    if name.startswith("/") or ".." in steps or re.match(r"[A-Za-z]:/", name):
        raise ValueError(f"its member {name!r} is named as a place outside it")
    if len(name) > MAX_NAME or len(steps) > MAX_DEPTH:
        raise ValueError(
            f"the name of its member {name[:60]!r} is beyond the limits of {MAX_NAME:,} characters "
            f"and {MAX_DEPTH} folders"
        )
    return steps


def _check_totals(archive: Path, count: int, size: int) -> None:
    if count > MAX_MEMBERS:
        raise ValueError(f"it has more than the limit of {MAX_MEMBERS:,} members")
    require_within_growth(archive, size)


class TooLargeError(ValueError):
    pass


def require_within_growth(packed: Path, size: int) -> None:
    """`size` is what it has unpacked to so far, or is about to."""
    if size > FREE_BYTES and size > FREE_BYTES + MAX_GROWTH * packed.stat().st_size:
        raise TooLargeError(
            f"it unpacks to more than the limit of 256 MiB plus {MAX_GROWTH} times its own size"
        )


def unpack(archive: Path, folder: Path, charset: str | None) -> None:
    """Into a new folder. Every file gets the archive's time, so that each unpacking is alike."""
    try:
        with closing(members_of(archive, charset)) as members:  # type: ignore[type-var]
            _unpack(archive, members, folder)
    except Error:
        raise
    except UnicodeDecodeError as error:
        raise SourceError(
            f"The names in {archive}, such as {error.object!r:.80}, are not {error.encoding}. Name "
            "their character set, as in --charset gbk, --charset shift_jis or --charset cp437."
        ) from error
    except Exception as error:  # The libraries raise nearly anything on damaged input.
        reason = cause(error)
        if isinstance(error, FileExistsError | NotADirectoryError):
            name = os.path.relpath(error.filename2 or error.filename, folder)
            reason = f"two of its members clash at the name {name!r}"
        raise SourceError(
            f"Cannot unpack {archive}: {reason}. Pack the folder again, or give the folder itself."
        ) from error


def _unpack(archive: Path, members: Iterator[Member], folder: Path) -> None:
    folder.mkdir(parents=True)
    time, free = archive.stat().st_mtime_ns, shutil.disk_usage(folder).free
    made, links, size = {folder}, list[tuple[Path, Member]](), 0
    for count, member in enumerate(members, 1):
        path = folder.joinpath(*_steps(member.name))
        missing, parent = [], path if member.kind == "folder" else path.parent
        while parent not in made and path != folder:
            missing.append(parent)
            parent = parent.parent
        if member.kind == "other":
            raise ValueError(f"its member {member.name!r} is a device or a pipe")
        if member.size > MAX_FILE_BYTES:
            raise ValueError(f"its member {member.name!r} is beyond the limit of 1 GiB")
        size += member.size + _BLOCK * (1 + len(missing))
        _check_totals(archive, count, size)
        if size > free:
            raise StorageError(
                f"{archive} unpacks to more than the {show_bytes(free)} that is free in fmtbench's "
                "cache. Set XDG_CACHE_HOME to a folder on a larger disk."
            )
        for parent in reversed(missing):
            parent.mkdir()
            made.add(parent)
        if member.kind == "link":
            links.append((path, member))
        elif member.kind == "file":
            _copy(member.open(), path)
            os.utime(path, ns=(time, time))
    # Links come last and lie in real folders, so nothing is ever written through one.
    for path, member in links:
        path.symlink_to(member.target)
    for path, member in links:
        if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            raise ValueError(f"its member {member.name!r} is a link to a place outside it")


def _copy(content: IO[bytes], path: Path) -> None:
    with content, open(path, "xb") as file:
        shutil.copyfileobj(content, file, STREAM_BUFFER)
