"""A web server on loopback for images. 127.0.0.1 and localhost are two names for it."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ImageHost(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers = {}  # by path: a status, headers and a body. Without a body, it never ends
        self.seen = []  # the path and the headers of each request
        self.is_closing = threading.Event()

    def add(self, path, body=b"", status=200, **headers):
        """Returns its URL."""
        self.answers[path] = status, {name.replace("_", "-"): value for name, value in headers.items()}, body
        return f"http://127.0.0.1:{self.server_port}{path}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        status, headers, body = self.server.answers.get(self.path, (404, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if body is None:
            self.server.is_closing.wait()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_host():
    with ImageHost() as host:
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            yield host
        finally:
            host.is_closing.set()
            host.shutdown()
