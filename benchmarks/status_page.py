"""Time the sections of the status page among many scans, idle and during a Train, beside Slicer's list of the scans."""

import argparse
import statistics
import time
from functools import partial

import psutil
import requests

from benchmarks import apps
from benchmarks.common import cpu_name, scratch_folder
from benchmarks.models import write_model
from benchmarks.server import Server
from benchmarks.studies import time_request, write_studies
from sample_data.phantom import write_phantom

_ORGANS, _REPEATS, _DEADLINE_SECONDS = 12, 15, 1800
_PEER = "/datastore/?output=all"  # Slicer fetches this at each Next Sample.
_ROUTES = (
    *("/", "/status/jobs", "/status/recent", "/status/models", "/status/scans", "/status/scans?search=scan99"),
    *("/status/computer", _PEER),
)


def medians(server: Server) -> dict[str, float]:
    seconds: dict[str, list[float]] = {route: [] for route in _ROUTES}
    for _ in range(_REPEATS):
        for route, each in seconds.items():
            each.append(time_request(partial(requests.get, server.url + route, timeout=600)))
    return {route: statistics.median(each) for route, each in seconds.items()}


def wait_until(server: Server, route: str, text: str, is_shown: bool) -> float:
    """Ask for a section as often as the page does, and return the seconds until it has or lacks the text."""
    start = time.monotonic()
    while (text in requests.get(server.url + route, timeout=600).text) != is_shown:
        if time.monotonic() - start > _DEADLINE_SECONDS:
            raise TimeoutError(f"{route} has not changed as expected.")
        time.sleep(4)
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.status_page", description=__doc__)
    parser.add_argument("--scans", type=int, default=10_000, help="the number of scans, half of which have a label")
    args = parser.parse_args()
    with scratch_folder() as folder:
        write_phantom(scan := folder / "scan.nii.gz", label := folder / "label.nii.gz", 0, (32, 32, 24), (1.5, 1.5, 2))
        model = write_model(folder, "probe", _ORGANS + 1, spacing_mm=2.0)
        info: dict[str, object] = {"label_info": [{"name": f"label_{n}", "idx": n} for n in range(1, _ORGANS + 1)]}
        with apps.ours(model, write_studies(folder / "studies", args.scans, scan, label, info)) as server:
            process, start = psutil.Process(server.process.pid), time.monotonic()
            idle_bytes, columns = process.memory_info().rss, {"While headers are checked": medians(server)}
            wait_until(server, "/status/scans", "yet to be checked", is_shown=False)
            grown = (process.memory_info().rss - idle_bytes) / 2**20
            print(f"{cpu_name()}: all headers are checked in {time.monotonic() - start:.0f} s, with {grown:.0f} MiB.")
            columns["Idle"] = medians(server)
            requests.post(f"{server.url}/train/{apps.MODEL}", json={"max_epochs": 10**6}).raise_for_status()
            wait_until(server, "/status/jobs", "Epochs", is_shown=True)
            columns["During a Train"] = medians(server)
    print(f"| {args.scans:,} scans | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for route in _ROUTES:
        cells = (f"{each[route] * 1000:.0f} ms ({each[route] / each[_PEER]:.2f}×)" for each in columns.values())
        print(f"| `{route}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
