"""This process's place in a distributed run, read from the launcher's variables without importing torch."""

import os
from dataclasses import dataclass

from slm_cli.errors import SlmError

# Each launcher's names for the world size, the rank, the local rank and the local world size. The first
# launcher that has set a world size counts, since srun often starts torchrun.
_LAUNCHER_VARIABLES = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    # Not SLURM_NTASKS, which is also set for the single process that runs an sbatch script. No local
    # world size is needed to divide the cores, as SLURM gives each task its own.
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", None),
    (
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
)
_MAX_PORT = 65_535
_MAX_PROCESSES = 1_000_000
_HOW_TO_LAUNCH = (
    "Use --nproc on one machine, and torchrun or srun as in docs/machines.md on several. "
    "To train in this process alone, set WORLD_SIZE=1."
)


@dataclass(frozen=True)
class Ranks:
    world_size: int = 1
    rank: int = 0
    local_rank: int = 0
    local_world_size: int = 1
    master_addr: str = ""
    master_port: int = 0


def read_ranks() -> Ranks:
    """What torchrun, `--nproc`, srun or mpirun set. A description that is incomplete or wrong is refused."""
    variables = next((names for names in _LAUNCHER_VARIABLES if os.environ.get(names[0])), None)
    if variables is None:
        return Ranks()
    size_name, rank_name, local_rank_name, local_size_name = variables
    if size_name.startswith("SLURM") and _in_slurm_shell():
        return Ranks()
    size = _read_integer(size_name, 1, _MAX_PROCESSES)
    if size == 1:
        return Ranks()
    if missing := [name for name in (rank_name, "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise SlmError(
            f"{size_name}={size} makes this one of {size} processes of a run, but they cannot find each "
            f"other without {' and '.join(missing)}. {_HOW_TO_LAUNCH}"
        )
    return Ranks(
        world_size=size,
        rank=_read_integer(rank_name, 0, size - 1),
        local_rank=_read_integer(local_rank_name, 0, size - 1),
        local_world_size=_read_integer(local_size_name, 1, size) if local_size_name else 1,
        master_addr=os.environ["MASTER_ADDR"],
        master_port=_read_integer("MASTER_PORT", 1, _MAX_PORT),
    )


def _in_slurm_shell() -> bool:
    """Whether the command was typed into the shell of `srun --pty`, so that the other tasks do not run it.

    The tasks of a further srun from that shell inherit its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _read_integer(name: str, lowest: int, highest: int) -> int:
    """The value of an environment variable, or `lowest` if it is not set."""
    text = os.environ.get(name) or str(lowest)
    try:
        if lowest <= int(text) <= highest:
            return int(text)
    except ValueError:
        pass
    raise SlmError(
        f"The environment variable {name} is {text!r}, but must be a whole number from {lowest} to "
        f"{highest}. {_HOW_TO_LAUNCH}"
    )
