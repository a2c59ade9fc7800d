import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from slm_cli.data.cache import mark_in_use, note_run, writer_lock

HOLD = """
import sys
from pathlib import Path
from slm_cli.data.cache import mark_in_use
mark_in_use(Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def tokens(slm, tmp_path, monkeypatch):
    """The prepared folder in a cache that has one entry of each kind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLM_CACHE", "cache")
    Path("a.txt").write_text("one two three " * 100)
    slm("train-tokenizer", "a.txt", "--vocab-size=270")
    save("cache/kernels/0123456789abcdef/slm_linear.bin")
    return Path(json.loads(slm("prepare", "a.txt", "--tokenizer=bytes", "--json").out)["out"])


def save(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("mine")


def kinds(slm):
    return [entry["kind"] for entry in json.loads(slm("cache", "--json").out)["entries"]]


def test_the_listing_has_each_entry_with_its_source_size_and_runs(slm, tokens):
    Path("run").mkdir()
    for run in ("run", "deleted"):
        note_run(tokens, Path(run))
    entry = json.loads(slm("cache", "--json").out)["entries"][0]
    assert (entry["source"], entry["tokens"], entry["runs"]) == ("a.txt", 1400, [str(Path("run").resolve())])
    assert entry["bytes"] == sum(path.stat().st_size for path in tokens.iterdir())
    assert "1.4k tokens of a.txt; used by run" in slm("cache").out
    assert "run, a.txt will be tokenised again" in slm("cache", "clear", entry["id"]).err
    assert kinds(slm) == ["tokenizers", "kernels"]


def test_only_what_is_named_goes_and_nothing_after_a_wrong_name_or_in_a_dry_run(slm, tokens):
    assert "nothing was removed" in slm("cache", "clear", "data", "kernel", status=1).err
    assert "Would remove 3 entries" in slm("cache", "clear", "--dry-run").out
    assert kinds(slm) == ["data", "tokenizers", "kernels"]
    assert len(json.loads(slm("cache", "clear", "a.txt", "kernels", "--json").out)["removed"]) == 2
    assert kinds(slm) == ["tokenizers"]


def test_files_that_slm_did_not_write_stay(slm, tokens):
    mine = ["notes.txt", "data/mine/tokens.bin", f"data/{'a' * 32}/thesis.tex", f"data/{'b' * 32}"]
    mine += ["tokenizers/mine.model", f"kernels/{'c' * 16}/mine.c", "../elsewhere/tokens.bin"]
    mine += [f"data/{'e' * 32}/vocabulary/french.txt", f"data/{'f' * 32}/validation/validation/notes.txt"]
    for name in mine:
        save(f"cache/{name}")
    Path(f"cache/data/{'d' * 32}").symlink_to(Path("elsewhere").resolve())
    assert "Removed 3 entries" in slm("cache", "clear").out
    assert all(Path(f"cache/{name}").exists() for name in mine) and not tokens.exists()


def test_what_another_process_reads_or_writes_stays_until_it_ends(slm, tokens):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, tokens.resolve()], **pipes) as job:
        job.stdout.readline()
        assert "in use now" in slm("cache").out and "a running job uses" in slm("cache", "clear").err
        assert kinds(slm) == ["data"]
        job.kill()
    with writer_lock(tokens):
        assert "Removed 0 entries" in slm("cache", "clear").out
    slm("cache", "clear")
    assert kinds(slm) == []


def test_reading_many_entries_keeps_no_more_files_open(tokens):
    before = len(psutil.Process().open_files())
    for number in range(20):
        mark_in_use(tokens.with_name(f"{number:032}"))
    assert len(psutil.Process().open_files()) <= before


def test_an_interrupted_clearing_does_not_block_preparing_again(slm, tokens, monkeypatch):
    unlink, removed = os.unlink, []

    def all_but_the_last(path, **options):
        if Path(path).name in ("slm-data.json", "tokens.bin", "vocabulary"):
            removed.append(path)
        if len(removed) == 3:
            raise PermissionError(13, "Interrupted")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", all_but_the_last)
        slm("cache", "clear", "data", status=1)
    assert "1.4k tokens" in slm("prepare", "a.txt", "--tokenizer=bytes").out
