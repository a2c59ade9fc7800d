"""Documents to the arrays of a prepared folder, on all cores and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from slm_cli.data.corpus import ENDS, TARGETS, TOKENS, id_type
from slm_cli.data.documents import Document, Reader
from slm_cli.data.records import Conversation
from slm_cli.data.rows import MAX_ROW_CHARS
from slm_cli.errors import SlmError
from slm_cli.machine import usable_cpus
from slm_cli.progress import Progress
from slm_cli.text.chat import encode_chat
from slm_cli.text.tokenizer import Ids, Tokenizer

SEQUENCE_GROUP = 4096
"""A stream of conversations is read, packed and shuffled in groups of this many."""

_JOB_CHARS = 1 << 18
_MAX_THREADS = 32  # one thread reads for all of them, and cannot feed more

Job = list[str | list[str]]
"""A string continues a document. A list holds the starts of new ones, all but the last of them whole."""

T = TypeVar("T")
R = TypeVar("R")


def write_arrays(
    folder: Path, reader: Reader, tokenizer: Tokenizer, max_tokens: int | None, progress: Progress
) -> bool:
    """Fill `folder` and `reader.counts`. Returns whether the source was read to its end."""

    def report(written: int) -> None:
        if max_tokens or reader.source.is_stream:
            progress("Tokenising", written, max_tokens)
        else:
            progress("Tokenising", reader.position, reader.source.size)

    with closing(reader.read()) as rest:
        first = next(rest, None)
        if first is None:
            return True
        records = chain([first], rest)
        if reader.is_chat:
            sequences = _conversations(cast(Iterable[Conversation], records), reader, tokenizer)
        elif tokenizer.kind == "words":
            sequences = _lines(cast(Iterable[Document], records), reader, tokenizer)
        else:
            documents = cast(Iterable[Document], records)
            return _write_text(folder, documents, reader, tokenizer, max_tokens, report)
        return _write_sequences(folder, sequences, reader, tokenizer, max_tokens, report)


def _write_text(
    folder: Path,
    documents: Iterable[Document],
    reader: Reader,
    tokenizer: Tokenizer,
    max_tokens: int | None,
    report: Callable[[int], None],
) -> bool:
    dtype = id_type(tokenizer)
    separator = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], dtype)

    def encode(job: Job) -> tuple[Ids, int]:
        """The job's ids, and how many documents start in it."""
        parts, count = [], 0
        for item in job:
            with _blaming(reader.source):
                if isinstance(item, str):
                    parts.append(tokenizer.encode_piece(item, continued=True))
                else:
                    parts += [separator, tokenizer.encode_joined(item)]
                    count += len(item)
        return np.concatenate(parts, dtype=dtype, casting="unsafe"), count

    tokenizer.encode_joined([""])  # loads the library once, not in each thread
    written, skip = 0, len(separator)  # the first document needs no separator before it
    results = _in_parallel(encode, _jobs(documents, tokenizer))
    with (folder / TOKENS).open("wb") as file, closing(results):
        for ids, count in results:
            ids, skip = ids[skip:], 0
            reader.counts["documents"] += count
            if max_tokens is not None and written + len(ids) > max_tokens:
                file.write(ids[: max_tokens - written].data)
                reader.counts["documents"] -= int(np.isin(ids[max_tokens - written :], separator).sum())
                return False
            file.write(ids.data)
            written += len(ids)
            report(written)
    return True


def _jobs(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Job]:
    job: Job = []
    size = 0
    for document in documents:
        continued = False
        for piece in (document,) if isinstance(document, str) else tokenizer.pieces(document):
            if continued:
                job.append(piece)
            elif job and isinstance(job[-1], list):
                job[-1].append(piece)
            else:
                job.append([piece])
            continued, size = True, size + len(piece)
            if size >= _JOB_CHARS:
                yield job
                job, size = [], 0
    if job:
        yield job


def _in_parallel(work: Callable[[T], R], jobs: Iterable[T]) -> Generator[R, None, None]:
    """`map` on threads, with few jobs in hand. The tokenizers release the interpreter lock."""
    threads = min(usable_cpus(), _MAX_THREADS)
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _write_sequences(
    folder: Path,
    sequences: Iterable[tuple[list[int], list[bool]]],
    reader: Reader,
    tokenizer: Tokenizer,
    max_tokens: int | None,
    report: Callable[[int], None],
) -> bool:
    written, dtype = 0, id_type(tokenizer)
    group = SEQUENCE_GROUP if reader.source.is_stream else 1
    with ExitStack() as stack:
        tokens, ends, targets = (
            stack.enter_context((folder / name).open("wb")) for name in (TOKENS, ENDS, TARGETS)
        )
        for ids, is_target in sequences:
            if max_tokens is not None and written >= max_tokens and reader.counts["documents"] % group == 0:
                return False
            written += len(ids)
            tokens.write(np.array(ids, dtype).data)
            ends.write(written.to_bytes(8, "little"))
            targets.write(bytes(is_target))
            reader.counts["documents"] += 1
            report(written)
    return True


def _conversations(
    conversations: Iterable[Conversation], reader: Reader, tokenizer: Tokenizer
) -> Iterator[tuple[list[int], list[bool]]]:
    for messages in conversations:
        with _blaming(reader.where):
            ids, is_reply = encode_chat(tokenizer, messages, add_generation_prompt=False)
        if not any(is_reply[1:]):
            reader.counts["no_reply"] += 1
            continue
        end = len(ids) - is_reply[::-1].index(True)  # nothing is learnt from what follows the last reply
        yield ids[:end], is_reply[:end]


def _lines(
    documents: Iterable[Document], reader: Reader, tokenizer: Tokenizer
) -> Iterator[tuple[list[int], list[bool]]]:
    """A vocabulary of words has no end token, so each line stands alone."""
    for document in documents:
        held = ""
        for block in chain([document] if isinstance(document, str) else document, ["\n"]):
            *lines, held = (held + block).split("\n")
            if len(held) > MAX_ROW_CHARS:
                raise SlmError(f"{reader.where} has a line over {MAX_ROW_CHARS:,} characters. Split it.")
            for line in filter(None, map(str.strip, lines)):
                with _blaming(reader.where):
                    ids = tokenizer.encode(line)
                yield ids, [True] * len(ids)


@contextmanager
def _blaming(where: object) -> Iterator[None]:
    """A tokenizer does not know which file its text came from."""
    try:
        yield
    except SlmError as error:
        raise SlmError(f"{where}: {error}") from error
