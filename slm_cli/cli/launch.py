"""`--nproc`: one process per device on this machine, in the environment that torchrun would give them."""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from slm_cli.cli.signals import handling_stops
from slm_cli.errors import SlmError, UsageError
from slm_cli.train.callback import TrainResult
from slm_cli.train.ranks import read_ranks

Ending = tuple[TrainResult, int]
"""A run's result, and the number of the first stop signal that its process got, or 0."""

_GRACE_SECONDS = 3  # for the others to report, once one process has failed


def launch(job: Callable[[], Ending], count: int) -> Ending:
    """Run `job` in `count` processes. Return the first one's result, or raise the first failure."""
    if (copies := read_ranks().world_size) > 1:
        raise UsageError(
            f"A launcher has already started {copies} processes, and with --nproc each would begin a run "
            "of its own. Leave out --nproc, and have the launcher start one process for each GPU."
        )
    context, port = multiprocessing.get_context("spawn"), _free_port()
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    workers = [
        context.Process(target=_work, args=(job, rank, count, port, pipes[rank][1])) for rank in range(count)
    ]
    signals: list[int] = []

    def forward(number: int) -> None:
        signals.append(number)
        is_second_interrupt = signals.count(signal.SIGINT) > 1
        for worker in filter(BaseProcess.is_alive, workers):
            if is_second_interrupt:
                worker.kill()
            else:
                worker.terminate()  # it saves, and then ends

    with handling_stops(forward):
        for worker, (_, sender) in zip(workers, pipes, strict=True):
            worker.start()
            sender.close()
        reports = _collect_reports([receiver for receiver, _ in pipes])
        has_failed = any(isinstance(report, SlmError) for report in reports.values())
        for worker in workers:
            if has_failed:  # the others may be waiting for it
                worker.kill()
            worker.join()
    for report in reports.values():
        if isinstance(report, SlmError):
            raise SystemExit(128 + signals[0]) if signals else report
    assert not isinstance(reports[0], SlmError)
    result, own_signal = reports[0]
    return result, signals[0] if signals else own_signal


def _collect_reports(receivers: Sequence[Connection]) -> dict[int, Ending | SlmError]:
    """Each rank's ending or error, in the order of arrival. After a failure, some may be missing."""
    reports: dict[int, Ending | SlmError] = {}
    waiting = {receiver: rank for rank, receiver in enumerate(receivers)}
    timeout = None
    while waiting and (ready := wait(list(waiting), timeout)):
        for receiver in [receiver for receiver in waiting if receiver in ready]:
            rank = waiting.pop(receiver)
            try:
                reports[rank] = receiver.recv()
            except EOFError:
                reports[rank] = SlmError(f"Process {rank} of the run died. The same command resumes it.")
            if isinstance(reports[rank], SlmError):
                timeout = _GRACE_SECONDS
    return reports


def _work(job: Callable[[], object], rank: int, count: int, port: int, report: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until the loop starts, the launcher's SIGTERM stops us
    numbers = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(number) for name, number in numbers.items()}, MASTER_ADDR="127.0.0.1")
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    try:
        report.send(job())
    except SlmError as error:
        report.send(error)
    except OSError as error:
        report.send(SlmError(str(error)))
    except MemoryError:
        report.send(SlmError(f"Process {rank} of the run ran out of memory. Lower --nproc."))


def _stop_when_orphaned() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
