"""Serve files to download from 127.0.0.1, with the habits and faults of real servers and proxies."""

import hashlib
import http.server
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Site:
    files: dict = field(default_factory=dict)  # the content of each path
    url: str = ""
    cuts: list = field(default_factory=list)  # after how many bytes each of the next replies breaks off
    ignores: tuple = ()  # the headers that it neither reads nor writes
    page: bytes = b""  # what a proxy sends in place of any file
    before_reply: object = None
    replies: list = field(default_factory=list)  # the path and the first byte of each


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server.site
        if not self.path.startswith("/assets/"):  # GitHub's releases redirect too.
            return self.reply(302, {"Location": f"/assets{self.path}"})
        path = self.path.removeprefix("/assets/")
        if site.page or path not in site.files:
            return self.reply(200 if site.page else 404, {}, site.page)
        content, status, start = site.files[path], 200, 0
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        asked = {name: self.headers[name] for name in ("Range", "If-Range") if name not in site.ignores}
        if asked.get("Range") and asked.get("If-Range", headers["ETag"]) == headers["ETag"]:
            status, start = 206, int(asked["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            if start >= len(content):
                return self.reply(416, {})
        site.replies.append((path, start))
        if site.before_reply:
            site.before_reply()
        return self.reply(status, headers, content[start:], site.cuts.pop(0) if site.cuts else None)

    def reply(self, status, headers, body=b"", cut=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            if name not in self.server.site.ignores:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@contextmanager
def serving(files):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.site = Site(files, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.site
        finally:
            server.shutdown()
