"""The manual, held against the product."""

import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import pytest
import typer

from slm_cli.arch.config import ModelConfig
from slm_cli.cli.app import app, main
from slm_cli.recipe import SECTIONS, shipped_recipes

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}

# What makes an example quick and offline. A tiny run stands in for the published models.
SHRINK = {
    r"HuggingFaceTB/SmolLM2-135M-Instruct|openai-community/gpt2|\$MODEL": "runs/demo",
    r'load\("runs/quickstart"\)': 'load("runs/demo")',
    r"sample:python": "corpus.txt",
    r"slm train (quickstart|sprint|chat)\b(?!.*train\.steps)": r"\g<0> --set train.steps=3",
    r"slm train (quickstart|sprint)\b": r"\g<0> --data corpus.txt",
    r"--minutes \d+": "--minutes 0.01",
    r"""(train\.steps(?:=|": )\d)0+\b""": r"\1",
}
SLM_LINE = re.compile(r"^(?:\$ |\w+=\S+ )?slm ((?:.*\\\n)*.*)", re.M)


def blocks(name, languages="sh|python"):
    """Those marked sh or python are run. Those marked text are output, or need a network, a GPU or a file."""
    return re.findall(rf"^```({languages})\n(.*?)^```", PAGES[name].read_text("utf-8"), re.M | re.S)


def words(line):
    return shlex.split(line.replace("\\\n", " "), comments=True)


def slm_commands(name):
    """The arguments of each `slm` command on a page, whether or not it can be run here."""
    return [words(line) for _, code in blocks(name, "sh|text") for line in SLM_LINE.findall(code)]


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """All that a page may assume: a text of the reader's own, and the stand-in model."""
    folder = tmp_path_factory.mktemp("reader")
    (folder / "corpus.txt").write_text("".join(page.read_text("utf-8") for page in PAGES.values()), "utf-8")
    settings = ["--set=train.steps=5", "--set=model.block_size=256"]
    with pytest.raises(SystemExit) as stop:
        main(["train", "tiny", f"--data={folder / 'corpus.txt'}", f"--out={folder / 'runs/demo'}", *settings])
    assert not stop.value.code
    return folder


@pytest.mark.skipif(sys.platform == "win32", reason="the examples are for a POSIX shell")
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name)])
def test_the_examples_run(name, readers_folder, tmp_path, monkeypatch, slm):
    """`slm` and Python run in this process, which imports torch once. Only the other lines get a shell."""
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path / "reader"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    variables = {}
    for language, code in blocks(name):
        for pattern, replacement in SHRINK.items():
            code = re.sub(pattern, replacement, code)
        if language == "python":
            exec(code, variables)
            continue
        for index, part in enumerate(SLM_LINE.split(code)):
            if index % 2:
                slm(*words(part))
            elif part.strip():
                subprocess.run(["bash", "-eo", "pipefail", "-c", part], check=True)


@pytest.mark.parametrize("name", PAGES)
def test_every_command_has_only_real_options(name):
    root = typer.main.get_command(app)
    for arguments in slm_commands(name):
        command = root.commands.get(arguments[0], root)
        options = {option for param in command.params for option in param.opts}
        assert {word for word in arguments if word.startswith("--")} <= options, arguments
        assert command is not root or arguments == ["--version"]


def test_the_pages_can_be_followed_in_one_folder():
    """A run or an export is refused, or a run extended, where another page's is in the way."""
    writers = defaultdict(set)
    for name in PAGES:
        outputs = [out for _, code in blocks(name, "python") for out in re.findall(r'out="(.*?)"', code)]
        for command, *arguments in slm_commands(name):
            if "--out" in arguments:
                outputs.append(arguments[arguments.index("--out") + 1])
            elif command == "train":
                outputs.append(f"runs/{Path(arguments[0]).stem}")
            elif command == "convert":
                outputs.append(arguments[1])
        for output in outputs:
            writers[output].add(name)
    assert len(writers) > 20 and {output: names for output, names in writers.items() if len(names) > 1} == {}


def test_the_recipe_reference_lists_exactly_the_schema():
    reference = PAGES["training.md"].read_text("utf-8").partition("## Recipe reference")[2]
    listed = [
        key for cell in re.findall(r"^\| (`\w.*?) \|", reference, re.M) for key in re.findall(r"\w+", cell)
    ]
    schema = {field.name for kind in (ModelConfig, *SECTIONS.values()) for field in fields(kind)}
    assert sorted(listed) == sorted(schema | {"preset"})


def test_every_shipped_recipe_is_described():
    page = PAGES["training.md"].read_text("utf-8")
    assert [name for name in shipped_recipes() if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text("utf-8")):
        target = PAGES[name].parent / (file or name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]
