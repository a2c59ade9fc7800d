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


@pytest.mark.parametrize(("nproc", "number"), [("1", signal.SIGTERM), ("2", signal.SIGINT)])
def test_a_signal_saves_and_says_how_to_go_on(here, nproc, number):
    is_fine_tune = nproc == "1"  # which starts itself again, under the lean allocator
    write_tuning_project()
    base = ["--init-from=base.safetensors"] if is_fine_tune else []
    process = started(here, *ENDLESS, "--nproc", nproc, *base)
    if sys.platform == "linux":
        assert (psutil.Process(process.pid).environ().keys() >= LEAN_MALLOC.keys()) == is_fine_tune
    os.killpg(process.pid, number)  # as a terminal or a scheduler does
    err = finish(process, 128 + number)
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
    assert soak(here, kills=2) == 2  # `make soak` makes a hundred


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_two_torchrun_agents_extend_one_process_s_run_of_dpo_with_adapters(here):
    write_tuning_project()
    # Three pairs do not divide between the ranks, and one held-out pair leaves a rank without any.
    settings = ("train.lora_rank=4", "train.batch_tokens=384", "train.micro_batch=1", "train.eval_tokens=1")
    settings += ("train.lr=0.003", "train.log_every=1")
    for folder in ("alone", "run"):
        tune("dpo", *settings, "train.steps=1", out=folder)
    tune("dpo", *settings, "train.steps=4", out="alone")  # the new steps' pairs have yet to be scored
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    extend = ("train", "run", "--device=cpu", "--set=train.steps=4")
    for agent in [start(*extend, launcher=[*torchrun, f"--node-rank={n}"]) for n in (0, 1)]:
        finish(agent)
    assert load_native(here / "run/latest.safetensors").info["ranks"] == 2
    assert_same_curve(here / "run", here / "alone")


def test_the_tasks_of_srun_make_one_run_with_sparse_gradients_and_hand_it_over(here):
    settings = (*UNEVEN, "model.preset=sprint", "model.ngram_rows=5003")
    run(*settings, out="one")
    job = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [start(*command(*settings), env=job | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]
    assert ["Trained in" in finish(task) for task in tasks] == [True, False]
    assert load_native(here / "run/latest.safetensors").info["ranks"] == 2
    for folder in ("one", "run"):
        run(*settings, "train.steps=18", out=folder)
    assert_same_curve(here / "run", here / "one")


def test_a_dead_rank_ends_the_others(here):
    process = started(here, *ENDLESS, "--nproc", "2")
    ranks = [
        child for child in psutil.Process(process.pid).children() if "spawn_main" in "".join(child.cmdline())
    ]
    ranks[1].kill()
    assert "The same command resumes" in finish(process, 1)
    assert not any(rank.is_running() for rank in ranks)
