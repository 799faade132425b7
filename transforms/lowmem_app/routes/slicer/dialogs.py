"""Word the dialogs, and remember what each person has been told."""

import textwrap
import threading
import time
from collections.abc import Hashable, Mapping, Sequence

from fastapi.responses import PlainTextResponse

_MOST_SHOWN, _MOST_CHARACTERS = 6, 500  # a dialog has no scroll bar, and its button has to stay on the screen
_MOST_REMEMBERED = 10_000


class Told:
    """This remembers a warning for `seconds` after it was shown."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._lock = seconds, threading.Lock()
        self._times: dict[Hashable, float] = {}  # the oldest first

    def news(self, warnings: Mapping[str, Hashable]) -> list[str]:
        """Return the warnings that are new under their keys. Those that fit in a dialog count as told from now on."""
        with self._lock:
            now, fresh = time.monotonic(), []
            for text, key in warnings.items():
                if (last := self._times.get((key, text))) is None or now - last > self._seconds:
                    fresh.append(text)
                    if len(fresh) <= _MOST_SHOWN:
                        self._times.pop((key, text), None)
                        self._times[key, text] = now
            while len(self._times) > _MOST_REMEMBERED:
                del self._times[next(iter(self._times))]
            return fresh


def as_list(messages: Sequence[str]) -> str:
    shown = [each if len(each) <= _MOST_CHARACTERS else f"{each[:_MOST_CHARACTERS]}…" for each in messages]
    more = [f"And {len(shown) - _MOST_SHOWN:,} more, which the status page shows."] if shown[_MOST_SHOWN:] else []
    return "\n\n".join(f"• {each}" for each in (*shown[:_MOST_SHOWN], *more))


def dialog(opening: str, messages: Sequence[str], advice: str) -> PlainTextResponse:
    """Return a reply whose body Slicer shows below its own words of a failure, and after "Response: "."""
    return PlainTextResponse(f"\n\n{opening}\n\n{as_list(messages)}\n\n{advice}".encode(errors="replace"), 409)


def tooltip(text: str) -> str:
    """Qt does not break the lines of a plain tooltip."""
    return "\n".join(textwrap.fill(line, 100, break_on_hyphens=False) for line in text.split("\n"))
