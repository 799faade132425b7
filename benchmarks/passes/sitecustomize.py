"""Log the forward passes of a program that is otherwise unchanged, for `measurement.counting_passes`.

Python imports this module when it starts, if its folder is on the path. It imports nothing ahead of the program.
"""

import functools
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MODULE, _METHOD = os.environ["BENCHMARK_METHOD"].split(":")
_LOG = Path(os.environ["BENCHMARK_LOG"])


def _logged(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def logged(self: Any, patches: Any, *args: Any, **kwargs: Any) -> Any:
        start, outputs = time.perf_counter(), method(self, patches, *args, **kwargs)
        if not outputs.is_meta:  # Our memory plan makes dry runs.
            with _LOG.open("a") as log:
                print(time.perf_counter() - start, *patches.shape, file=log)
        return outputs

    return logged


class _Finder:
    """This finder lets the others find the module, and wraps the method once the module has been run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_and_wrap(module: Any) -> None:
            run(module)
            class_name, method = _METHOD.split(".")
            owner = getattr(module, class_name)
            setattr(owner, method, _logged(getattr(owner, method)))

        spec.loader.exec_module = run_and_wrap
        return spec


sys.meta_path.insert(0, _Finder())
