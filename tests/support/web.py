"""Web servers on loopback whose replies a test writes."""

import contextlib
import http.server
import ssl
import threading
import time


class Request(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers.get("Expect") == "100-continue":  # S3's clients wait for this before they upload
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            self.server.answer(self)

    do_HEAD = do_POST = do_PUT = do_GET

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def drip(self, start):
        """Send the start of a reply, and then single bytes until the client hangs up."""
        self.wfile.write(start)
        while self.wfile.write(b"x"):
            time.sleep(0.01)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(answer=None):
    """Yields a server with its `url` and the `requests` that it has had. `answer` takes each Request."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        vars(server).update(answer=answer, requests=[], url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
