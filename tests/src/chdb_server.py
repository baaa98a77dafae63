"""Puts ClickHouse's HTTP interface, as far as tracer uses it, in front of chdb: chdb_server.py PORT FOLDER."""

import gzip
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session

# An INSERT would wait for more rows on stdin.
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
FOLDER = Path(sys.argv[2])
SESSION = Session(str(FOLDER / "data"))


def answer(parameters: dict[str, str], body: bytes) -> bytes:
    SESSION.query(f"USE {parameters.get('database', 'default')}")
    if "query" in parameters:
        (FOLDER / "rows").write_bytes(gzip.decompress(body))
        SESSION.query(parameters["query"].replace("FORMAT", f"FROM INFILE '{FOLDER}/rows' FORMAT"))
        return b""
    sql, _, form = body.decode().partition(" FORMAT ")
    result = SESSION.query(sql, form or "TabSeparated")
    return bytes(result.bytes()) if result is not None else b""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            status, text = 200, answer(dict(parse_qsl(urlsplit(self.path).query)), body)
        except RuntimeError as error:
            status, text = 500, str(error).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
