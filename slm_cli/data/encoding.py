"""Documents to the arrays of a prepared folder, on all cores and in bounded memory."""

import io
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

import numpy as np

from slm_cli.data.corpus import ENDS, FIRSTS, TARGETS, TOKENS, Framing, id_type
from slm_cli.data.documents import Document, Reader
from slm_cli.data.examples import Example
from slm_cli.data.rows import MAX_ROW_CHARS
from slm_cli.data.version1 import reading as version1
from slm_cli.errors import SlmError
from slm_cli.machine import usable_cpus
from slm_cli.progress import Progress
from slm_cli.text.chat import Chat
from slm_cli.text.replies import ReplyEncoder
from slm_cli.text.tokenizer import Ids, Tokenizer

SEQUENCE_GROUP = 4096
"""A stream of conversations is read, packed and shuffled in groups of this many."""

_STANDARD_MESSAGE_FIELDS = ("role", "content", "reasoning_content", "weight", "instruction", "input")
_JOB_CHARS = 1 << 18
_REPORT_EVERY = 16  # conversations; finding the position in a file takes a system call
_MAX_THREADS = 32  # one thread reads for all of them, and cannot feed more

Job = list[str | list[str]]
"""A string continues a document. A list holds the starts of new ones, all but the last of them whole."""

Sequences = Sequence[tuple[list[int], list[bool]]]
"""What one conversation or line becomes: ids, each time with a mask of those that the loss counts."""

T = TypeVar("T")
R = TypeVar("R")


def write_arrays(
    folder: Path, reader: Reader, tokenizer: Tokenizer, max_tokens: int | None, progress: Progress
) -> bool:
    """Fill `folder` and `reader.counts`. Returns whether the source was read to its end."""
    is_complete = ArrayWriter(folder, reader, tokenizer, max_tokens, progress).write(reader.read())
    reader.rows.report_unread(reader.source)
    return is_complete


@dataclass
class ArrayWriter:
    folder: Path
    reader: Reader
    tokenizer: Tokenizer
    max_tokens: int | None
    progress: Progress
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes written to each array, which is where the next `write` goes on."""

    def write(self, records: Generator[Document | Chat, None, None]) -> bool:
        """Add what the reader gives. Returns False if that stopped at `max_tokens`."""
        reader, tokenizer = self.reader, self.tokenizer
        with closing(records):
            first = next(records, None)
            if first is None:
                return True
            if reader.source.as_pairs and not reader.is_chat:
                raise _not_a_pair(reader)
            if reader.is_chat:
                chats = cast(Iterable[Chat], chain([first], records))
                return self._write_sequences(_conversations(chats, reader, tokenizer))
            documents = cast(Iterable[Document], chain([first], records))
            if tokenizer.kind == "words":
                return self._write_sequences(_lines(documents, reader, tokenizer))
            return self._write_text(documents)

    def tokens_in(self, sizes: Mapping[str, int]) -> int:
        return sizes.get(TOKENS, 0) // id_type(self.tokenizer).itemsize

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        """Without truncating: a process that trains may have mapped bytes that are written again."""
        (self.folder / name).touch()
        with (self.folder / name).open("r+b") as file:
            file.seek(self.sizes.get(name, 0))
            yield file
            self.sizes[name] = file.tell()

    def _write_text(self, documents: Iterable[Document]) -> bool:
        """One run of ids: the start of a document, then the documents with separators between them."""
        tokenizer, counts, dtype = self.tokenizer, self.reader.counts, id_type(self.tokenizer)
        start, separator = Framing.of(tokenizer, self.reader.source.version)

        def encode(job: Job) -> tuple[Ids, int]:
            """The job's ids, with a separator before each document, and how many documents start in it."""
            parts, count = [], 0
            for item in job:
                with _blaming(self.reader.source):
                    if isinstance(item, str):
                        parts.append(tokenizer.encode_piece(item, continued=True))
                    else:
                        parts += _separated(tokenizer, item, separator)
                        count += len(item)
            return np.concatenate(parts, dtype=dtype, casting="unsafe"), count

        tokenizer.encode_joined([""])  # loads the library once, not in each thread
        written = self.tokens_in(self.sizes)
        results = _in_parallel(encode, _jobs(documents, tokenizer))
        with self._open(TOKENS) as file, closing(results):
            for ids, count in results:
                if not counts["documents"]:
                    ids = np.concatenate([np.array(start, dtype), ids[len(separator) :]])
                counts["documents"] += count
                if self.max_tokens is not None and written + len(ids) > self.max_tokens:
                    room = self.max_tokens - written
                    file.write(ids[:room].data)
                    counts["documents"] -= int(np.isin(ids[room:], separator[-1:]).sum())
                    return False
                file.write(ids.data)
                written += len(ids)
                self._report(written)
        return True

    def _write_sequences(self, items: Iterable[Sequences]) -> bool:
        """Conversations or lines, each whole. A stream is cut only between groups."""
        source, counts, dtype = self.reader.source, self.reader.counts, id_type(self.tokenizer)
        group = SEQUENCE_GROUP if source.is_stream else 1
        written = self.tokens_in(self.sizes)
        with ExitStack() as stack:
            tokens, ends, targets = (
                stack.enter_context(self._open(name)) for name in (TOKENS, ENDS, TARGETS)
            )
            # Version 1 had no such file, and its digest must not change.
            firsts = io.BytesIO() if source.version == 1 else stack.enter_context(self._open(FIRSTS))
            for sequences in items:
                is_full = self.max_tokens is not None and written >= self.max_tokens
                if is_full and counts["documents"] % group == 0:
                    return False
                for index, (ids, is_target) in enumerate(sequences):
                    written += len(ids)
                    tokens.write(np.fromiter(ids, dtype, len(ids)).data)
                    ends.write(written.to_bytes(8, "little"))
                    targets.write(bytes(is_target))
                    firsts.write(bytes([index == 0]))
                counts["documents"] += 1
                if counts["documents"] % _REPORT_EVERY == 1:
                    self._report(written)
        return True

    def _report(self, written: int) -> None:
        if self.reader.source.is_stream:
            self.progress("Downloading and tokenising", written, self.max_tokens)
        elif self.max_tokens:
            self.progress("Tokenising", written, self.max_tokens)
        else:
            self.progress("Tokenising", self.reader.position, self.reader.source.size)


