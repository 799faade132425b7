"""A small web server on 127.0.0.1, which stands for another site or a login service."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def answering(reply, media_type):
    """Yield the server's URL. `reply` gets each request's body as text, and gives bytes, or None to refuse."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = reply(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            self.send_response(401 if content is None else 200)
            self.send_header("Content-Type", media_type)
            self.end_headers()
            self.wfile.write(content or b"")

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
