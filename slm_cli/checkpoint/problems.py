"""Why a checkpoint does not open, and the limits past which it is refused."""

from collections.abc import Iterable
from pathlib import Path

from slm_cli.errors import SlmError
from slm_cli.files import DamagedFile

MAX_HEADER_BYTES = 100_000_000  # a safetensors header, a pickle without its tensors, a JSON file
MAX_PARAMETERS = 20_000_000_000


class DamagedCheckpoint(DamagedFile):
    """A file of weights is not as it was written."""


class UnknownModel(SlmError):
    """The tensors can be read, but nothing says what function they compute."""


def listed(names: Iterable[object], most: int = 6) -> str:
    items = [str(name) for name in names]
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


class ReadBackFailed(SlmError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path.name} was not kept: {what} did not read back as written. Check the disk.")