def _separated(tokenizer: Tokenizer, texts: list[str], separator: tuple[int, ...]) -> list[Ids]:
    """The ids of several short documents, in parts, with `separator` before each document."""
    separator_ids = np.array(separator, np.int32)
    end_token = () if tokenizer.eos_id is None else (tokenizer.eos_id,)
    if separator == end_token:  # some libraries then encode all of them in one call
        return [separator_ids, tokenizer.encode_joined(texts)]
    return [part for ids in tokenizer.encode_each(texts) for part in (separator_ids, ids)]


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


def _conversations(chats: Iterable[Chat], reader: Reader, tokenizer: Tokenizer) -> Iterator[Sequences]:
    with _blaming(reader.source):
        encoder = ReplyEncoder(tokenizer)
    encode = (
        partial(version1.encode_conversation, tokenizer) if reader.source.version == 1 else encoder.sequences
    )
    message_fields, shortened_before = set(_STANDARD_MESSAGE_FIELDS), reader.counts["shortened"]
    for chat in chats:
        try:
            sequences = encode(chat)
            rejected = chat.rejected if reader.source.as_pairs and isinstance(chat, Example) else None
            other_side = encode(Chat(rejected, chat.variables)) if rejected else None
        except SlmError as error:
            raise SlmError(f"{reader.where}: {error}") from error
        for name in sorted(set().union(*chat.messages) - message_fields):
            message_fields.add(name)
            if name not in encoder.template.source:
                reader.rows.unread[f"{name} (in messages)"] = None
        if reader.source.as_pairs:
            yield from _pair(sequences, other_side, reader)
            continue
        if len(sequences) > 1:
            reader.counts["several_sequences"] += 1
        if encoder.shortened:
            reader.counts["shortened"] = shortened_before + encoder.shortened
        if sequences:
            yield sequences
        else:
            reader.counts["no_reply"] += 1


def _pair(chosen: Sequences, rejected: Sequences | None, reader: Reader) -> Iterator[Sequences]:
    """The two sequences of a preference pair, or nothing if it has to be skipped."""
    if rejected is None:
        raise _not_a_pair(reader)
    if not (chosen and rejected):
        reader.counts["no_reply"] += 1
    elif len(chosen) + len(rejected) > 2:
        reader.counts["not_one_sequence"] += 1
    elif chosen == rejected:
        reader.counts["tied"] += 1
    else:
        yield [*chosen, *rejected]


def _not_a_pair(reader: Reader) -> SlmError:
    return SlmError(
        f'{reader.where} is not a preference pair. For DPO, write each row as {{"prompt": ..., '
        '"chosen": ..., "rejected": ...}. To train on good replies alone, use slm train chat.'
    )


def _lines(documents: Iterable[Document], reader: Reader, tokenizer: Tokenizer) -> Iterator[Sequences]:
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
                yield [(ids, [True] * len(ids))]


@contextmanager
def _blaming(where: object) -> Iterator[None]:
    """A tokenizer does not know which file its text came from."""
    try:
        yield
    except SlmError as error:
        raise SlmError(f"{where}: {error}") from error
