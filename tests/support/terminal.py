"""A pseudo-terminal, and the text that a real one would show of what has been written to it."""

import os
import re
import select
import struct
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import pytest


class Terminal:
    """It knows only the codes that the bars may use, and wraps long lines."""

    def __init__(self, master, stream, columns):
        self.stream, self.written, self._master, self._columns = stream, b"", master, columns

    def lines(self):
        while select.select([self._master], [], [], 0.02)[0]:
            self.written += os.read(self._master, 65536)
        rows, row, column = [""], 0, 0
        for code in re.findall(r"\x1b\[[AJK]|.", self.written.decode(errors="ignore"), re.DOTALL):
            if code == "\r":
                column = 0
            elif code == "\x1b[A":
                row -= 1
            elif code in ("\x1b[K", "\x1b[J"):
                rows[row] = rows[row][:column]
                rows = rows[: row + 1] if code == "\x1b[J" else rows
            else:
                if code == "\n" or column == self._columns:
                    row, column = row + 1, 0
                    rows += [""] * (row + 1 - len(rows))
                if code != "\n":
                    rows[row], column = rows[row][:column].ljust(column) + code + rows[row][column + 1 :], column + 1
        return "\n".join(rows).rstrip().splitlines()

    def wait_for(self, pattern):
        """Return the screen once its last line matches."""
        deadline = time.monotonic() + 30
        while not ((lines := self.lines()) and re.search(pattern, lines[-1])):
            assert time.monotonic() < deadline, lines
        return lines


@contextmanager
def in_a_terminal(columns=80, stdout=None):
    """Make stderr a terminal for the block, and stdout too unless another stream is given for it."""
    fcntl, termios = map(pytest.importorskip, ("fcntl", "termios"))
    master, slave = os.openpty()
    with os.fdopen(master, "rb"), os.fdopen(slave, "w", buffering=1, encoding="utf-8") as stream:
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        with redirect_stderr(stream), redirect_stdout(stdout or stream):
            yield Terminal(master, stream, columns)
