"""The manual, held against the product."""

import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from slm_cli.arch.config import ModelConfig
from slm_cli.recipe import SECTIONS, shipped_recipes

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
PUBLISHED_MODEL = (
    "HuggingFaceTB/SmolLM2-135M-Instruct"  # a tiny run stands in for it, so no network is needed
)


def blocks(name):
    """Those marked sh or python are run; those marked text need a network, a GPU or other files."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", PAGES[name].read_text("utf-8"), re.M | re.S)


@pytest.mark.skipif(os.name == "nt", reason="the examples are for a POSIX shell")
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name)])
def test_the_examples_run(name, tmp_path, monkeypatch, slm):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "corpus.txt").write_text("".join(page.read_text("utf-8") for page in PAGES.values()), "utf-8")
    monkeypatch.setenv(
        "MODEL", "runs/demo"
    )  # a page sets it in its first block, and each block has a new shell
    slm("train", "tiny", "--data=corpus.txt", "--out=runs/demo", "--set=train.steps=5")
    for language, code in blocks(name):
        small = re.sub(r"slm train quickstart\b", r"\g<0> --set train.steps=3", code)
        small = re.sub(r"(?m)--minutes \d+(?!.*--dry-run)", "--minutes 0.01", small)
        small = re.sub(r"train\.steps=(\d)00\b", r"train.steps=\1", small)
        small = re.sub(r"--data sample:python|(?<=slm train sprint )", "--data corpus.txt ", small)
        small = small.replace('"train.steps": 300', '"train.steps": 3').replace(
            '"sample:python"', '"corpus.txt"'
        )
        small = small.replace(PUBLISHED_MODEL, "runs/demo")
        runner = ["bash", "-eo", "pipefail"] if language == "sh" else [sys.executable]
        done = subprocess.run([*runner, "-c", small], capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"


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
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
