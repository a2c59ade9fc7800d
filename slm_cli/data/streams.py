"""Rows of a Hugging Face dataset at one commit, fetched from any position as they are asked for."""

import io
import json
import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from slm_cli import hub
from slm_cli.data.address import Address
from slm_cli.data.rows import Row
from slm_cli.errors import SlmError, UsageError

ChooseColumns = Callable[[list[str]], list[str]]
Batches = Generator[tuple["Position", list[Row]], None, None]

_OWN_DATA = "To train on your own text instead, give --data PATH."
_BATCH_ROWS = 64  # several times faster than row by row
_REQUEST_BYTES = 1 << 23
_PROBE_BYTES = 1 << 20
_MAX_FILES_MEASURED = 16
_RETRIES = 3  # after 1, 2 and 4 seconds


class Position(NamedTuple):
    """The place between two rows of a stream."""

    shard: int = 0
    row: int = 0
    """How many rows of that shard lie before it."""
    total_rows: int = 0
    """And of the whole stream."""


class Size(NamedTuple):
    """Estimates, from the sizes of some files and the start of the first."""

    bytes: int
    rows: int | None
    """None for a format whose rows cannot be counted without parsing them."""


class StreamError(SlmError):
    """The hub or the network failed. What was read before is good."""


class Stream:
    """One split of a dataset, as it is at `commit`. Use `open_stream`."""

    def __init__(self, location: str, address: Address, commit: str) -> None:
        import datasets

        self.location, self.commit = location, commit
        self._builder = datasets.load_dataset_builder(
            address.name,
            address.config,
            revision=commit,
            data_dir=address.data_dir,
            data_files=list(address.data_files) or None,
        )
        self._dataset = self._builder.as_streaming_dataset(address.split)
        self._files = list((self._builder.config.data_files or {}).get(address.split, ()))
        # A sum of splits, such as train+test, has no list of files, and is read as one shard.
        self._shards = self._dataset.num_shards if self._files else 1

    def batches(self, start: Position, choose: ChooseColumns) -> Batches:
        """Rows, each time with the position after them. An empty batch ends each shard."""
        total = start.total_rows
        try:
            for shard in range(start.shard, self._shards):
                row = start.row if shard == start.shard else 0
                read = self._parquet_batches if self._is_plain_parquet else self._parsed_batches
                for columns in read(shard, row, choose):
                    values = zip(*columns.values(), strict=True)
                    if rows := [dict(zip(columns, each, strict=True)) for each in values]:
                        row, total = row + len(rows), total + len(rows)
                        yield Position(shard, row, total), rows
                yield Position(shard + 1, 0, total), []
        except (SlmError, MemoryError, ImportError):
            raise
        except Exception as error:  # from datasets, fsspec, pyarrow or the HTTP library
            raise StreamError(f"Cannot read {self.location} past row {total:,} ({_cause(error)}).") from error

    def has_ended(self, position: Position) -> bool:
        return position.shard == self._shards

    def size(self) -> Size | None:
        """None if the hub does not say."""
        from huggingface_hub import HfFileSystem

        with suppress(Exception):  # whatever is wrong, reading the rows reports it
            step = max(1, len(self._files) // _MAX_FILES_MEASURED)
            sizes = [HfFileSystem().size(file) for file in self._files[::step]]
            total = sum(sizes) * len(self._files) // len(sizes)
            rows_per_byte = self._rows_per_byte()
            return Size(total, round(total * rows_per_byte) if rows_per_byte else None)
        return None

    def bytes_per_second(self, most_bytes: int) -> float | None:
        """The speed of one request for the start of the first file. None if that fails."""
        with suppress(Exception), _open(self._files[0], cache_type="none") as file:
            started = time.perf_counter()
            return len(file.read(most_bytes)) / (time.perf_counter() - started)
        return None

    @property
    def _is_plain_parquet(self) -> bool:
        config = self._builder.config
        is_filtered = getattr(config, "filters", None) or getattr(config, "columns", None)
        return self._builder.name == "parquet" and len(self._files) == self._shards and not is_filtered

    def _parquet_batches(self, shard: int, skipped: int, choose: ChooseColumns) -> Iterator[dict[str, Any]]:
        """Seeks to the row group. `datasets` would download the file from its start, with every column."""
        from datasets import Features
        from datasets.table import table_cast
        from pyarrow import Table
        from pyarrow.parquet import ParquetFile

        names = choose(self._dataset.column_names)
        features = Features({name: self._dataset.features[name] for name in names})
        schema = features.arrow_schema
        with _open(self._files[shard], block_size=_REQUEST_BYTES) as file:
            # Buffered reads of several columns would alternate, and each would discard the read-ahead.
            table = ParquetFile(file, pre_buffer=False, buffer_size=_PROBE_BYTES if len(names) == 1 else 0)
            first_group = 0
            while first_group < table.num_row_groups:
                group_rows = table.metadata.row_group(first_group).num_rows
                if skipped < group_rows:
                    break
                first_group, skipped = first_group + 1, skipped - group_rows
            for group in range(first_group, table.num_row_groups):
                for batch in table.iter_batches(4 * _BATCH_ROWS, [group], names, use_threads=False):
                    wanted = Table.from_batches([batch.slice(min(skipped, len(batch)))])
                    skipped = max(0, skipped - len(batch))
                    yield features.decode_batch(table_cast(wanted, schema).to_pydict())

    def _parsed_batches(self, shard: int, skipped: int, choose: ChooseColumns) -> Iterator[dict[str, Any]]:
        """Other formats have no index, so the rows before `skipped` are fetched again and dropped."""
        dataset = self._dataset.shard(self._shards, shard) if self._shards > 1 else self._dataset
        if dataset.column_names:
            dataset = dataset.select_columns(choose(dataset.column_names))
        for batch in dataset.iter(batch_size=_BATCH_ROWS):
            yield {name: values[skipped:] for name, values in batch.items()}
            skipped = max(0, skipped - _BATCH_ROWS)

    def _rows_per_byte(self) -> float | None:
        from fsspec.compression import compr as decompressors
        from fsspec.utils import infer_compression
        from pyarrow.parquet import ParquetFile

        with _open(self._files[0], block_size=_PROBE_BYTES) as file:
            if self._is_plain_parquet:
                return float(ParquetFile(file).metadata.num_rows / file.size)
            if self._builder.name != "json":
                return None
            decompress = decompressors[infer_compression(self._files[0])]
            lines = io.BytesIO(decompress(file, mode="rb").read(_PROBE_BYTES)).readlines()
            with suppress(ValueError):  # an array, or an object on many lines
                if len(lines) > 1 and isinstance(json.loads(lines[0]), dict):
                    return float(sum(1 for line in lines if line.strip()) / file.tell())
            return None


@contextmanager
def open_stream(location: str, commit: str | None = None) -> Iterator[Stream]:
    """Without a `commit`, the one that the location's revision or the main branch now points to."""
    address = Address.parse(location)
    commit = _resolve_commit(location, address.name, commit or address.revision)
    with _client_settings():
        try:
            stream = Stream(location, address, commit)
        except (MemoryError, ImportError):
            raise
        except Exception as error:
            is_wrong_name = isinstance(error, ValueError | FileNotFoundError)
            advice = f"Check the name. {_OWN_DATA}" if is_wrong_name else "Check the network and try again."
            raise StreamError(f"Cannot read {location} ({_cause(error)}). {advice}") from error
        yield stream


def stream_rows(location: str, choose: ChooseColumns) -> Iterator[tuple[int, Row]]:
    """Numbered rows from the start. Only the columns that `choose` picks are read."""
    with open_stream(location) as stream, closing(stream.batches(Position(), choose)) as batches:
        try:
            yield from enumerate(chain.from_iterable(rows for _, rows in batches), 1)
        except StreamError as error:
            raise StreamError(f"{error} Check the network and run the command again.") from error


def _resolve_commit(location: str, name: str, revision: str | None) -> str:
    """One quick request, since `datasets` takes seconds to import and then retries for minutes."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HFValidationError, RevisionNotFoundError

    try:
        return str(HfApi().dataset_info(name, revision=revision, timeout=hub.TIMEOUT_S).sha)
    except HFValidationError as error:
        raise UsageError(f"{location}: write a hub dataset as hf:OWNER/NAME. {_OWN_DATA}") from error
    except RevisionNotFoundError as error:
        raise StreamError(
            f"Cannot read {location}: the hub has no branch, tag or commit {revision} of it. Check the "
            "name. If the dataset has lost the commit that a download or run began with, start a new run "
            "after `slm cache clear`."
        ) from error
    except Exception as error:
        raise StreamError(f"Cannot read {location}: {hub.explain(error)} {_OWN_DATA}") from error


def _open(url: str, **options: Any) -> Any:
    from huggingface_hub import HfFileSystem

    return HfFileSystem().open(url, "rb", **options)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


@contextmanager
def _client_settings() -> Iterator[None]:
    """Makes the clients quiet, and quick to give up: a download that fails loses nothing."""
    import datasets
    from huggingface_hub import hf_file_system
    from huggingface_hub.utils import http_backoff

    settings = {
        # Requests go to the hub alone. Behind a mirror, others cost a timeout each.
        "USE_PARQUET_EXPORT": False,
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        # `datasets` would repeat the hub client's own retries twenty times.
        "STREAMING_READ_MAX_RETRIES": 1,
        "STREAMING_READ_RETRY_INTERVAL": 0,
        "STREAMING_OPEN_MAX_RETRIES": 1,
        "STREAMING_OPEN_RETRY_INTERVAL": 0,
    }
    changes: list[tuple[object, str, object]] = [(datasets.config, *each) for each in settings.items()]
    # By itself, the hub's client tries six times, and its older releases not at all if a reply breaks off.
    request = partial(http_backoff, max_retries=_RETRIES, retry_on_exceptions=Exception)
    changes.append((hf_file_system, "http_backoff", request))
    with ExitStack() as stack:
        for module, name, value in changes:
            stack.callback(setattr, module, name, getattr(module, name, None))
            setattr(module, name, value)
        for name in ("huggingface_hub.utils._http", "datasets.utils.file_utils"):
            logging.getLogger(name).addFilter(_is_rate_limit)
            stack.callback(logging.getLogger(name).removeFilter, _is_rate_limit)
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


def _is_rate_limit(record: logging.LogRecord) -> bool:
    """The one retry worth showing, since its wait can last minutes."""
    return "Rate limited" in record.getMessage()
