"""A download that goes on in another process while a run trains.

A thread would hold the interpreter lock while the trainer needs it to feed the device. The process reads
its job from its standard input, and stops when that closes, so it never outlives the run.
"""

import _thread
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from slm_cli.data.download import download
from slm_cli.data.prepare import made_once
from slm_cli.data.sources import Source
from slm_cli.errors import SlmError
from slm_cli.progress import silent
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import restore_tokenizer

_RETRY_SECONDS = 60
_STOP_SECONDS = 2  # to save what it has


class BackgroundDownload:
    """Brings a folder of the cache to `max_tokens`. Of the ranks that share a cache, one does the work."""

    def __init__(self, folder: Path, source: Source, tokenizer: Tokenizer, max_tokens: int) -> None:
        self._job = (folder, source, tokenizer.describe(), tokenizer.data, max_tokens)
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0

    def keep_going(self) -> None:
        """Start it, or try again once a minute after a failure."""
        if not self._process or (self._process.poll() and time.monotonic() - self._started > _RETRY_SECONDS):
            self.restart()

    def restart(self) -> None:
        self.stop()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the trainer
        )
        assert self._process.stdin
        with suppress(OSError):  # it has died already, which `has_ended` shows
            pickle.dump(self._job, self._process.stdin)
            self._process.stdin.flush()

    @property
    def has_ended(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    @property
    def failure(self) -> str:
        """The last line that it wrote."""
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"The download of {self._job[1]} was killed. Run the command again."

    def stop(self) -> None:
        if process := self._process:
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()
            try:
                process.wait(_STOP_SECONDS + 1)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            self._errors.close()
            self._process = None


def _stop_with_the_run() -> None:
    os.read(sys.stdin.fileno(), 1)
    _thread.interrupt_main()
    time.sleep(_STOP_SECONDS)  # a thread that waits for the network cannot be interrupted
    os._exit(1)


def _main() -> int:
    folder, source, description, vocabulary, max_tokens = pickle.load(sys.stdin.buffer)
    logging.disable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_stop_with_the_run, daemon=True).start()
    try:
        tokenizer, key = restore_tokenizer(description, vocabulary), folder.name
        made_once(
            folder, key, max_tokens, partial(download, folder, key, source, tokenizer, max_tokens, silent)
        )
    except SlmError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
