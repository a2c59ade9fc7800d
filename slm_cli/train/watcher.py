"""What a run tells whoever is showing it."""

from dataclasses import dataclass

from slm_cli.arch.config import ModelConfig
from slm_cli.train.metrics import Row


@dataclass(frozen=True)
class Outline:
    """A run in figures. What is None depends on data that has not been read."""

    model: str  # the preset, or the checkpoint that is being fine-tuned
    config: ModelConfig
    tokenizer: str
    data: str
    steps: int | None
    epochs: float | None
    batch_tokens: int
    micro_batch: int
    hardware: str
    memory: int
    seconds: float | None
    peak_tokens_per_s: float  # at an MFU of 1


@dataclass(frozen=True)
class Outcome:
    step: int
    steps: int
    rows: list[Row]
    trained: bool = True  # false when the run had finished before
    signal: int = 0
    sample: str | None = None
    is_chat: bool = False


class Watcher:
    """Override what you want to see."""

    def progress(self, task: str, done: int, total: int | None) -> None:
        """A tokenizer is being trained, or data prepared."""

    def started(self, outline: Outline, step: int) -> None:
        """The next step is `step` + 1."""

    def stepped(self, step: int) -> None:
        """A step has been sent to the device."""

    def logged(self, row: Row) -> None:
        """A row has been added to metrics.jsonl."""
