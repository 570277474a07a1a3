"""fmtbench writes its own tar headers, so they are held against the library's."""

import io
import tarfile

import pytest
import webdataset


@pytest.mark.parametrize("encoding", ["raw", "original", "png"])
def test_a_shard_has_the_bytes_that_webdataset_would_write(converted, encoding):
    path, expected = converted(encoding) / "webdataset" / "shard-00001.tar", io.BytesIO()
    with tarfile.open(path) as ours, webdataset.TarWriter(expected, encoder=False, mtime=0) as tar:
        for number, member in enumerate(ours):
            key, suffix = f"shard-00001-{number // 2:09d}", member.name.partition(".")[2]
            tar.write({"__key__": key, suffix: ours.extractfile(member).read()})
    assert number == 39
    assert path.read_bytes() == expected.getvalue()
