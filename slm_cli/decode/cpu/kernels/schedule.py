"""The loop in which every thread runs a program, with no return to Python between steps.

A step has one share a thread. A thread claims its own share, and then any that is still unclaimed
after a moment, so nobody waits for a thread that is asleep or has lost its core.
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
from slm_cli.decode.cpu.layout import CALL_WORDS, LINE_WORDS, STEP_WORDS

# The words of `board`. Steps are numbered on from one program to the next, so nothing is ever reset.
_END, _FIRST, _PROGRAM, _ROWS = range(4)
_SHARES_DONE, _CLAIMS = LINE_WORDS, 2 * LINE_WORDS

# Turns of the loop with no progress, before a thread:
_TAKE_OVER = 100  # claims another's share
_YIELD = 200  # offers its core to other processes on each turn
_SLEEP = 5000  # leaves, if no program is running: a millisecond or two

# Bytes of the next weights that a thread fetches between steps: at once, in each idle turn, and in all.
_BURST, _SIP, _ENOUGH = 8 << 10, 1 << 10, 128 << 10

_peek = primitive(types.int64)(lambda b, word: b.load_atomic(word, "acquire", 8))
_publish = primitive(types.void)(lambda b, word, value: b.store_atomic(value, word, "release", 8))
_count = primitive(types.void)(lambda b, word: b.atomic_rmw("add", word, I64(1), "acq_rel"))


@primitive(types.boolean)
def _claim(b: ir.IRBuilder, word: ir.Value, step: ir.Value) -> ir.Value:
    return b.extract_value(b.cmpxchg(word, step, b.add(step, I64(1)), "acq_rel", "acquire"), 1)


def _call_address(b: ir.IRBuilder, address: ir.Value, *args: ir.Value) -> None:
    b.call(b.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(args)).as_pointer()), args)


_call = primitive(types.void)(_call_address)


@primitive(types.void)
def _run(b: ir.IRBuilder, words: ir.Value, *share: ir.Value) -> None:
    """Every kernel gets all of a call's words. In C's calling conventions the spare ones are harmless."""
    kernel, *args = (b.load(b.gep(words, [I64(index)])) for index in range(CALL_WORDS))
    _call_address(b, kernel, *share, *args)


@primitive(types.void)
def _pause(b: ir.IRBuilder) -> None:
    if simd.has("sse2"):
        simd.call(b, "llvm.x86.sse2.pause", ir.VoidType())


@inline
def _fetch(start: int, stop: int) -> int:
    for address in range(start, stop, 64):
        prefetch(as_bytes(address))
    return stop


@inline
def _do_share(board: Words, step: int, part: int, parts: int) -> tuple[int, int]:
    """Run a claimed share, and return the range of addresses that is worth fetching afterwards."""
    words = as_words(board[_PROGRAM]) + (step - board[_FIRST]) * STEP_WORDS
    for start in (0, CALL_WORDS):
        if words[start]:
            _run(words + start, part, parts, board[_ROWS])
    size = words[STEP_WORDS - 1] // parts
    start = words[STEP_WORDS - 2] + size * part
    _count(board + _SHARES_DONE)  # from here on the program may be gone
    return _fetch(start, start + min(size, _BURST)), start + min(size, _ENOUGH)


def work() -> Kernel:
    def kernel(
        board: Words, me: int, parts: int, yield_core: int, program: int, steps: int, rows: int
    ) -> None:
        """Thread 0 posts a program and returns when it is done. The others return when idle."""
        if me == 0:
            board[_FIRST], board[_PROGRAM], board[_ROWS] = board[_END], program, rows
            _publish(board + _END, board[_END] + steps)
        current, waited, patience = -1, 0, _TAKE_OVER
        fetched = enough = 0
        while True:
            step = _peek(board + _SHARES_DONE) // parts
            running = step < _peek(board + _END)
            if not running and (me == 0 or waited > _SLEEP):
                return
            if running and step != current:
                current, waited = step, 0
            if running and (waited == 0 or waited == patience):
                taken = 0
                for other in range(parts if waited == patience else 1):
                    part = (me + other) % parts
                    claim = board + (_CLAIMS + part * LINE_WORDS)
                    if _peek(claim) == step and _claim(claim, step):
                        fetched, enough = _do_share(board, step, part, parts)
                        taken += part != me
                if waited == patience:  # a thread that missed this step will likely miss the next
                    patience = 0 if taken else _TAKE_OVER
            elif fetched < enough:
                fetched = _fetch(fetched, fetched + _SIP)
            elif waited > _YIELD:
                _call(yield_core)
            else:
                _pause()
            waited += 1

    return kernel
