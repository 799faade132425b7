"""Report a download from the Hugging Face hub like any other. The hub's client would draw bars of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from lowmem.utils.progress import counting


@contextmanager
def hub_progress(what: str) -> Iterator[type]:
    """Give a `tqdm_class` for `hf_hub_download`."""

    class Bar(tqdm):
        """Xet counts the bytes received, which may be compressed, apart from those written, which come in leaps."""

        monitor_interval = 0  # It needs no thread.

        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, disable=True)
            self._written = self._received = self._reported = initial
            self._advance = stack.enter_context(counting(what, total, "bytes", initial))

        def update(self, n: int = 1) -> None:
            self._written += n
            self._report()

        def update_transfer(self, n: int) -> None:
            self._received += n
            self._report()

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            """The client calls this on any bar that has `update_transfer`."""

        def _report(self) -> None:
            done = max(self._written, min(self._received, self.total or 0))
            self._reported, new = done, done - self._reported
            if new:
                self._advance(new)

    with ExitStack() as stack:
        yield Bar
