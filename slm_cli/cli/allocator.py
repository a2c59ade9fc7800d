"""Tunes glibc's allocator for training on a CPU. That is process-wide, so only the command does it."""

import ctypes
import os
import platform
import sys

from slm_cli.arch.tensors import count_parameters, count_table_parameters
from slm_cli.recipe import AUTO_PRESET, Recipe

LEAN_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
"""glibc's caches of small blocks pin the gaps between tensors, which nearly doubles the memory that
activations take on a CPU. This turns them off, but only for a process that starts with it."""

_RESTARTED = "SLM_RESTARTED"
_LARGE_MODEL = 10_000_000  # parameters, without the embedding
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def restart_if_large(recipe: Recipe) -> None:
    """Become the same command under `LEAN_MALLOC`, unless the model is too small to repay the moment."""
    if sys.platform != "linux" or sys.argv[1:2] != ["train"] or LEAN_MALLOC.keys() & os.environ.keys():
        return
    if recipe.train.init_from or _is_large(recipe):
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | LEAN_MALLOC | {_RESTARTED: "1"}
        )


def has_restarted() -> bool:
    return _RESTARTED in os.environ


def _is_large(recipe: Recipe) -> bool:
    if recipe.preset == AUTO_PRESET:  # what a CPU can train well in the time that people give it is small
        return False
    config = recipe.model_config(vocab_size=1)
    return count_parameters(config) - count_table_parameters(config) > _LARGE_MODEL


def release_freed_memory() -> None:
    """Return what `keep_freed_memory` has kept, so that what comes next does not add to the peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 2**30)
