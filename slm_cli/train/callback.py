"""What a run tells its caller, while it goes on and at its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slm_cli.arch.config import ModelConfig
from slm_cli.train.metrics import Row

if TYPE_CHECKING:
    from slm_cli.train.hyperparameters import Hyperparameters


@dataclass(frozen=True)
class RunEstimate:
    """A run in figures. What is None depends on data that has not been read."""

    model: str  # the preset, or the checkpoint that is being fine-tuned
    config: ModelConfig
    tokenizer: str
    data: str
    is_held_out: bool  # false if the run validates on data that it trains on
    hparams: "Hyperparameters"  # with 0 steps, if they depend on unread data
    epochs: float | None
    reason: str | None  # why "auto" chose this model
    micro_batch: int
    hardware: str
    memory: int
    seconds: float | None
    peak_tokens_per_s: float  # at an MFU of 1
    download: str = ""  # in a dry run, what each hub dataset will take in disk and time


@dataclass(frozen=True)
class BeforeAfter:
    """How a fine-tuned model, and the one that it started from, answer a prompt."""

    kind: str  # where the prompt comes from
    prompt: str
    expected: str | None
    before: str | None
    after: str


@dataclass(frozen=True)
class TrainResult:
    step: int
    steps: int
    rows: list[Row]  # of metrics.jsonl
    is_held_out: bool
    is_chat: bool
    trained: bool = True  # false when the run had finished before
    sample: str | None = None
    before_after: Sequence[BeforeAfter] = ()  # in place of the sample, after fine-tuning

    @property
    def stopped(self) -> bool:
        """Whether the run was asked to stop before its last step."""
        return self.step < self.steps


class Callback:
    """Override what you want to see."""

    wants_samples = False
    """Whether to call `on_sample`. Samples take time, so a run makes none unless someone will see them."""

    def on_progress(self, task: str, done: int, total: int | None) -> None:
        """A tokenizer is being trained, or data prepared."""

    def on_resume(self, rows: Sequence[Row]) -> None:
        """The rows of metrics.jsonl up to the save that the run goes on from. `on_start` comes next."""

    def on_start(self, estimate: RunEstimate, step: int) -> None:
        """The next step is `step` + 1."""

    def on_step(self, step: int) -> None:
        """A step has been sent to the device."""

    def on_sample(self, step: int, text: str) -> None:
        """What the model writes after this step."""

    def on_trained(self) -> None:
        """The last step is saved, and what it needed is freed. The closing report comes next."""

    def on_log(self, row: Row) -> None:
        """A row has been added to metrics.jsonl. Only the main rank is told."""
