"""What launchers put in the environment, and how the processes find each other. All on loopback."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from slm_cli.errors import SlmError
from slm_cli.train import rendezvous
from slm_cli.train.distributed import World
from slm_cli.train.folder import RunFolder
from slm_cli.train.mirror import main_ranks_folder
from slm_cli.train.ranks import Ranks, read_ranks
from tests.runs import command, run

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
TWO = {"WORLD_SIZE": "2", "RANK": "0", **MASTER}
SRUN = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}


@pytest.fixture
def environment(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "without RANK and MASTER_ADDR and MASTER_PORT"),
        (TWO | {"MASTER_ADDR": ""}, "without MASTER_ADDR."),
        (TWO | {"MASTER_PORT": ""}, "without MASTER_PORT."),
        (TWO | {"RANK": ""}, "without RANK."),
        (TWO | {"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        (TWO | {"WORLD_SIZE": "0"}, "WORLD_SIZE is '0'"),
        (TWO | {"RANK": "2"}, "RANK is '2', but must be a whole number from 0 to 1"),
        (TWO | {"LOCAL_RANK": "-1"}, "LOCAL_RANK is '-1'"),
        (TWO | {"LOCAL_WORLD_SIZE": "0"}, "LOCAL_WORLD_SIZE is '0'"),
        (TWO | {"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        (SRUN, "SLURM_STEP_NUM_TASKS=4 makes this one of 4 processes"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}, "without MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_an_incomplete_or_wrong_environment_gets_a_message(here, slm, environment, variables, message):
    environment(variables)
    assert message in slm(*command(), status=1).err
    assert not (here / "run").exists()


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (SRUN | MASTER, Ranks(4, 3, 1, 1, "127.0.0.1", 29500)),
        (SRUN | TWO | {"LOCAL_WORLD_SIZE": "2"}, Ranks(2, 0, 0, 2, "127.0.0.1", 29500)),  # srun torchrun
        (SRUN | {"WORLD_SIZE": "1"}, Ranks()),  # a sweep, with one run for each task
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, Ranks()),  # an sbatch script without srun
        ({"RANK": "junior", "LOCAL_RANK": "x"}, Ranks()),
    ],
)
def test_the_ranks_that_launchers_describe(environment, variables, wanted):
    environment(variables)
    assert read_ranks() == wanted


def test_an_interactive_slurm_shell_is_one_process_but_srun_from_it_is_several(environment, monkeypatch):
    environment(SRUN | MASTER | {"SLURM_PTY_PORT": "4000"})
    monkeypatch.setattr(os, "ctermid", lambda: os.devnull, raising=False)
    assert read_ranks().world_size == 1
    monkeypatch.setattr(os, "ctermid", lambda: "no-terminal")
    assert read_ranks().world_size == 4


@pytest.mark.parametrize("variables", [TWO, SRUN | MASTER])
def test_nproc_under_a_launcher_is_refused(slm, environment, variables):
    environment(variables)
    assert "Leave out --nproc" in slm(*command(), "--nproc=2", status=2).err


def test_a_port_in_use_gets_a_message(slm, environment):
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment(TWO | {"MASTER_PORT": str(server.getsockname()[1])})
        assert "MASTER_PORT a port that is free" in slm(*command(), status=1).err


def test_an_unknown_master_is_refused_without_waiting(slm, environment, monkeypatch):
    def unknown(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    environment(TWO)
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "Name or service not known). MASTER_ADDR must" in slm(*command(), status=1).err


def test_a_failure_of_gloo_names_the_variable_that_mends_it(slm, environment, monkeypatch):
    environment(TWO | {"GLOO_SOCKET_IFNAME": "nosuch0"})
    monkeypatch.setattr(dist, "rendezvous", lambda *args, **kwargs: iter([(dist.HashStore(), 0, 2)]))
    assert "set GLOO_SOCKET_IFNAME to the network interface" in slm(*command(), status=1).err


@pytest.mark.parametrize(
    ("host_address", "routes", "wanted"),
    [
        ("127.0.1.1", {"master": "192.0.2.1"}, "eth1"),
        ("127.0.1.1", {"master": "127.0.0.1", "192.0.2.2": "192.0.2.1"}, "eth1"),  # rank 0's own machine
        ("192.0.2.1", {"master": "192.0.2.1"}, None),  # Gloo's own choice is right
    ],
)
def test_a_host_name_that_resolves_to_loopback_gives_way_to_the_route(
    monkeypatch, host_address, routes, wanted
):
    """The network is a table here: no socket is opened."""
    interfaces = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "eth1": "192.0.2.1"}
    entries = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    store, used = dist.HashStore(), []
    store.set("slm/address/1", "192.0.2.2")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(socket, "gethostbyname", lambda name: host_address)
    monkeypatch.setattr(rendezvous, "_address_towards", routes.get)
    monkeypatch.setattr(dist, "rendezvous", lambda *args, **kwargs: iter([(store, 0, 2)]))
    monkeypatch.setattr(
        dist, "init_process_group", lambda *args, **kwargs: used.append(os.environ.get("GLOO_SOCKET_IFNAME"))
    )
    rendezvous.init_process_group("gloo", Ranks(world_size=2, master_addr="master"))
    assert used == [wanted]
    assert "GLOO_SOCKET_IFNAME" not in os.environ


def as_two_ranks(folders, work):
    """`work(folder)` on what each rank gets of its folder, with threads in the place of processes."""
    barrier, box = threading.Barrier(2, timeout=30), []

    class Threads(World):
        def broadcast(self, value, source=0):
            if self.rank == source:
                box[:] = [value]
            barrier.wait()
            received = box[0]
            barrier.wait()
            return received

    def rank(number):
        with main_ranks_folder(RunFolder(folders[number]), Threads("cpu", number, 2)) as folder:
            return folder.path, work(folder)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, range(2)))


def test_a_machine_without_the_run_folder_is_sent_the_saves(here, monkeypatch):
    monkeypatch.setattr("slm_cli.train.mirror._CHUNK_BYTES", 100_000)
    run("train.steps=2", out="stale")
    run("train.steps=3")
    before = (here / "stale/latest.safetensors").read_bytes()

    def steps(folder):
        return folder.last_save().step, folder.best_save().step

    assert as_two_ranks([here / "run"] * 2, steps) == [(here / "run", (3, 3))] * 2
    for other in ("missing", "stale"):
        _, (copy, found) = as_two_ranks([here / "run", here / other], steps)
        assert found == (3, 3) and not copy.exists()
    assert (here / "stale/latest.safetensors").read_bytes() == before and not (here / "missing").exists()
    with pytest.raises(SlmError, match="on the machine of process 1"):  # it must not start again in silence
        as_two_ranks([here / "missing", here / "run"], steps)
    for name in ("latest", "previous"):  # as when it was killed between its first best and its first save
        (here / f"run/{name}.safetensors").unlink(missing_ok=True)
    (here / "run/.slm-run").write_text("")
    saves = as_two_ranks([here / "run", here / "missing"], RunFolder.last_save)
    assert [found for _, found in saves] == [None, None]
