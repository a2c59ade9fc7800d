import errno
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from slm_cli import __version__
from slm_cli.cli.app import app, main
from slm_cli.cli.streams import prepare_streams

COMMANDS = sorted(typer.main.get_command(app).commands)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(slm, command):
    assert f"slm {command}" in slm(command, "--help").out.partition("Example")[2]


@pytest.mark.parametrize("command", [*COMMANDS, "cache clear"])
def test_help_has_every_option_and_no_python_notation(slm, command):
    shown = slm(*command.split(), "--help").out
    assert not re.search(r"<\w|\[\[|\{[A-Z]|x[<>]=", shown)
    found = typer.main.get_command(app)
    for word in command.split():
        found = found.commands[word]
    for param in found.params:
        name = param.opts[0] if param.opts[0].startswith("--") else param.metavar
        assert f"\n  {name} " in shown


def test_help_puts_a_commands_own_options_first(slm):
    shown = slm("generate", "--help").out
    places = [shown.index(f"  {name} ") for name in ("--ckpt", "--prompt", "--temperature", "--base")]
    assert places == sorted(places)
    assert slm("init", "--help").out.startswith("Usage: slm init [OPTIONS] [NAME]\n")
    assert slm("compare", "--help").out.startswith("Usage: slm compare [OPTIONS] RUN...\n")


def test_a_model_given_without_ckpt_gets_the_right_command(slm):
    assert "slm eval --ckpt runs/a" in slm("eval", "runs/a", status=2).err
    assert "slm generate --ckpt runs/a" in slm("generate", "runs/a", "--prompt", "x", status=2).err
    assert "No such option" in slm("generate", "--cpkt", "runs/a", status=2).err
    assert "Usage:" in slm("generate", "runs/a", "--help").out


def test_the_list_of_commands_cuts_off_no_description(slm, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    listed = slm("--help").out.partition("Commands:")[2].partition("Example")[0].strip().splitlines()
    assert len(listed) > 10 and [line for line in listed if line.endswith("...")] == []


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
    assert "--help" not in args or "msgspec" not in imported


@pytest.mark.parametrize("command", COMMANDS)
def test_an_option_that_takes_one_value_cannot_be_given_twice(slm, command):
    for option in typer.main.get_command(app).commands[command].params:
        name = option.opts[0]
        if name.startswith("--") and not option.is_flag and not option.multiple:
            assert f"{name} takes one value" in slm(command, name, "1", f"{name}=1", status=2).err


def test_lists_flags_and_values_that_look_like_options_may_repeat(slm):
    twice = ["--set", "model.n_layer=2", "--set", "model.n_embd=48", "--json", "--json"]
    assert slm("count-params", "tiny", *twice).out.startswith("{")
    assert "nowhere.pt" in slm("generate", "--ckpt=./nowhere.pt", "--prompt", "--prompt", status=1).err
    assert "No such option" in slm("generate", "--unknown", "--unknown", status=2).err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a POSIX shell and /dev/full")
@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("init >&-", 1, "Error: Standard output is closed."),
        ("init >&- 2>&- <&-", 1, ""),
        ("init >/dev/full", 1, "Error: Cannot write the output (No space left on device)."),
        ("--help >/dev/full", 1, "Error: Cannot write the output (No space left on device)."),
        ("count-params tiny >/dev/full", 1, "Error: Cannot write the output (No space left on device)."),
        ("init tiny 2>&- <&-", 0, ""),
        ("init tiny 2>/dev/full", 0, ""),
        ("init unknown 2>&-", 2, ""),
        ("init unknown 2>/dev/full", 2, ""),
    ],
)
def test_closed_and_full_streams(tmp_path, monkeypatch, line, status, message):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    script = f'exec "$0" -m slm_cli {line}'
    done = subprocess.run(["sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith(message)
    assert len(done.stderr.splitlines()) == bool(message)
    assert (tmp_path / "tiny.toml").exists() == (status == 0)


def failing_with(error, monkeypatch):
    def fail():
        raise error

    monkeypatch.setattr("slm_cli.recipe.shipped_recipes", fail)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes"),
        ImportError("libtorch_cpu.so: failed to map segment from shared object"),
    ],
)
def test_running_out_of_memory_is_a_message(slm, monkeypatch, error):
    failing_with(error, monkeypatch)
    assert slm("init", status=1).err.startswith("Error: Out of memory.")


def test_a_fault_of_ours_is_not_disguised(monkeypatch):
    failing_with(KeyError("out of memory"), monkeypatch)
    with pytest.raises(KeyError):
        main(["init"])


def test_windows_gets_its_arguments_as_typed(monkeypatch):
    passed = {}
    monkeypatch.setattr(
        type(typer.main.get_command(app)), "main", lambda *_, **options: passed.update(options)
    )
    with pytest.raises(SystemExit):
        main()
    assert passed["windows_expand_args"] is False


@pytest.mark.parametrize(("platform", "written"), [("win32", "é猫".encode()), ("linux", b"\xe9\\u732b")])
def test_redirected_output_is_utf_8_on_windows(monkeypatch, platform, written):
    out, err = io.BytesIO(), io.BytesIO()
    with monkeypatch.context() as patch:
        patch.delenv("PYTHONIOENCODING", raising=False)
        patch.setattr(sys, "platform", platform)
        patch.setattr(sys, "stdout", io.TextIOWrapper(out, "cp1252"))
        patch.setattr(sys, "stderr", io.TextIOWrapper(err, "cp1252"))
        prepare_streams()
        for stream in (sys.stdout, sys.stderr):
            print("é猫", end="", file=stream, flush=True)
        assert out.getvalue() == err.getvalue() == written
