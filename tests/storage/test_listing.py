"""Keys that S3 allows and SeaweedFS would tidy, from a server that only lists."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlparse

import pytest
from servers import s3_environment

from fmtbench.core.urls import Url
from fmtbench.storage.bucket import Bucket
from fmtbench.storage.engine import in_subprocess

KEYS = ["data/", "data/a//b", "data/hdf5/", "data/hdf5/f", "data/lmdb/", "odd//b", "odd/hdf5/f"]
WHEN = "<LastModified>2020-01-01T00:00:00Z</LastModified>"
OBJECT = f"<Contents><Key>{{}}</Key><Size>1</Size>{WHEN}</Contents>"


class Lister(BaseHTTPRequestHandler):
    def do_GET(self):
        query = dict(parse_qsl(urlparse(self.path).query))
        prefix, parts = query.get("prefix", ""), {}
        for key in (k for k in KEYS if k.startswith(prefix) and k > query.get("start-after", "")):
            step, slash, _ = key.removeprefix(prefix).partition("/")
            common = f"<CommonPrefixes><Prefix>{prefix}{step}/</Prefix></CommonPrefixes>"
            parts[common if slash and "delimiter" in query else OBJECT.format(key)] = None
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("prefix", "names"),
    [("data/lmdb", set()), ("data", {"a//", "hdf5", "hdf5/f", "lmdb"}), ("odd", {"//", "hdf5/f"})],
)
def test_folder_markers_and_empty_steps_do_not_block_a_listing(monkeypatch, prefix, names):
    with ThreadingHTTPServer(("127.0.0.1", 0), Lister) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in s3_environment(server.server_port).items():
            monkeypatch.setenv(name, value)
        try:
            assert {*in_subprocess(Bucket(Url(f"s3://b/{prefix}")).listing)} == names
        finally:
            server.shutdown()
