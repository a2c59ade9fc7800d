"""A run in words: what it is about to do, and how it ended."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from slm_cli.arch.adapters import count_adapter_parameters
from slm_cli.arch.tensors import count_parameters
from slm_cli.arch.zoo import portability_note
from slm_cli.numbers import counted, short_bytes, short_count, short_duration
from slm_cli.shell import quote
from slm_cli.train.callback import BeforeAfter, RunEstimate, TrainResult

_QUOTED_CHARACTERS = 400


def describe(run: RunEstimate) -> list[str]:
    config, hparams = run.config, run.hparams
    budget = counted(hparams.steps, "step") if hparams.steps else "steps"
    budget += f" of {hparams.batch_tokens:,} tokens"
    if hparams.steps:
        budget += f" = {short_count(hparams.steps * hparams.batch_tokens)} tokens"
    if run.epochs:
        budget += f", {run.epochs:,.{3 if run.epochs < 1 else 1}f} epochs"
    lines = {
        "Model": f"{run.model}, {count_parameters(config):,} parameters, "
        f"{config.shape_in_words}, context {config.block_size:,}",
        "Tokenizer": f"{run.tokenizer}, {config.vocab_size:,} tokens",
        "Data": run.data,
        "Download": run.download,
        "Rehearsal": _rehearsal(hparams.rehearsal),
        "Task": f"DPO, beta {hparams.beta:g}" if hparams.task == "dpo" else "",
        "LoRA": _adapters(run),
        "Budget": budget,
        "Optimizer": f"{hparams.optimizer}, peak rate {hparams.lr:.2g}, "
        f"{counted(hparams.warmup_steps, 'warm-up step')}, {hparams.schedule} decay"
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


def describe_before_after(before_after: Sequence[BeforeAfter]) -> str:
    paragraphs = []
    for each in before_after:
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


def describe_ending(result: TrainResult, folder: Path, way: str = "command") -> str:
    """One or two sentences. `way` is what the user would repeat to resume: a command or a call."""
    if result.stopped:
        again = f", and so does: slm train {quote(folder)}" if way == "command" else "."
        return f"Stopped, and saved step {result.step:,} of {result.steps:,}. The same {way} goes on{again}"
    if not result.trained:
        return f"{folder} is already finished, at step {result.step:,}. A larger train.steps extends it."
    losses = [(row["val_loss"], row["step"]) for row in result.rows if "val_loss" in row]
    best_loss, best_step = min((loss, step) for loss, step in losses if step)
    ending = (
        f"Trained in {short_duration(result.rows[-1]['seconds'])}. "
        f"Best {loss_name(result.is_held_out)} loss: {best_loss:.4f}, at step {best_step:,}."
    )
    if losses[0][0] < best_loss:
        ending += "\nThat is no better than before training. Try a lower train.lr, or more text."
    return ending
