import logging
import os
import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from slm_cli.decode.cpu import native
from tests.decode.cpu.test_backend import some_tokens, torch_logits
from tests.models import random_weights, small_config


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Ask for a kernel as a new process would, from a copy of the sources. Returns what was logged."""
    package = shutil.copytree(Path(native.__file__).parent, tmp_path / "cpu")
    monkeypatch.setattr(native, "__file__", str(package / "native.py"))
    monkeypatch.setenv("SLM_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "slm_cli")

    def start():
        caplog.clear()
        native._fingerprint.cache_clear()
        native._say_once.cache_clear()
        assert native._machine_code("worker.work", (), "probe")
        return caplog.text

    yield start
    native._fingerprint.cache_clear()


def test_compiling_is_announced_and_cached_outside_the_package(start, tmp_path):
    installed = set((tmp_path / "cpu").rglob("*"))
    assert "Compiling" in start()
    assert start() == ""
    assert len(list((tmp_path / "cache").rglob("probe*"))) == 1
    assert set((tmp_path / "cpu").rglob("*")) == installed


def test_no_edit_upgrade_or_other_cpu_gets_stale_code(start, tmp_path, monkeypatch):
    start()
    for name in ("kernels/simd.py", "layout.py"):  # neither holds the kernel itself
        with (tmp_path / "cpu" / name).open("a") as source:
            source.write("# edited\n")
        assert "Compiling" in start()
    monkeypatch.setattr("llvmlite.__version__", "99")
    assert "Compiling" in start()
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "another")
    assert "Compiling" in start()


def test_other_processes_share_the_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("SLM_CACHE", str(tmp_path))
    monkeypatch.setattr(native, "_addresses", {})
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # programs do add paths that are not strings
    monkeypatch.setattr(native, "kernel", lambda *kernel: own.append(kernel))
    own, kernels = [], [("sampling.sample",), ("embedding.look_up", "fp16")]
    native.compile_together(kernels, 2)
    assert [path.name for path in tmp_path.rglob("*.bin")] == ["slm_embedding_look_up_fp16.bin"]
    monkeypatch.setattr(sys, "executable", "/no/python/here")
    native.compile_together([*kernels, ("worker.work",)], 2)
    assert own == kernels[:1] * 2


def test_damaged_code_is_never_loaded(start, tmp_path):
    start()
    (path,) = (tmp_path / "cache").rglob("probe*")
    path.write_bytes(path.read_bytes()[:-1])
    assert "Compiling" in start()
    assert start() == ""


def test_a_cache_that_cannot_be_written_costs_only_time(start, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert "SLM_CACHE" in start()


# Runs the jobs on stdin for the target in the environment. Returns their logits and the kernels' IR.
ELSEWHERE = """
import pickle, sys, numpy as np
from slm_cli.decode.backend import Span
from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.decode.cpu.kernels import build
from slm_cli.decode.cpu import backend, weights
backend._MAX_COMPILERS = 1
weights.CACHED_PARAMETERS, code, results, assemble = 0, [], [], build.assemble
build.assemble = lambda module: code.append(str(module)) or assemble(module)
for config, weights, tokens, quantize in pickle.load(sys.stdin.buffer):
    backend = CpuBackend(config, weights, quantize=quantize, threads=2)
    backend.reserve(1, len(tokens))
    whole = backend.forward([Span(0, 0, tokens, len(tokens))]).copy()
    assert np.array_equal(whole[-1:], backend.forward([Span(0, len(tokens) - 1, tokens[-1:])]))
    results.append(whole)
pickle.dump((results, code), sys.stdout.buffer)
"""


def check_target(cache, cpu, features):
    jobs = []
    for name, quantize in (("cyberslm", None), ("gpt2", "int8")):
        config = small_config(name, n_embd=128, ffn_dim=100, block_size=70)
        weights = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in random_weights(config).items()}
        jobs.append((config, weights, some_tokens(config, 70), quantize))
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "SLM_CACHE": str(cache)}
    output = subprocess.check_output([sys.executable, "-c", ELSEWHERE], input=pickle.dumps(jobs), env=env)
    results, code = pickle.loads(output)
    for (*job, quantize), logits in zip(jobs, results, strict=True):
        np.testing.assert_allclose(
            logits, torch_logits(*job), atol=0.16 if quantize else 3e-3 if "+avx2" in features else 1e-4
        )
    return code


def test_the_generic_target_is_right_and_its_ir_compiles_for_arm(tmp_path):
    code = check_target(tmp_path, "generic", "")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon", opt=1)
    assert len(code) >= 10
    for text in code:
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = arm.triple, str(arm.target_data)
        needed = [function.name for function in module.functions if function.is_declaration]
        assert all(name.startswith("llvm.") and "x86" not in name for name in needed)
        assert arm.emit_object(module)[18] == 183  # the ELF number of AArch64


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not llvm.get_host_cpu_features().get("avx512bw"),
    reason="on other CPUs this target is the host's or cannot run",
)
def test_avx2_is_right(tmp_path):
    code = check_target(tmp_path, "znver3", "+sse2,+ssse3,+avx,+avx2,+fma,+f16c")
    assert any("avx2.pmadd" in text for text in code)
