PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# pip compiles nothing, so Python must keep the bytecode of the modules that are really used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint soak nodes-check serve-soak serve-check bench gpu-check triton-check finetune-check install-check newest-check floors-check aarch64-check no-avx-check avx512-check

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/slm train quickstart
	$(BIN)/slm generate --ckpt runs/quickstart --prompt 'class ' --seed 1

# Each worker keeps to one thread: they would otherwise fight over the cores.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(READY)
	$(BIN)/python -m tests.train.soak 100

# Two machines under torchrun, of which one is lost. It makes network namespaces, so needs Linux and root.
nodes-check: $(READY)
	$(BIN)/python -m tests.train.nodes

serve-soak: $(READY)
	$(BIN)/python -m tests.serve.soak 10000

# The server against lm-evaluation-harness, and its page in the `chromium` on the path.
serve-check: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt 'lm-eval[api]' playwright
	$(BIN)/python -m tests.serve.clients

# Each installs slm into a new environment and uses it there. Only the first avoids downloading torch.
install-check: $(READY)
	$(BIN)/python -m tests.install.environments unconstrained

newest-check: $(READY)
	$(BIN)/python -m tests.install.environments newest

floors-check: $(READY)
	$(BIN)/python -m tests.install.environments floors

# The CPU kernels on other processors must give this one's tokens.
aarch64-check: $(READY)
	$(BIN)/python -m tests.install.other_cpus aarch64

no-avx-check: $(READY)
	$(BIN)/python -m tests.install.other_cpus nehalem

# The CPU kernels' tests as they run with AVX-512 and VNNI, on a machine that has only AVX2.
avx512-check: $(READY)
	for features in avx512bw,avx512vnni avx512bw avxvnni; do \
		EMULATE=$$features $(BIN)/pytest -p tests.decode.cpu.emulate tests/decode/test_sampler.py \
			tests/decode/cpu/test_backend.py tests/decode/cpu/test_weights.py || exit; \
	done

# llama.cpp is built for this CPU; a generic build would be an unfair peer.
bench: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-binary llama-cpp-python --editable '.[bench]'
	$(BIN)/python -m benchmarks.generate

# The Triton kernels without a GPU, far more widely than `make test`.
triton-check: $(READY)
	TRITON_INTERPRET=1 SLM_WIDE_SWEEP=1 $(BIN)/pytest --quiet tests/decode/triton/test_kernels.py
	$(BIN)/python -m tests.decode.triton.compile --wide

# LoRA and DPO against PEFT and TRL themselves.
finetune-check: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[finetune-peers]'
	$(BIN)/pytest --quiet tests/train/peers.py

# Installs nothing: it uses .venv if there is one, and otherwise the Python on the path.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)
