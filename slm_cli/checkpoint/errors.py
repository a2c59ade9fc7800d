"""Why a checkpoint does not open, or was not written."""

from pathlib import Path

from slm_cli.errors import SlmError
from slm_cli.files import DamagedFile


class DamagedCheckpoint(DamagedFile):
    """A file of weights is not as it was written. The trainer then falls back on an earlier save."""


class UnknownModel(SlmError):
    """The tensors can be read, but nothing says what function they compute."""


class NoTokenizer(SlmError):
    """Nothing says how this model's ids become text."""


class ReadBackFailed(SlmError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path.name} was not kept: {what} did not read back as written. Check the disk.")
