"""Shows a training run: live on a terminal, as plain lines otherwise."""

import sys
import textwrap
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import TYPE_CHECKING

from slm_cli.arch.adapters import count_adapter_parameters
from slm_cli.arch.tensors import count_parameters
from slm_cli.arch.zoo import portability_note
from slm_cli.cli.allocator import release_freed_memory
from slm_cli.cli.output import console, notice, printable, progress_bar
from slm_cli.numbers import short_bytes, short_count, short_duration
from slm_cli.train.callback import Callback, Comparison, RunEstimate
from slm_cli.train.metrics import Row

if TYPE_CHECKING:
    from rich.console import RenderableType

_SECONDS_PER_LINE = 2.0
_QUOTED_CHARACTERS = 400


def describe(run: RunEstimate) -> list[str]:
    config, hparams = run.config, run.hparams
    budget = f"{hparams.steps:,} steps" if hparams.steps else "steps"
    budget += f" of {hparams.batch_tokens:,} tokens"
    if hparams.steps:
        budget += f" = {short_count(hparams.steps * hparams.batch_tokens)} tokens"
    if run.epochs:
        budget += f", {run.epochs:,.{3 if run.epochs < 1 else 1}f} epochs"
    lines = {
        "Model": f"{run.model}, {count_parameters(config):,} parameters, "
        f"{config.n_layer} × {config.n_embd}, context {config.block_size:,}",
        "Tokenizer": f"{run.tokenizer}, {config.vocab_size:,} tokens",
        "Data": run.data,
        "Rehearsal": _rehearsal(hparams.rehearsal),
        "Task": f"DPO, beta {hparams.beta:g}" if hparams.task == "dpo" else "",
        "LoRA": _adapters(run),
        "Budget": budget,
        "Optimizer": f"{hparams.optimizer}, peak rate {hparams.lr:.2g}, "
        f"{hparams.warmup_steps:,} warm-up steps, {hparams.schedule} decay"
        + ("; embeddings frozen" if hparams.freeze_embeddings else ""),
        "Regularise": f"weight decay {hparams.weight_decay:.2g}, "
        f"on embeddings {hparams.embedding_decay:.2g}; dropout {hparams.dropout:.2g}; "
        f"weight average {hparams.average:.2g}",
        "Why": run.reason or "",
        "Export": f"none: {note}" if (note := portability_note(config)) else "",
        "Device": f"{run.hardware}, micro-batch {run.micro_batch}",
        "Memory": f"about {short_bytes(run.memory)}",
    }
    return [
        _labelled("" if number else label, line)
        for label, text in lines.items()
        for number, line in enumerate(text.splitlines())
    ]


def _rehearsal(share: float) -> str:
    if not share:
        return ""
    return (
        f"{share:.0%} of the run rehearses everyday prompts with the starting model's own answers, so that "
        "it keeps its manners. To turn this off: --set train.rehearsal=0"
    )


def _adapters(run: RunEstimate) -> str:
    if not (lora := run.hparams.lora):
        return ""
    count = count_adapter_parameters(run.config, lora.rank)
    return f"rank {lora.rank}, alpha {lora.alpha:g}; {count:,} parameters train, and the rest are frozen"


def describe_comparisons(comparisons: Sequence[Comparison]) -> str:
    paragraphs = []
    for each in comparisons:
        texts = {
            each.kind: each.prompt,
            "Expected": each.expected,
            "Before": each.before,
            "After": each.after,
        }
        lines = [_labelled(label, _on_one_line(text)) for label, text in texts.items() if text is not None]
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def _on_one_line(text: str) -> str:
    """A long text loses its middle."""
    line, half = " ".join(text.split()), _QUOTED_CHARACTERS // 2
    return f"{line[:half]} … {line[-half:]}" if len(line) > _QUOTED_CHARACTERS else line


def _labelled(label: str, line: str) -> str:
    return textwrap.fill(
        f"{label:<10} {line}", 80, subsequent_indent=" " * 11, break_long_words=False, break_on_hyphens=False
    )


