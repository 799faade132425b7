"""`python run.py test` gets a browser. Scripts stand in for apt and for the browsers on the PATH."""

import os
import subprocess

import pytest

import run
from tests.support.browser import chromium

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs sh")

SNAP_STUB = "echo 'This command needs the snap.' >&2; exit 1"
# It leaves a package where it is told to download. Extracting that gives a program that prints its environment.
APT_GET = 'for word; do case $word in -oDir::Cache=*) : > "${word#*=}/archives/chromium.deb";; esac; done'
DPKG_DEB = """export PATH=/usr/bin:/bin
mkdir -p "$3" && cd "$3" && mkdir -p usr/lib/chromium usr/lib/pulseaudio
: > usr/lib/pulseaudio/libpulsecommon-16.1.so
printf '#!/bin/sh\\nenv\\n' > usr/lib/chromium/chromium && chmod +x usr/lib/chromium/chromium"""


@pytest.fixture
def with_programs(tmp_path, monkeypatch):
    def write(scripts):
        (folder := tmp_path / "bin").mkdir()
        for name, body in scripts.items():
            (folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(folder))

    monkeypatch.setattr(run, "TOOLS", tmp_path / "R&D tools")
    return write


def offering(*packages):
    return "\n".join(f"echo '{name} - a package'" for name in packages)


def test_a_browser_on_the_path_is_used_and_nothing_is_fetched(tmp_path, with_programs):
    with_programs({"chromium-browser": SNAP_STUB, "google-chrome": "true", "apt-get": "exit 1"})
    run.install_chromium()
    assert run.find_chromium() == str(tmp_path / "bin" / "google-chrome")
    assert not run.TOOLS.exists()


def test_debians_browser_is_shown_its_libraries_and_fonts(with_programs):
    with_programs({"apt-get": APT_GET, "apt-cache": offering(*run.CHROMIUM_PACKAGES), "dpkg-deb": DPKG_DEB})
    run.install_chromium()
    printed = subprocess.run([run.find_chromium()], env={"PATH": os.defpath}, capture_output=True, timeout=30).stdout
    unpacked = run.TOOLS / "chromium"
    wanted = {f"LD_LIBRARY_PATH={unpacked}/usr/lib/pulseaudio", f"FONTCONFIG_FILE={unpacked}/fonts.conf"}
    assert wanted <= set(printed.decode().splitlines())
    assert "R&amp;D tools/chromium/usr/share/fonts</dir>" in (unpacked / "fonts.conf").read_text()


def test_where_the_package_is_a_snap_the_install_goes_on_and_the_tests_skip(with_programs, capsys):
    offered = offering("chromium-browser", "fontconfig-config", "fonts-dejavu-core")
    with_programs({"chromium-browser": SNAP_STUB, "apt-get": APT_GET, "apt-cache": offered})
    run.install_chromium()
    assert "apt does not offer chromium, chromium-common" in capsys.readouterr().out
    with pytest.raises(pytest.skip.Exception, match="needs a Chromium that runs"), chromium():
        pass


def test_a_failed_download_ends_the_run_rather_than_skip_the_tests(with_programs):
    apt_get = 'case "$*" in *install*) exit 100;; esac'
    with_programs({"apt-get": apt_get, "apt-cache": offering(*run.CHROMIUM_PACKAGES)})
    with pytest.raises(SystemExit, match="100"):
        run.install_chromium()
    assert run.find_chromium() is None
