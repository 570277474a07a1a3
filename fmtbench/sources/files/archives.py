"""A zip or a tar of a folder, given where the folder could be."""

import os
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path

from fmtbench.sources.files.walk import is_litter, named_as_file
from fmtbench.storage.archives import MAX_MEMBERS, SUFFIXES, Member, is_tar, members_of
from fmtbench.storage.unpacked import unpacked

# A tar is told from a WebDataset shard by this many of its first members, within these bytes.
_SNIFFED, _SNIFFED_BYTES = 256, 64 << 20
_MOST_ENDINGS = 32
_RECORDS = ("json", "pyd", "pkl", "pickle", "mp", "msgpack", "ten")
_NOTE = re.compile(r"(readme|licen[cs]e|copying|citation|notice)\b.*", re.IGNORECASE)


def is_packed_folder(path: Path) -> bool:
    """Whether it is an archive, and not a WebDataset shard."""
    if not os.path.isfile(path):
        return False
    status = path.stat()
    return _is_packed_folder(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(64)
def _is_packed_folder(path: Path, version: object) -> bool:
    """It may take a pass over the whole archive, and is asked several times."""
    name = path.name.lower()
    if name.endswith(".zip"):
        return True
    if not name.endswith(SUFFIXES):
        return is_tar(path) and _holds_images(path) and not _is_shard(path)
    return not _is_shard(path)


def _holds_images(path: Path) -> bool:
    with suppress(Exception):
        return any(named_as_file(member.name) for member in islice(members_of(path), _SNIFFED))
    return False


def _is_shard(path: Path) -> bool:
    head, size = list[Member](), 0
    with suppress(Exception):  # Whatever then reads it reports the damage.
        for member in islice(members_of(path), _SNIFFED):
            head.append(member)
            if (size := size + member.size) > _SNIFFED_BYTES:
                break
    paths = [Path(member.name) for member in head if member.kind != "folder"]
    paths = [path for path in paths if not any(map(is_litter, path.parts))]
    if any(path.suffix == ".cls" for path in paths):
        return True
    return _begins_as_a_shard(path, head, paths) or _has_scattered_samples(path)


def _begins_as_a_shard(path: Path, head: list[Member], paths: list[Path]) -> bool:
    # In a shard, neighbours share the name before the first dot, with the same few endings.
    keys = [path.parent / path.name.partition(".")[0] for path in paths]
    endings = Counter(path.name.partition(".")[2] for path in paths)
    runs = 1 + sum(one != other for one, other in pairwise(keys))
    # A program that writes shards makes no entries for folders or links, and `tar` does.
    if any(member.kind != "file" for member in head):
        del endings["txt"], endings["xml"]  # These lie beside a folder's images too.
    elif len({key.parent for key in keys}) <= 1:
        if len(endings) > _MOST_ENDINGS or any(key.name == "metadata" for key in keys):
            return False
        # Images alone in one folder may be the first of several classes.
        flat = all(len(key.parts) == 1 for key in keys) and not _is_numbered_after_a_dot(paths)
        if _is_one_folder(path) if runs == len(keys) else flat:
            return True
    # "cat.1.jpg" and "cat.2.jpg" are two images, and not two fields of one.
    usual = [end for end, count in endings.items() if 2 * count > runs and not end[:1].isdigit()]
    if len(usual) > 1 and 4 * runs <= 3 * len(keys):
        return True
    # Members such as "1.image.pyd" are no folder's. Annotations may come before a folder's images.
    return len(head) < _SNIFFED and not any(named_as_file(path.name) for path in paths)


def _is_numbered_after_a_dot(paths: list[Path]) -> bool:
    names = [path.name for path in paths if named_as_file(path.name)]
    return bool(names) and all(re.fullmatch(r"\D+\.\d+\.\w+", name) for name in names)


def _has_scattered_samples(archive: Path) -> bool:
    """`tar` packs a folder in any order, so the members of a sample may lie far apart."""
    images, records, folders = set[str](), set[str](), set[str]()
    with suppress(Exception):
        for member in islice(members_of(archive), MAX_MEMBERS):
            folder, _, name = member.name.rpartition("/")
            key, _, ending = name.partition(".")
            if member.kind == "folder" or not key:
                continue
            if ending == "cls":
                return True
            if ending in _RECORDS:
                records.add(f"{folder}/{key}")
            elif named_as_file(name) and not any(map(is_litter, member.name.split("/"))):
                images.add(f"{folder}/{key}")
                folders.add(folder)
            # In several folders, images have their classes, and what lies beside them is counted.
            if len(folders) > 1:
                return False
    return 2 * len(images & records) > len(images)


def _is_one_folder(archive: Path) -> bool:
    folders = set[str]()
    with suppress(Exception):
        for member in islice(members_of(archive), MAX_MEMBERS):
            if not any(map(is_litter, member.name.split("/"))):
                folders.add(os.path.dirname(member.name))
            if len(folders) > 1:
                return False
    return True


def located(path: Path, charset: str | None = None) -> Path:
    """The path to read. That is another if it is an archive, or leads into one: `all.zip/val`."""
    if is_packed_folder(path):
        return _packed_folder(path, charset)
    for archive in () if os.path.lexists(path) else path.parents:
        inside = path.relative_to(archive)
        if (
            archive.name.lower().endswith(SUFFIXES)
            and archive.is_file()
            and ".." not in inside.parts
        ):
            whole = unpacked(archive, charset) / inside
            return whole if whole.exists() else _packed_folder(archive, charset) / inside
    return path


def _packed_folder(archive: Path, charset: str | None) -> Path:
    """Most archives hold the folder that was packed, or the whole path to it, and not its files."""
    folder = top = unpacked(archive, charset)
    while inner := _lone_folder(folder):
        # Further down, a lone folder of files is a class.
        if folder != top and not any(path.is_dir() for path in inner.iterdir()):
            break
        folder = inner
        if archive.name.startswith(f"{folder.name}."):
            break
    return folder


def _lone_folder(folder: Path) -> Path | None:
    entries = (path for path in folder.iterdir() if not is_litter(path.name))
    found = [*islice((p for p in entries if p.is_dir() or not _NOTE.fullmatch(p.name)), 2)]
    lone = len(found) == 1 and found[0].is_dir() and not found[0].is_symlink()
    return found[0] if lone else None
