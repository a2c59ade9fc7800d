"""What can be known of the Triton kernels on a CPU. `make triton-check` does the same more widely."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def python(*args, **env):
    command, root = [sys.executable, "-m", *args], Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_kernels_pass_their_tests_in_the_interpreter():
    assert " passed" in python("pytest", "-q", "tests/decode/triton/test_kernels.py", TRITON_INTERPRET="1")


def test_every_kernel_compiles_for_every_gpu_within_its_shared_memory(tmp_path):
    lines = python("tests.decode.triton.compile", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    kernels = [
        "_add_rows",
        "_attend",
        "_embed",
        "_gemm",
        "_gemv",
        "_merge_splits",
        "_normalize",
        "_sample",
        "_write_kv",
    ]
    found = [[word.partition("=")[0] for word in line.split()] for line in lines.splitlines()]
    assert found == [[capability, *kernels] for capability in ("75", "80", "86", "89", "90", "120")]
