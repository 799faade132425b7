import ast
import configparser
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions

import pytest
from packaging.utils import canonicalize_name


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.slow
def test_the_wheel_holds_the_package_and_the_whole_app(pytestconfig, tmp_path):
    source = tmp_path / "source"
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info", "model", "logs", "bin")
    for folder in ("transforms", "apps"):
        shutil.copytree(pytestconfig.rootpath / folder, source / folder, ignore=junk)
    expected = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(pytestconfig.rootpath / file, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", source],
        check=True,
        timeout=300,
    )

    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    packed = {re.sub(r".*\.data/data/monailabel/sample-apps", "apps", name) for name in names}
    assert "apps/radiology_lowmem/main.py" in packed
    assert {name.removeprefix("transforms/") for name in expected} <= packed


@pytest.mark.slow
def test_what_is_imported_is_declared(pytestconfig):
    root, setup = pytestconfig.rootpath, configparser.ConfigParser()
    setup.read(root / "setup.cfg")
    declared = set(re.findall(r"^[\w-]+", setup["options"]["install_requires"].lower(), re.MULTILINE))
    files = [*(root / "transforms").rglob("*.py"), *(root / "apps").rglob("*.py")]
    modules = {module.partition(".")[0] for file in files for module in imported_modules(file)}
    outside, owners = modules - sys.stdlib_module_names - {"lowmem", "lowmem_app"}, packages_distributions()
    assert {
        module for module in outside if not declared & {canonicalize_name(name) for name in owners[module]}
    } == set()
