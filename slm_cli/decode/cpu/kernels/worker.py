"""The loop in which every thread runs a program, with no return to Python between phases.

A phase has one part for each thread, and ends in a spin barrier. A thread claims its own part and then,
after a moment, steals any that is still unclaimed, so nobody waits for a thread that has lost its core.
"""

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels import simd
from slm_cli.decode.cpu.kernels.simd import (
    I64,
    Kernel,
    Words,
    as_bytes,
    as_words,
    inline,
    prefetch,
    primitive,
)
from slm_cli.decode.cpu.layout import CALL_WORDS, LINE_WORDS, PHASE_WORDS

# The words of `control`. Phases are numbered on from one program to the next, so nothing is ever reset.
_END, _FIRST, _PROGRAM, _ROWS = range(4)
_PARTS_DONE, _CLAIMS = LINE_WORDS, 2 * LINE_WORDS

# Spins with no progress, before a thread:
_STEAL_AFTER = 100  # steals another's part
_YIELD_AFTER = 200  # offers its core to other processes on each spin
_SLEEP_AFTER = 5000  # leaves, if no program is running: a millisecond or two

# Bytes of the next weights that a thread prefetches between phases: at once, in each idle spin, and in all.
_PREFETCH_FIRST, _PREFETCH_IDLE, _PREFETCH_TOTAL = 8 << 10, 1 << 10, 128 << 10

_load_acquire = primitive(types.int64)(lambda b, word: b.load_atomic(word, "acquire", 8))
_store_release = primitive(types.void)(lambda b, word, value: b.store_atomic(value, word, "release", 8))
_increment = primitive(types.void)(lambda b, word: b.atomic_rmw("add", word, I64(1), "acq_rel"))


@primitive(types.boolean)
def _claim(b: ir.IRBuilder, word: ir.Value, phase: ir.Value) -> ir.Value:
    """Compare and swap: of the threads that try to move a part past this phase, exactly one succeeds."""
    return b.extract_value(b.cmpxchg(word, phase, b.add(phase, I64(1)), "acq_rel", "acquire"), 1)


def _call_address(b: ir.IRBuilder, address: ir.Value, *args: ir.Value) -> None:
    b.call(b.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(args)).as_pointer()), args)


_call = primitive(types.void)(_call_address)


@primitive(types.void)
def _call_kernel(b: ir.IRBuilder, words: ir.Value, *leading: ir.Value) -> None:
    """Every kernel gets all of a call's words. In C's calling conventions the spare ones are harmless."""
    kernel, *args = (b.load(b.gep(words, [I64(index)])) for index in range(CALL_WORDS))
    _call_address(b, kernel, *leading, *args)


@primitive(types.void)
def _pause(b: ir.IRBuilder) -> None:
    if simd.has("sse2"):
        simd.call(b, "llvm.x86.sse2.pause", ir.VoidType())


@inline
def _prefetch_range(start: int, stop: int) -> int:
    for address in range(start, stop, 64):
        prefetch(as_bytes(address))
    return stop


@inline
def _run_part(control: Words, phase: int, part: int, parts: int) -> tuple[int, int]:
    """Run a claimed part, and return the range of addresses that is worth prefetching afterwards."""
    words = as_words(control[_PROGRAM]) + (phase - control[_FIRST]) * PHASE_WORDS
    for start in (0, CALL_WORDS):
        if words[start]:
            _call_kernel(words + start, part, parts, control[_ROWS])
    size = words[PHASE_WORDS - 1] // parts
    start = words[PHASE_WORDS - 2] + size * part
    _increment(control + _PARTS_DONE)  # from here on the program may be gone
    return _prefetch_range(start, start + min(size, _PREFETCH_FIRST)), start + min(size, _PREFETCH_TOTAL)


def work() -> Kernel:
    def kernel(
        control: Words, thread: int, parts: int, yield_core: int, program: int, phases: int, rows: int
    ) -> None:
        """Thread 0 posts a program and returns when it is done. The others return when idle."""
        if thread == 0:
            control[_FIRST], control[_PROGRAM], control[_ROWS] = control[_END], program, rows
            _store_release(control + _END, control[_END] + phases)
        current, spins, steal_at = -1, 0, _STEAL_AFTER
        prefetched = prefetch_end = 0
        while True:
            phase = _load_acquire(control + _PARTS_DONE) // parts
            running = phase < _load_acquire(control + _END)
            if not running and (thread == 0 or spins > _SLEEP_AFTER):
                return
            if running and phase != current:
                current, spins = phase, 0
            if running and (spins == 0 or spins == steal_at):
                stolen = 0
                for other in range(parts if spins == steal_at else 1):
                    part = (thread + other) % parts
                    claim = control + (_CLAIMS + part * LINE_WORDS)
                    if _load_acquire(claim) == phase and _claim(claim, phase):
                        prefetched, prefetch_end = _run_part(control, phase, part, parts)
                        if part != thread:
                            stolen += 1
                if spins == steal_at:  # a thread that missed this phase will likely miss the next
                    steal_at = 0 if stolen else _STEAL_AFTER
            elif prefetched < prefetch_end:
                prefetched = _prefetch_range(prefetched, prefetched + _PREFETCH_IDLE)
            elif spins > _YIELD_AFTER:
                _call(yield_core)
            else:
                _pause()
            spins += 1

    return kernel
