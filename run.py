"""Set up `.venv` if need be, then run the demo or the tests. This needs nothing but Python 3.10 to 3.12.

python run.py demo [--no-serve]   train on phantoms, segment one, and serve them to Slicer
python run.py test [PYTEST ARGS]  ruff, mypy and pytest
python run.py test --quick        ruff, and the tests that are not marked slow
python run.py install             only the set-up
"""

import argparse
import hashlib
import html
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
INTERPRETER = "Scripts/python.exe" if os.name == "nt" else "bin/python"
PYTHON = VENV / INTERPRETER
SLICER_VENV = ROOT / ".venv-slicer"
SLICER = "slicer-core==5.13.31053.0"
TOOLS = ROOT / ".tools"
DEBIAN_PACKAGES = ("dicom3tools", "orthanc", "orthanc-dicomweb", "plastimatch")
DEBIAN_PROGRAMS = ("usr/bin/dciodvfy", "usr/sbin/Orthanc", "usr/bin/plastimatch")
CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
# Ubuntu has no chromium-common. Its package only installs a snap, which takes root.
CHROMIUM_PACKAGES = ("chromium", "chromium-common", "fontconfig-config", "fonts-dejavu-core")
FONTS = """<fontconfig>
  <dir>{share}/fonts</dir>
  <cachedir>{share}/font-cache</cachedir>
  <include>{share}/fontconfig/conf.avail/49-sansserif.conf</include>
  <include>{share}/fontconfig/conf.avail/60-latin.conf</include>
</fontconfig>
"""


def call(*command: str | Path) -> None:
    """Run a command, and end with its status if it fails."""
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:  # the child got Ctrl+C as well; let it clean up
                continue
    if process.returncode:
        sys.exit(process.returncode)


def torch_for_this_gpu() -> list[str]:
    """Return pip's arguments for torch, or none where there is no GPU or PyPI's own build suits it."""
    sys.path.insert(0, str(ROOT / "transforms"))
    from lowmem.devices.torch_builds import installed_gpus, suitable_build

    build = suitable_build(installed_gpus())
    return build.pip_arguments if build and not build.is_on_pypi else []


def install() -> None:
    stamp, torch = VENV / "installed.txt", torch_for_this_gpu()
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "setup.cfg").read_bytes() + "".join(torch).encode()).hexdigest()
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    if not PYTHON.exists():
        if not (3, 10) <= sys.version_info[:2] <= (3, 12):
            sys.exit(f"MONAI Label needs Python 3.10, 3.11 or 3.12, and this is {sys.version.split()[0]}.")
        call(sys.executable, "-m", "venv", VENV)
    print(f"Installing into {VENV}. The first time, this downloads several GB.", flush=True)
    # The pip that Python 3.11 and older ship with searches monailabel's dependencies without end.
    call(PYTHON, "-m", "pip", "install", "--upgrade", "pip>=25")
    if torch:
        call(PYTHON, "-m", "pip", *torch)
    call(PYTHON, "-m", "pip", "install", "--editable", ".[dev]")
    stamp.write_text(wanted)


