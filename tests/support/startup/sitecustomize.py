"""Python runs this in each process that a test starts, since `tests/conftest.py` puts its folder on PYTHONPATH.

Importing torch and MONAI makes a million objects that stay. Searching them for cycles, again and again and once more
at the exit, takes a quarter of the time of such a process. Another quarter goes to packages that MONAI imports
only because they are installed.
"""

import atexit
import gc
import sys

_UNUSED_BY_OUR_MONAI = {"gdown", "matplotlib", "mlflow", "pandas", "sklearn", "torchvision"}


class _FewerOptionalImports:
    """MONAI's `optional_import` does not find the unused packages. Any other code can still import them."""

    @staticmethod
    def find_spec(name, *_):
        if name in _UNUSED_BY_OUR_MONAI:
            caller = sys._getframe(1)
            while caller.f_globals["__name__"].startswith("importlib"):
                caller = caller.f_back
            if caller.f_code.co_name == "optional_import":
                raise ModuleNotFoundError(f"{__file__} hides {name} from MONAI.", name=name)


gc.set_threshold(200_000)
atexit.register(gc.freeze)
sys.meta_path.insert(0, _FewerOptionalImports)
