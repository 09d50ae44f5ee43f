"""An HTTP server on loopback that answers late, as an object store does. It is run as a script.

It prints its port, and serves the files named on its command line until its input closes.
`GET /N` returns file N, counting round the list again where N is past its end.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST = "127.0.0.1"
LATENCY, SLOW_LATENCY, SLOW_EVERY = 0.03, 0.3, 100


class Server(ThreadingHTTPServer):
    """Gives each request a thread, so that any number can wait at once."""

    request_queue_size = 1024  # with the default of 5, a burst of connections waits for a second

    def __init__(self, files: list[bytes]) -> None:
        super().__init__((HOST, 0), Handler)
        self.files = files


class Handler(BaseHTTPRequestHandler):
    """Waits, and then sends one file."""

    server: Server

    def do_GET(self) -> None:
        if not self.path[1:].isdecimal():
            self.send_error(404, "Ask for a photo by its number, as in /7")
            return
        number = int(self.path[1:])
        time.sleep(LATENCY if number % SLOW_EVERY else SLOW_LATENCY)
        body = self.server.files[number % len(self.server.files)]
        with contextlib.suppress(ConnectionError):  # a loader may be closed with requests in flight
            self.send_response(200)
            self.send_header("Content-Type", "image/jpeg")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    server = Server([Path(name).read_bytes() for name in sys.argv[1:]])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # returns when the parent ends, even if it is killed
