"""No test can hang: every call that waits states a deadline, and pytest-timeout ends a test that loops."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEED_A_TIMEOUT = {
    "subprocess": {"run", "call", "check_call", "check_output"},
    "requests": {"get", "post", "put", "delete", "head", "request"},
}
WAIT_FOR_EVER_WITHOUT_ARGUMENTS = {"wait", "join", "result", "communicate", "acquire"}


def endless_waits(code, need_a_timeout=NEED_A_TIMEOUT):
    """Yield the lines on which `code` waits without a deadline."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            name, keywords = node.func.attr, {keyword.arg for keyword in node.keywords}
            is_listed = name in need_a_timeout.get(ast.unparse(node.func.value), ())
            if "timeout" not in keywords and (is_listed or (name in WAIT_FOR_EVER_WITHOUT_ARGUMENTS and not node.args)):
                yield node.lineno
        elif isinstance(node, ast.While):
            loop = ast.unparse(node)
            if "sleep(" in loop and "monotonic(" not in loop:
                yield node.lineno


@pytest.mark.parametrize("code", ["subprocess.run(x)", "thread.join()", "while busy():\n    time.sleep(1)"])
def test_a_wait_without_a_deadline_is_seen(code):
    assert list(endless_waits(code)) == [1]


def test_every_wait_has_a_deadline():
    files = [*(ROOT / "tests").rglob("*.py"), ROOT / "benchmarks" / "server.py"]
    found = []
    for file in files:
        # In the app's tests, conftest.py gives every request a deadline, also those of MONAI Label's own client.
        rules = NEED_A_TIMEOUT | {"requests": set()} if file.parent.name == "app" else NEED_A_TIMEOUT
        found += [f"{file}:{line}" for line in endless_waits(file.read_text(encoding="utf-8"), rules)]
    assert found == []