def loss_name(is_held_out: bool) -> str:
    """What to call the validation loss."""
    return "held-out" if is_held_out else "training"


def loss_curve(rows: list[Row], is_held_out: bool) -> str:
    """Training loss as a line and validation loss as crosses, without the first plunge."""
    import plotille

    training = [(row["step"], row["loss"]) for row in rows if "loss" in row]
    validation = [(row["step"], row["val_loss"]) for row in rows if "val_loss" in row and row["step"]]
    if len(training) < 2:
        return ""
    shown = [loss for _, loss in training[len(training) // 25 :] + validation]
    low, high, height = min(shown), max(shown) + 1e-3, 8
    canvas = plotille.Canvas(60, height, xmin=0, ymin=low, xmax=training[-1][0] * 1.001, ymax=high)
    for start, end in pairwise(training):
        if max(start[1], end[1]) <= high:
            canvas.line(*start, *end)
    for step, loss in validation:
        canvas.point(step, loss, marker="x")
    crosses = "held-out" if is_held_out else "validation, on training data"
    labels = [f"{high:.3f}", *[""] * (height - 2), f"{low:.3f}"]
    lines = [f"{label:>7} │{line}" for label, line in zip(labels, canvas.plot().splitlines(), strict=True)]
    return "\n".join([*lines, f"{'':>7} └ loss by step, to {training[-1][0]:,} (x: {crosses})"])


class Dashboard(Callback, ExitStack):
    def __enter__(self) -> "Dashboard":
        self._live = sys.stderr.isatty()
        self._bars = self.enter_context(ExitStack())
        self._progress = self._bars.enter_context(progress_bar())
        self._latest: Row = {}
        self._line_due = 0.0
        return self

    def on_progress(self, task: str, done: int, total: int | None) -> None:
        self._progress(task, done, total)

    def on_start(self, estimate: RunEstimate, step: int) -> None:
        self._bars.close()
        self._estimate, self._steps, self._step = estimate, estimate.hparams.steps, step
        self._began = time.monotonic()
        for line in describe(estimate) + ([f"Resuming from step {step:,}."] if step else []):
            notice(line)
        if self._live:
            from rich.live import Live

            self.enter_context(
                Live(console=console(), get_renderable=self._panel, transient=True, redirect_stdout=False)
            )

    def on_step(self, step: int) -> None:
        self._step = step

    def on_trained(self) -> None:
        release_freed_memory()

    def on_log(self, row: Row) -> None:
        self._latest |= row
        self._step = row["step"]
        position = f"step {row['step']:>{len(str(self._steps))}}/{self._steps}"
        if "val_loss" in row:
            losses = row.get("val_loss_by_source", {}).items()
            parts = "".join(f"  {name} {loss:.4f}" for name, loss in losses if loss is not None)
            if "val_accuracy" in row:
                parts += f"  accuracy {row['val_accuracy']:.0%}"
            if row["val_loss"] == row.get("val_loss_average"):
                parts += "  (averaged weights)"
            notice(f"{position}  {loss_name(self._estimate.is_held_out)} loss {row['val_loss']:.4f}{parts}")
        elif not self._live and (time.monotonic() >= self._line_due or row["step"] == self._steps):
            self._line_due = time.monotonic() + _SECONDS_PER_LINE
            notice(f"{position}  {self._figures()}")

    def _figures(self) -> str:
        row = self._latest
        if "loss" not in row:
            return f"running for {short_duration(time.monotonic() - self._began)}"
        speed = max(row["tokens_per_s"], 0.1)
        left = (self._steps - self._step) * self._estimate.hparams.batch_tokens / speed
        return (
            f"loss {row['loss']:.4f}  {short_count(speed)} tokens/s  "
            f"MFU {speed / self._estimate.peak_tokens_per_s:.0%}  ETA {short_duration(left)}"
        )

    def _panel(self) -> "RenderableType":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        bar = ProgressBar(total=self._steps, completed=self._step, width=72)
        return Group(Text(printable(f"step {self._step}/{self._steps}  {self._figures()}"), "bold"), bar)
