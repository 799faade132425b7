"""Python runs this in each process that a test starts, since `tests/conftest.py` puts its folder on PYTHONPATH.

Importing torch and MONAI makes a million objects that stay. Searching them for cycles, again and again and once more
at the exit, takes a quarter of the time of such a process.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
