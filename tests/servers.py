"""Loopback web servers. They keep connections open, because a new one costs as much as a request."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class KeepAliveHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):  # the client may close the connection without reading the body
            super().handle()

    def respond(self, status, headers=(), body=b""):
        self.send_response(status)
        headers = {"Content-Length": len(body)} | {
            name.title(): value for name, value in dict(headers).items()
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def start_server(handler_class):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()
