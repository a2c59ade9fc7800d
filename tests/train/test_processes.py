"""Real processes: signals, kills and several ranks."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from slm_cli.checkpoint.native import load_native
from slm_cli.cli.allocator import LEAN_MALLOC
from tests.runs import column, command, run, start, wait_for
from tests.train.soak import soak
from tests.train.tuning import tune, write_tuning_project

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")

ENDLESS = command("train.steps=1e6")
# Seven sequences do not divide between two ranks, and one held-out window leaves a rank without any.
UNEVEN = ("train.batch_tokens=112", "train.micro_batch=2", "train.eval_tokens=16", "train.steps=12")


def finish(process, status=0):
    _, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    assert "Traceback" not in err
    return err


def started(here, *args):
    process = start(*args, start_new_session=True)
    wait_for((here / "run/latest.safetensors").exists, process)
    return process


def assert_same_curve(first, second):
    for name in ("loss", "val_loss"):
        assert column(first, name) == pytest.approx(column(second, name), abs=2e-3)


def test_two_ranks_share_dpo_with_adapters(here):
    write_tuning_project()
    # Three pairs do not divide between the ranks, and one held-out pair leaves a rank without any.
    settings = ("train.lora_rank=4", "train.batch_tokens=384", "train.micro_batch=1", "train.eval_tokens=1")
    settings += ("train.steps=3", "train.lr=0.003", "train.precision=fp32")
    tune("dpo", *settings, out="alone")
    options = ("--init-from=base.safetensors", "--data=dpo.jsonl", "--out=run", "--device=cpu", "--nproc=2")
    finish(start("train", "dpo", *options, *(f"--set={setting}" for setting in settings)))
    assert_same_curve(here / "run", here / "alone")


@pytest.mark.parametrize("nproc", ["1", "2"])
def test_ctrl_c_saves_and_says_how_to_go_on(here, nproc):
    process = started(here, *ENDLESS, "--nproc", nproc)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    err = finish(process, 130)
    assert f"saved step {load_native(here / 'run/latest.safetensors').step:,} of" in err
    assert "The same command goes on" in err


def test_ctrl_c_twice_leaves_at_once_with_the_last_save_whole(here):
    script = (
        "import signal; from tests.runs import At, run\n"
        "run(callback=At(7, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 130
    assert load_native(here / "run/latest.safetensors").step == 5


def test_kills_at_random_instants_lose_nothing(here):
    assert soak(here, kills=3) == 3


def test_two_ranks_follow_one_and_hand_the_run_over(here):
    run(*UNEVEN, out="one")
    finish(start(*command(*UNEVEN), "--nproc", "2"))
    assert_same_curve(here / "run", here / "one")
    for folder in ("one", "run"):
        run(*UNEVEN, "train.steps=18", out=folder)
    assert_same_curve(here / "run", here / "one")


def test_two_torchrun_agents_resume_the_run_of_one_process(here):
    for folder in ("one", "run"):
        run(*UNEVEN, out=folder)
    run(*UNEVEN, "train.steps=18", out="one")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    agents = [
        start(*command(*UNEVEN, "train.steps=18"), launcher=[*torchrun, f"--node-rank={n}"]) for n in (0, 1)
    ]
    for agent in agents:
        finish(agent)
    assert_same_curve(here / "run", here / "one")


def test_the_tasks_of_srun_make_one_run(here):
    run(*UNEVEN, out="one")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    job = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    tasks = [start(*command(*UNEVEN), env=job | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]
    assert ["Trained in" in finish(task) for task in tasks] == [True, False]
    assert load_native(here / "run/latest.safetensors").info["ranks"] == 2
    assert_same_curve(here / "run", here / "one")


def test_a_dead_rank_ends_the_others(here):
    process = started(here, *ENDLESS, "--nproc", "2")
    ranks = [
        child for child in psutil.Process(process.pid).children() if "spawn_main" in "".join(child.cmdline())
    ]
    ranks[1].kill()
    assert "The same command resumes" in finish(process, 1)
    assert not any(rank.is_running() for rank in ranks)


@pytest.mark.skipif(sys.platform != "linux", reason="tunes glibc")
def test_a_fine_tune_goes_on_under_the_lean_allocator(here):
    run(out="base")
    process = started(here, *ENDLESS, "--init-from=base")
    environment = psutil.Process(process.pid).environ()
    process.terminate()
    finish(process, 143)
    assert environment.keys() >= LEAN_MALLOC.keys()
