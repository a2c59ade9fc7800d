import subprocess
import sys

import pytest
import typer

from slm_cli import __version__
from slm_cli.cli.app import app

COMMANDS = sorted(typer.main.get_command(app).commands)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(slm, command):
    assert f"slm {command}" in slm(command, "--help").out.partition("Example")[2]


def test_version_and_wrong_usage(slm):
    assert slm("--version").out == f"slm {__version__}\n"
    assert "section.key=value" in slm("train", "tiny", "--set", "steps=3", status=2).err


@pytest.mark.parametrize("args", [["--help"], ["train", "--help"], ["count-params", "cyberslm"], ["init"]])
def test_light_commands_import_nothing_heavy(args):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "slm_cli", *args], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "datasets", "numba", "pyarrow"}
