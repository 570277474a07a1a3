"""The parsers written here, each with sound files to start from. Damage must give fmtbench.Error.

`python tests/fuzz.py NAME [libFuzzer's flags]` runs one under atheris, and `make fuzz` runs all.
test_fuzz.py runs a quick, seeded version.
"""

import contextlib
import os
import struct
import sys
import tempfile
import warnings
from pathlib import Path

TARGETS = ("records", "protobuf", "tar", "lmdb", "pickle", "mindrecord", "list", "annotations")
# An input's first byte chooses which of these files it is.
_ANNOTATIONS = {
    "data.yaml": b"path: ../x\ntrain: [images]\nval: a/list.txt\ntest: ../b\nnames: {0: a}\n",
    "obj.data": b"classes = 1\ntrain = data/list.txt\nnames = list.txt\n",
    "images/a.txt": b"0 .5 .5 .2 .2\n0 .1 .1 .9 .1 .5 .5\n",
    "images/a.json": b'{"shapes": [{"label": "a", "points": [[1, 1], [4, 3]], '
    b'"shape_type": "circle"}], "imageHeight": 8, "imageWidth": 10}',
    "annotations.xml": b'<annotations><meta></meta><image name="a.png" width="10" height="8">'
    b'<box label="a" xtl="1" ytl="1" xbr="4" ybr="3" rotation="9"/><tag label="b"/>'
    b'<polygon label="a" points="1,1;5,2;3,4"/></image></annotations>',
    "metadata.jsonl": b'{"file_name": "images/a.png", "label": 1, "text": "a", "n": [1]}\n',
    "_annotations.csv": b"filename,width,height,class,xmin,ymin,xmax,ymax\na.png,10,8,a,1,1,4,3\n",
}
_LISTS = [
    b"a.png 0 1.5 2\nb c.png 1 3 4\n",
    b'path;label;x\r\n"a.png";cat;1,5\r\nb c.png;dog;2\r\n',
    "\ufeff# a title\nimage\tmask\na.png\ta.png\n".encode("utf-16-le"),
    b"|id|label|age\n0|a|cat|3\n#1|b c|NA|4\n",
    b'"path" "class"\n"1" "a.png" 5\n# a comment\n',
    b'file,caption\na.png,"two\nlines"\n',
    b"data/a.h5\na.h5\n",
]


def seeds(name, folder):
    """Also puts into `folder` the files that a list names."""
    import others

    from fmtbench.formats.mindrecord import write as mindrecord

    if name == "list":
        for image in ("a.png", "b c.png"):
            (folder / image).write_bytes(others.png(others.PIXELS[0]))
        others.WRITERS["hdf5"][0](folder / "a.h5")
        return _LISTS
    if name == "annotations":
        (folder / "images").mkdir()
        (folder / "images/a.png").write_bytes(others.png(others.PIXELS[0]))
        (folder / "classes.txt").write_text("a")
        (folder / "list.txt").write_text("images/a.png")
        each = sorted(enumerate(_ANNOTATIONS.values()), key=lambda pair: pair[0] != 2)
        return [bytes([number]) + data for number, data in each]
    kinds = {"records": "tfrecord", "protobuf": "tfrecord", "tar": ("tar", "tgz")}.get(name, name)
    usual = mindrecord.HEADER_BYTES, mindrecord.PAGE_BYTES
    mindrecord.HEADER_BYTES, mindrecord.PAGE_BYTES = 1024, 1024
    found = []
    for number, kind in enumerate(kind for kind in others.WRITERS if kind.startswith(kinds)):
        # The other version's tree is walked by the library, which trusts it.
        if kind != "lmdb of version 1":
            path = others.WRITERS[kind][0](folder / f"seed-{number}")
            found.append(
                max(path.iterdir(), key=_is_data).read_bytes()
                if path.is_dir()
                else path.read_bytes()
            )
    mindrecord.HEADER_BYTES, mindrecord.PAGE_BYTES = usual
    if name == "tar":
        apart = {"0.png": others.PNGS[0], "1.png": "0.png", "0.cls": b"1", "1.cls": "0.cls"}
        found.append(others.tar_of(folder / "seed-apart", apart).read_bytes())
    if name == "protobuf":
        example = found[0][12 : 12 + struct.unpack_from("<Q", found[0])[0]]
        return [example, others.datum(1, others.PLANES[0].tobytes(), others.PLANES[0].shape)]
    return found


def _is_data(path):
    return path.suffix != ".db", path.name != "lock.mdb", path.name


def attempt(name, folder, data):
    """Whether the data opened and read. Any other outcome than that or fmtbench.Error raises."""
    import fmtbench
    from fmtbench.formats.caffe import parse_datum
    from fmtbench.formats.tfrecord import checksum

    if name == "protobuf":
        with contextlib.suppress(ValueError):  # Its callers name the file.
            parse_datum(data)
        # With sound checksums, or no change would get past them.
        length = struct.pack("<Q", len(data))
        data = length + checksum(length) + data + checksum(data)
    path = source = folder / "input"
    if name == "annotations":
        path, source = folder / [*_ANNOTATIONS][sum(data[:1]) % len(_ANNOTATIONS)], folder
        data = data[1:]
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="ignore"), fmtbench.open(source) as dataset:
            dataset[0], dataset[-1]
    except fmtbench.Error:
        return False
    finally:
        # The next is a new file, since this one may still be mapped.
        path.unlink()
    return True


def main(name, *flags):
    import atheris
    import torch  # noqa: F401 (before the instrumenting begins, which it would slow)

    with atheris.instrument_imports(include=["fmtbench"]):
        import fmtbench.dataset.opening  # noqa: F401
        from fmtbench import formats

        for each in ("lmdb", "mindrecord", "pickle", "tfrecord", "webdataset"):
            _ = formats.load(each).scanner

    os.environ["XDG_CACHE_HOME"] = os.devnull
    # libFuzzer ends the process itself, so the caller gives a TMPDIR to remove afterwards.
    folder, corpus = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    for number, seed in enumerate(seeds(name, folder)):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], *flags, str(corpus)], lambda data: attempt(name, folder, data))
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
