"""Measure how fast the viewer scrolls through a scan with its label, and its server's memory, beside whole volumes."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import requests

from benchmarks import apps
from benchmarks.common import label_path, load_nifti, make_parser, workspace
from benchmarks.comparison import with_slices
from benchmarks.measurement import capped_sampler
from benchmarks.models import write_model
from benchmarks.server import Server
from lowmem.review.slices import LONGEST_SIDE
from lowmem.utils.units import GIB, MIB
from tests.support.browser import chromium

TARGET = 10  # slices a second, in each plane of a scan of 500 slices
_AXES = {"axial": 2, "coronal": 1, "sagittal": 0}
_WAIT_SECONDS = 3600
# It moves the slider by one slice whenever the last has been drawn, and returns the slices a second.
_SCROLL = """async ([plane, count]) => {
  const [slider, caption] = ["input", ".caption"].map((part) => document.querySelector(`#${plane} ${part}`));
  let onDrawn = () => {};
  new MutationObserver(() => onDrawn()).observe(caption, { childList: true });
  const start = performance.now();
  for (let n = 0; n < count; n++) {
    slider.value = Math.floor((slider.max - count) / 3) + n + 1;
    slider.dispatchEvent(new Event("input"));
    const wanted = slider.ariaValueText;
    while (!caption.textContent.endsWith(`\\n${wanted}`)) await new Promise((resolve) => (onDrawn = resolve));
  }
  return (1000 * count) / (performance.now() - start);
}"""


@dataclass(frozen=True)
class Scrolled:
    mib: float  # the server's peak above its idle size, from the opening of the scan to the last slice
    opening_seconds: float
    rates: dict[str, float]  # slices a second over HTTP, by plane
    checksum: int  # of all slices


def fetch_slices(url: str, query: dict[str, str], shape: tuple[int, ...], count: int) -> tuple[dict[str, float], int]:
    """Ask for `count` slices of each plane, one after the other. Return the slices a second, and their checksum."""
    rates, checksum = {}, 0
    with requests.Session() as session:
        for plane, axis in _AXES.items():
            start, first = time.monotonic(), (shape[axis] - count) // 2
            for index in range(first, first + count):
                reply = session.get(url, params=query | {"plane": plane, "index": str(index)}, timeout=_WAIT_SECONDS)
                reply.raise_for_status()
                checksum = hash((checksum, reply.content))
            rates[plane] = count / (time.monotonic() - start)
    return rates, checksum


def open_label(server: Server) -> dict[str, str]:
    """Open the scan and its label as the page does, and return the query that names them."""

    def post(route: str, **query: str) -> dict:
        (reply := requests.post(f"{server.url}/review/{route}", params=query, timeout=_WAIT_SECONDS)).raise_for_status()
        return reply.json()

    return {"view": post("label", view=post("scan", scan="scan0")["bare"]["view"], tag="final")["view"]}


def scroll(
    pid: int, url: str, open_it: Callable[[], dict[str, str]], shape: tuple[int, ...], count: int, cap_gib: float
) -> Scrolled:
    with capped_sampler(pid, cap_gib) as memory:
        start, query = time.monotonic(), open_it()
        seconds = time.monotonic() - start
        rates, checksum = fetch_slices(url, query, shape, count)
    return Scrolled(memory.gib_above_idle * GIB / MIB, seconds, rates, checksum)


def scroll_whole_volumes(scan: Path, shape: tuple[int, ...], count: int, cap_gib: float) -> Scrolled:
    script = Path(__file__).parent / "peers" / "whole_volume_viewer.py"
    command = [sys.executable, *map(str, (script, scan, label_path(scan)))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout is not None
            url = f"http://127.0.0.1:{int(process.stdout.readline())}/"

            def load() -> dict[str, str]:
                requests.get(url, params={"plane": "axial", "index": "0"}, timeout=_WAIT_SECONDS).raise_for_status()
                return {}

            return scroll(process.pid, url, load, shape, count, cap_gib)
        finally:
            process.kill()


def scroll_in_chromium(server: Server, count: int) -> dict[str, float]:
    with chromium() as browser, browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        page.set_default_timeout(1000 * _WAIT_SECONDS)
        page.goto(f"{server.url}/review/?scan=scan0")
        page.wait_for_selector("#legend [aria-current=true]")
        return {plane: page.evaluate(_SCROLL, [plane, count]) for plane in _AXES}


@contextmanager
def during_a_run(server: Server) -> Iterator[None]:
    """Keep a Run going for the block, which starts once it has reached its patches."""

    def run() -> None:
        requests.post(f"{server.url}/infer/{apps.MODEL}?image=scan0", data={"params": '{"overlap": 0.9}'})

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            _wait_for_line(server, "Patches of")
            yield
            if running.done():
                raise RuntimeError("The Run has ended before the scrolling.")
        finally:
            server.kill()


@contextmanager
def during_a_train(server: Server) -> Iterator[None]:
    server.client.train_start(apps.MODEL, {"max_epochs": 10**6})
    _wait_for_line(server, "Steps of epoch")
    yield
    server.client.train_stop()


def _wait_for_line(server: Server, text: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS / 6
    while text not in server.log.read_text(errors="replace"):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The server has not logged {text!r}.")
        time.sleep(1)


def rates_text(rates: dict[str, float], peer: dict[str, float] | None = None) -> str:
    ratios = {plane: f" ({rate / peer[plane]:.2f}× whole volumes)" if peer else "" for plane, rate in rates.items()}
    return ", ".join(f"{plane} {rate:.1f}/s{ratios[plane]}" for plane, rate in rates.items())


def studies_with(scan: Path, slices: int, folder: Path) -> Path:
    """Return a copy of the scan with this many slices, in a studies folder with its label."""
    (labels := folder / "labels").mkdir(exist_ok=True)
    label_path(copy := with_slices(scan, slices, folder)).parent.mkdir(parents=True)
    with_slices(label_path(scan), slices, labels).rename(label_path(copy))
    return copy


def main() -> None:
    parser = make_parser("benchmarks.review", __doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[500, 5000], help="the slices of each scan")
    parser.add_argument("--count", type=int, default=100, help="how many slices to scroll through in each plane")
    args = parser.parse_args()
    with workspace(args) as (folder, source):
        model = write_model(folder, "small", 13, 1.5)
        for slices in args.lengths:
            shape = load_nifti(scan := studies_with(source, slices, folder)).shape
            name, peer = "×".join(map(str, shape)), None
            with suppress(requests.ConnectionError):  # It is killed at the cap.
                peer = scroll_whole_volumes(scan, shape, args.count, args.cap)
            with apps.ours(model, scan.parent) as server:
                url, open_it = f"{server.url}/review/slice", partial(open_label, server)
                ours = scroll(server.process.pid, url, open_it, shape, args.count, args.cap)
                print(f"{name}, ours: {ours.mib:.0f} MiB; cached and measured in {ours.opening_seconds:.1f} s")
                if peer:
                    ratio, loading = f"{peer.mib / ours.mib:.1f}× ours", f"loaded in {peer.opening_seconds:.1f} s"
                    print(f"{name}, whole volumes: {peer.mib:.0f} MiB ({ratio}); {loading}")
                else:
                    print(f"{name}, whole volumes: ended at the cap of {args.cap:g} GiB")
                is_comparable = peer and max(shape) <= LONGEST_SIDE  # Ours leaves out rows of a longer scan.
                if peer and is_comparable and ours.checksum != peer.checksum:
                    raise RuntimeError("Our slices are not those of the whole volumes.")
                print(f"{name}, over HTTP: {rates_text(ours.rates, peer.rates if peer else None)}")
                drawn = scroll_in_chromium(server, args.count)
                print(f"{name}, drawn in Chromium: {rates_text(drawn)}; the target at 500 slices is {TARGET}/s")
                if slices == args.lengths[0]:
                    for job, during in (("Train", during_a_train), ("Run", during_a_run)):
                        with during(server):
                            rates = scroll_in_chromium(server, args.count)
                        print(f"{name}, drawn during a {job}: {rates_text(rates)}", flush=True)


if __name__ == "__main__":
    main()
