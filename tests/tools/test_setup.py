"""Tests how `make` finds a Python."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "run.sh"

# Passes for a new Python that has no packages, and says so when asked to make an environment.
NEW_PYTHON = '[ "$1" = -c ] && exit 0; [ "$2" = venv ] && echo "venv by $0"; exit 1'


def install(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def run(tmp_path):
    """Runs the script from a copy, on a machine whose `python3` is too old."""
    install(tmp_path / "bin" / "python3", "exit 1")
    for tool in "dirname", "grep":
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    install(tmp_path / "scripts" / "run.sh", SCRIPT.read_text())
    environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
    command = [tmp_path / "scripts" / "run.sh", "base", "demo.py"]
    return lambda: subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "place",
    [
        "bin/python3.13",
        ".pyenv/versions/3.12.1/bin/python3",
        ".local/share/uv/python/cpython-3.13.2-linux/bin/python3",
    ],
)
def test_a_newer_python_is_found(run, tmp_path, place):
    install(tmp_path / place, NEW_PYTHON)
    assert f"venv by {tmp_path / place}" in run().stderr


def test_with_none_it_says_how_to_get_one(run):
    done = run()
    assert done.returncode == 1
    assert "uv python install 3.12" in done.stderr


def test_a_ready_python_is_used_as_it_is(run, tmp_path):
    install(tmp_path / "bin" / "python3", 'echo "ran $1"')
    done = run()
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "ran demo.py")
    assert not (tmp_path / ".venv").exists()