def install_slicer() -> None:
    """Install Slicer's libraries for the tests. They bring NumPy 2 and an ITK of their own, so they are kept apart."""
    stamp = SLICER_VENV / "installed.txt"
    if platform.machine().lower() not in ("x86_64", "amd64") or (stamp.exists() and stamp.read_text() == SLICER):
        return
    call(PYTHON, "-m", "venv", SLICER_VENV)
    call(SLICER_VENV / INTERPRETER, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", SLICER)
    stamp.write_text(SLICER)


def install_debian_programs() -> None:
    """Unpack the programs that check our DICOM.

    Installing them would need root, and would start Orthanc as a service that listens on the network.
    """
    stamp, wanted, unpacked = TOOLS / "installed.txt", " ".join([str(TOOLS), *DEBIAN_PACKAGES]), TOOLS / "root"
    if not shutil.which("apt-get") or (stamp.exists() and stamp.read_text() == wanted):
        return
    shutil.rmtree(TOOLS, ignore_errors=True)
    if missing := unpack(DEBIAN_PACKAGES, unpacked):
        sys.exit(f"The tests need {', '.join(missing)}, which apt does not offer on this system.")
    dictionaries = [path for name in ("dicom", "private") for path in unpacked.glob(f"usr/share/*dcmtk*/{name}.dic")]
    for program in DEBIAN_PROGRAMS:
        write_launcher(unpacked, program, DCMDICTPATH=dictionaries)
    stamp.write_text(wanted)


def install_chromium() -> None:
    """Unpack Debian's Chromium and a font, unless there is a browser already. Playwright then downloads none."""
    if not shutil.which("apt-get") or find_chromium():
        return
    unpacked = TOOLS / "chromium"
    if missing := unpack(CHROMIUM_PACKAGES, unpacked):
        print(f"The browser tests will skip: no Chromium is on the PATH, and apt does not offer {', '.join(missing)}.")
        return
    (fonts := unpacked / "fonts.conf").write_text(FONTS.format(share=html.escape(str(unpacked / "usr/share"))), "utf-8")
    write_launcher(unpacked, "usr/lib/chromium/chromium", FONTCONFIG_FILE=[fonts])


def find_chromium() -> str | None:
    """Return the browser that was unpacked here, or else one on the PATH that runs. A stub for a snap does not."""
    if (launcher := TOOLS / "bin" / "chromium").exists():
        return str(launcher)
    for path in filter(None, map(shutil.which, CHROMIUM_NAMES)):
        if subprocess.run([path, "--version"], capture_output=True, timeout=120).returncode == 0:
            return path
    return None


def unpack(packages: Sequence[str], folder: Path) -> list[str]:
    """Unpack Debian packages, with what they need and this machine lacks. If apt does not offer some, return those."""
    downloads = TOOLS / "apt"
    for stale in (folder, downloads):
        shutil.rmtree(stale, ignore_errors=True)
    for name in ("lists", "archives"):
        (downloads / name / "partial").mkdir(parents=True)
    own = [f"-oDir::State::Lists={downloads / 'lists'}", f"-oDir::Cache={downloads}"]
    call("apt-get", "-qq", *own, "update")
    search = ["apt-cache", *own, "search", "--names-only", f"^({'|'.join(packages)})$"]
    offered = {line.split()[0] for line in subprocess.check_output(search, text=True).splitlines()}
    if not (missing := sorted(set(packages) - offered)):
        print(f"Unpacking {', '.join(packages)} into {folder}.", flush=True)
        options = ["-oDebug::NoLocking=1", "--download-only", "--reinstall", "--no-install-recommends"]
        call("apt-get", "-qq", *own, *options, "install", *packages)
        for package in sorted(downloads.glob("archives/*.deb")):
            call("dpkg-deb", "--extract", package, folder)
    shutil.rmtree(downloads)
    return missing


def write_launcher(unpacked: Path, program: str, **paths: Iterable[Path]) -> None:
    """Write a script that starts an unpacked program with its libraries, and with `paths` in its environment."""
    paths["LD_LIBRARY_PATH"] = {library.parent for library in unpacked.glob("**/lib/**/lib*.so*")}
    variables = [f"{name}={':'.join(map(str, sorted(found)))}" for name, found in paths.items() if found]
    (launcher := TOOLS / "bin" / Path(program).name).parent.mkdir(exist_ok=True)
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(["env", *variables, str(unpacked / program)])} "$@"\n')
    launcher.chmod(0o755)


def test(pytest_arguments: list[str], quick: bool) -> None:
    call(PYTHON, "-m", "ruff", "check", ".")
    call(PYTHON, "-m", "ruff", "format", "--check", ".")
    if not quick:
        install_slicer()
        install_debian_programs()
        install_chromium()
        call(PYTHON, "-m", "mypy")
        # Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the source anew.
        call(PYTHON, "-m", "compileall", "-q", "transforms")
    tier = ["-m", "not slow"] if quick else []
    # A third process keeps two cores busy while a test waits for its server.
    call(PYTHON, "-m", "pytest", "-n", "3", "--dist", "loadfile", *tier, *pytest_arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["demo", "test", "install"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the demo or to pytest")
    args = parser.parse_args()

    install()
    if args.command == "demo":
        call(PYTHON, "-m", "sample_data.demo", *args.arguments)
    elif args.command == "test":
        test([word for word in args.arguments if word != "--quick"], quick="--quick" in args.arguments)


if __name__ == "__main__":
    main()
