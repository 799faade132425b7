"""Serve slices in the obvious way: load the scan and its label whole, with NiBabel. The first line printed is the port.

A slice is packed as ours is. Nothing is checked or measured, and the server has no other routes.
"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import nibabel as nib
import numpy as np
from isal import igzip

volumes: list[np.ndarray] = []


class Slices(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if not volumes:
            volumes.extend(np.asanyarray(nib.as_closest_canonical(nib.load(path)).dataobj) for path in sys.argv[1:])
        query = dict(parse_qsl(urlsplit(self.path).query))
        axis = ("sagittal", "coronal", "axial").index(query["plane"])
        scan, label = (np.moveaxis(each, axis, 0)[int(query["index"]), ::-1, ::-1].T for each in volumes)
        body = igzip.compress(scan.tobytes() + label.astype("<u2").tobytes(), 1)
        self.send_response(200)
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", 0), Slices) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
