"""How a plan's steps are run: the micro-batch, torch.compile and CUDA graphs. None changes what is learnt."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from slm_cli.errors import SlmError
from slm_cli.train import hardware as hw
from slm_cli.train import memory
from slm_cli.train.compiling import compiler_error
from slm_cli.train.plan import Plan
from slm_cli.train.speed import gpu_pass

log = logging.getLogger(__name__)

_COMPILE_SECONDS = 25
_MAX_GRAPHED_PASSES = 4  # micro-batches; a graph holds every kernel of each

_CPU_COMPILE_REPAID_AFTER = 900  # seconds of arithmetic at the peak rate


class Execution(NamedTuple):
    micro_batch: int
    is_compiled: bool
    is_graphed: bool
    is_flat: bool = False
    """Whether batches run as prefix trees (`flat.py`)."""
    checkpoints_activations: bool = False

    @property
    def features(self) -> list[str]:
        features = {
            "compiled": self.is_compiled,
            "CUDA graph": self.is_graphed,
            "activation checkpointing": self.checkpoints_activations,
        }
        return [name for name, is_on in features.items() if is_on]


class DeviceSettings(NamedTuple):
    """The recipe's keys that follow the device, as they were resolved."""

    micro_batch: int
    precision: str
    compile: bool


def choose_execution(
    plan: Plan, hardware: hw.Hardware, ranks: int, last_save: Mapping[str, Any] | None = None
) -> Execution:
    """`last_save` is the info of a run being resumed.

    On the same kind of devices, that run keeps what "auto" chose before, and so rounds as it did.
    """
    config, settings, hparams = plan.config, plan.recipe.train, plan.hparams
    if last_save and last_save["ranks"] > ranks:
        log.warning(
            "This run had %d processes, and now has %d. --nproc sets that.", last_save["ranks"], ranks
        )
    before = last_save if last_save and last_save["ranks"] == ranks else {}
    if before and settings.micro_batch == "auto":
        micro_batch = memory.limit_micro_batch(before["micro_batch"], config, hardware, hparams.context)
    else:
        micro_batch = memory.choose_micro_batch(config, settings, hardware, hparams.context)
    rows = math.ceil(hparams.batch_size / ranks)
    micro_batch = memory.balanced_micro_batch(rows, micro_batch)
    passes = hparams.steps * math.ceil(rows / micro_batch)
    tokens = micro_batch * hparams.context

    checkpoints = settings.activation_checkpointing
    has_long_rows = plan.longest_window > hparams.context
    if has_long_rows or (settings.init_from and plan.data.is_chat):
        # One conversation cannot be split between passes, however long it is.
        least_memory = memory.estimate_memory(config, settings, hardware, plan.longest_window)
        checkpoints = checkpoints or least_memory > memory.room(hardware)
    if runs_flat(plan, hardware, last_save):
        if settings.compile is True:
            log.warning("train.compile does not apply to DPO, whose steps differ in shape.")
        return Execution(micro_batch, False, False, is_flat=True, checkpoints_activations=checkpoints)

    is_graphed = False
    if hardware.device.type == "cuda":
        seconds = gpu_pass(config, hparams.context, tokens, hardware)
        is_launch_bound = seconds.at_typical_mfu < 2 * seconds.launching
        # A graph keeps its activations' memory for itself, so validation needs room beside it.
        has_room = memory.estimate_memory(config, settings, hardware, tokens) < hardware.memory / 2
        can_capture = ranks == 1 and rows <= _MAX_GRAPHED_PASSES * micro_batch
        can_capture = can_capture and not checkpoints and not has_long_rows
        is_graphed = can_capture and is_launch_bound and has_room

        floor = 0.0 if is_graphed else seconds.launching
        seconds_saved = max(seconds.eager, floor) - max(seconds.compiled, floor)
        repays_compiling = passes * seconds_saved > _COMPILE_SECONDS
    else:
        seconds_at_peak = passes * tokens * hw.flops_per_token(config, hparams.context) / hardware.peak_flops
        repays_compiling = hardware.device.type == "cpu" and seconds_at_peak > _CPU_COMPILE_REPAID_AFTER

    if before.get("device") == hardware.device.type and before["tuning"]["steps"] == hparams.steps:
        repays_compiling = before["compiled"]
    wants_compiling = repays_compiling if settings.compile == "auto" else settings.compile
    is_compiled = wants_compiling and _can_compile(hardware, is_required=settings.compile is True)
    return Execution(micro_batch, is_compiled, is_graphed, checkpoints_activations=checkpoints)


def runs_flat(plan: Plan, hardware: hw.Hardware, last_save: Mapping[str, Any] | None = None) -> bool:
    """A CPU is bound by arithmetic, which prefix trees save. A GPU gains more from fixed shapes."""
    if plan.hparams.task == "dpo":
        return True
    if hardware.device.type != "cpu" or not plan.data.is_chat or plan.recipe.train.compile is True:
        return False
    was_dense_on_a_cpu = last_save and last_save.get("device", "cpu") == "cpu" and not last_save.get("flat")
    return not was_dense_on_a_cpu


def _can_compile(hardware: hw.Hardware, is_required: bool) -> bool:
    cause = compiler_error(hardware.device)
    if cause and is_required:
        raise SlmError(f"torch.compile does not work here ({cause}). Set train.compile=false.")
    if cause:
        log.warning("torch.compile does not work here (%s); running eagerly.", cause)
    return cause is None
