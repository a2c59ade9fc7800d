"""Generates with the CPU kernels on other processors, and compares the tokens with this one's.

python -m tests.install.other_cpus aarch64   # under qemu; needs Debian or Ubuntu, but not root
python -m tests.install.other_cpus nehalem   # on x86-64, with kernels compiled for a CPU without AVX
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from slm_cli.text.chat import shared_prefix
from tests.install.journey import GREEDY, NEW_TOKENS, TEXTS, write_hugging_face_folder

ROOT = Path(__file__).parents[2]
DOWNLOADS = ROOT / "build/aarch64"
NOT_NEEDED_TO_GENERATE = {"torch", "datasets", "pyarrow", "plotille"}
NEHALEM = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2"}


def unpack_debian_packages(architecture, names, target):
    """Download packages and all that they depend on into `target`. The system's apt state is untouched."""
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        for folder in ("lists/partial", "archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        options = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Install-Recommends": "false",
            "Dir::State::Lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Debug::NoLocking": "true",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", *names], check=True)
        for package in state.glob("archives/*.deb"):
            subprocess.run(["dpkg", "--extract", package, target], check=True)


def emulated_python():
    """The command and variables of an aarch64 Python with slm's pinned dependencies."""
    system, qemu, site = DOWNLOADS / "system", DOWNLOADS / "qemu", DOWNLOADS / "site"
    if not (DOWNLOADS / "unpacked").exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        host = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        unpack_debian_packages("arm64", ["python3", "libstdc++6", "libgomp1"], system)
        unpack_debian_packages(host, ["qemu-user-static"], qemu)
        (DOWNLOADS / "unpacked").touch()
    interpreter = (system / "usr/bin/python3").resolve()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    needed = [line for line in declared if Requirement(line).name not in NOT_NEEDED_TO_GENERATE]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    uv += ["--python-platform=aarch64-manylinux_2_34", "--only-binary=:all:"]
    uv += [f"--python-version={interpreter.name.removeprefix('python')}"]
    subprocess.run([*uv, "--target", site, "--constraint", ROOT / "constraints.txt", *needed], check=True)
    command = [qemu / "usr/bin/qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", system, interpreter]
    variables = {"PYTHONHOME": str(system / "usr"), "PYTHONPATH": f"{ROOT}{os.pathsep}{site}"}
    machine = [*command, "-c", "import platform; print(platform.machine())"]
    assert subprocess.check_output(machine, env=os.environ | variables, text=True).strip() == "aarch64"
    return command, variables


def generate(python, variables, folder, *options):
    command = [*python, "-m", "slm_cli", "generate", "--backend=cpu", "--prompts-file=prompts.txt"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "SLM_CACHE": str(folder / "cache")} | variables
    out = subprocess.check_output([*command, *GREEDY, "--logprobs", *options], cwd=folder, env=environment)
    return [json.loads(line) for line in out.splitlines()]


def check(got, wanted, is_int8):
    """int8 rounds in its own way on each kind of CPU, so there a near tie may send the text elsewhere."""
    assert len(got["token_ids"]) == len(wanted["token_ids"]) == NEW_TOKENS
    same = shared_prefix(got["token_ids"], wanted["token_ids"])
    assert is_int8 or same == NEW_TOKENS, f"{got}, but {wanted} here"
    for theirs, ours in list(zip(got["logprobs"], wanted["logprobs"], strict=True))[: same + 1]:
        assert abs(theirs - ours) < (0.5 if is_int8 else 1e-3), f"{got}, but {wanted} here"
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cpu", choices=["aarch64", "nehalem"])
    cpu = parser.parse_args().cpu
    python, variables = emulated_python() if cpu == "aarch64" else ([sys.executable], NEHALEM)
    with tempfile.TemporaryDirectory() as scratch:
        folder, prompts = Path(scratch), TEXTS[:3]
        model, tokenizer = write_hugging_face_folder(folder / "fp32")
        model.bfloat16().save_pretrained(folder / "bf16")
        tokenizer.save_pretrained(folder / "bf16")
        (folder / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
        for options in (["--ckpt=fp32"], ["--ckpt=bf16"], ["--ckpt=fp32", "--quantize=int8"]):
            wanted = generate([sys.executable], {}, folder, *options)
            got = generate(python, variables, folder, *options)
            same = [check(*pair, "--quantize=int8" in options) for pair in zip(got, wanted, strict=True)]
            assert sum(same) > len(prompts), f"{options}: {got} on {cpu}, but {wanted} here"
            print(f"{' '.join(options)}: {same} of {NEW_TOKENS} tokens are the same on {cpu}", flush=True)


if __name__ == "__main__":
    main()
