"""The loop in which every thread runs a program, with no return to Python between steps.

A step has one share a thread. A thread claims its own share, and then any that is still unclaimed
after a moment, so nobody waits for a thread that is asleep or has lost its core.
"""

from llvmlite import ir
from numba import types

from slm_cli.decode.cpu.kernels.simd import I64, Kernel, Words, call, has, primitive
from slm_cli.decode.cpu.layout import LINE_WORDS, STEP_WORDS

# The words of `board`. Steps are numbered on from one program to the next, so nothing is ever reset.
_END, _FIRST, _PROGRAM, _ROWS = range(4)
_SHARES_DONE, _CLAIMS = LINE_WORDS, 2 * LINE_WORDS

# Turns of the loop with no progress, before a thread:
_TAKE_OVER = 100  # claims another's share
_YIELD = 200  # offers its core to other processes on each turn
_SLEEP = 5000  # leaves, if no program is running: a millisecond or two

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
def _run(b: ir.IRBuilder, address: ir.Value, *share: ir.Value) -> None:
    """Every kernel gets all of the step's words. In C's calling conventions the spare ones are harmless."""
    step = b.inttoptr(address, I64.as_pointer())
    kernel, *args = (b.load(b.gep(step, [I64(index)])) for index in range(STEP_WORDS))
    _call_address(b, kernel, *share, *args)


@primitive(types.void)
def _pause(b: ir.IRBuilder, turn: ir.Value) -> None:
    if has("sse2"):
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


def work() -> Kernel:
    def kernel(
        board: Words, me: int, parts: int, yield_core: int, program: int, steps: int, rows: int
    ) -> None:
        """Thread 0 posts a program and returns when it is done. The others return when idle."""
        if me == 0:
            board[_FIRST], board[_PROGRAM], board[_ROWS] = board[_END], program, rows
            _publish(board + _END, board[_END] + steps)
        current, waited, patience = -1, 0, _TAKE_OVER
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
                        _run(
                            board[_PROGRAM] + (step - board[_FIRST]) * STEP_WORDS * 8,
                            part,
                            parts,
                            board[_ROWS],
                        )
                        _count(board + _SHARES_DONE)
                        taken += part != me
                if waited == patience:  # a thread that missed this step will likely miss the next
                    patience = 0 if taken else _TAKE_OVER
            elif waited > _YIELD:
                _call(yield_core)
            else:
                _pause(waited)
            waited += 1

    return kernel
