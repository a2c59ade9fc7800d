"""Two machines under torchrun, each a network namespace: loses one in mid-run, and resumes.

`make nodes-check` runs it. It needs Linux, root and iproute2. Name scenarios to run only those.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from slm_cli.checkpoint.native import load_native
from tests.runs import assert_identical, command, write_project

ADDRESSES = ("10.213.0.1", "10.213.0.2")
STEPS = 150
SETTINGS = (f"train.steps={STEPS}", "train.save_every=20", "train.eval_every=20", "model.dropout=0.1")
# Each machine trains this vocabulary into a cache of its own, and the two must agree.
SETTINGS += ("tokenizer.vocab_size=300",)
LOST = "Another process of this run has ended, or its machine is out of reach"


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextmanager
def two_machines():
    """The names of two namespaces that a cable joins. Nothing else can be reached from them."""
    names = [f"slm-{os.getpid()}-{number}" for number in (0, 1)]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", "eth0", "up")
        yield names


class Node:
    """torchrun on one machine, in the working directory `folder`."""

    def __init__(self, machine, rank, folder, cache, out):
        self.machine, self._log = machine, cache.with_suffix(".log")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        words = [*torchrun, f"--master-addr={ADDRESSES[0]}", "-m", "slm_cli", *command(*SETTINGS, out=out)]
        environment = os.environ | {"SLM_CACHE": str(cache), "OMP_NUM_THREADS": "1"}
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                ["ip", "netns", "exec", machine, *words], cwd=folder, env=environment, stdout=log, stderr=log
            )

    @property
    def output(self):
        return self._log.read_text()

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                process.kill()
        self.process.wait()


@contextmanager
def running(root, folders, out):
    with two_machines() as machines, ExitStack() as stack:
        nodes = []
        for rank, (machine, folder) in enumerate(zip(machines, folders, strict=True)):
            nodes.append(Node(machine, rank, folder, root / f"cache-{rank}", out))
            stack.callback(nodes[-1].kill)
        yield nodes


def finish(root, folders, out):
    with running(root, folders, out) as nodes:
        for node in nodes:
            assert node.process.wait(300) == 0, "\n".join(each.output for each in nodes)
        return nodes[0].output


def interrupt(root, folders, out, victim, how):
    """Lose a machine once the run has saved. Returns the seconds that the other took to end."""
    with running(root, folders, out) as nodes:
        deadline = time.monotonic() + 300
        while not (folders[0] / out / "previous.safetensors").exists():
            assert nodes[0].process.poll() is None and time.monotonic() < deadline, nodes[0].output
            time.sleep(0.01)
        lost, survivor, start = nodes[victim], nodes[1 - victim], time.monotonic()
        if how == "preempted":
            lost.process.terminate()
        else:
            if how == "unplugged":  # so that not even the closing of its connections gets through
                ip("-n", lost.machine, "link", "set", "eth0", "down")
            lost.kill()
        assert survivor.process.wait(90) != 0
        seconds = time.monotonic() - start
        assert ("Stopped, and saved step" if how == "preempted" else LOST) in survivor.output, survivor.output
        return seconds


SCENARIOS = {  # which machine is lost, how, and whether both see the run folder
    "killed": (1, "killed", True),
    "killed-main": (0, "killed", False),
    "unplugged": (1, "unplugged", False),
    "unplugged-main": (0, "unplugged", True),
    "preempted": (1, "preempted", False),
}


def check(root, names):
    first, second = root / "first", root / "second"
    for folder in (first, second):
        folder.mkdir()
        write_project(folder)
    finish(root, (first, first), "unbroken")
    for name in names:
        victim, how, is_shared = SCENARIOS[name]
        folders = (first, first if is_shared else second)
        seconds = interrupt(root, folders, name, victim, how)
        assert "Resuming from step" in finish(root, folders, name)
        assert_identical(first / name, first / "unbroken")
        assert load_native(first / name / "latest.safetensors").info["ranks"] == 2
        assert not (second / name).exists()
        print(
            f"Machine {victim} {how}, run folder {'shared' if is_shared else 'not shared'}: the other ended "
            f"after {seconds:.0f} s, and the resumed run equals the unbroken one.",
            flush=True,
        )


if __name__ == "__main__":
    if sys.platform != "linux" or os.geteuid():
        sys.exit("Making network namespaces needs Linux and root.")
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch), sys.argv[1:] or SCENARIOS)
