"""Rows of a Hugging Face dataset, fetched as they are asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slm_cli import hub
from slm_cli.data.rows import Row
from slm_cli.errors import SlmError, UsageError

_OWN_DATA = "To train on your own text instead, give --data PATH."


def stream_rows(location: str, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[int, Row]]:
    """`location` is hf:NAME[:CONFIG[:SPLIT]]. Only the columns that `choose` picks are fetched."""
    name, config, split, *extra = [*location.removeprefix("hf:").split(":"), "", ""]
    if not name or any(extra):
        raise UsageError(
            f"{location}: write a hub dataset as hf:NAME, hf:NAME:CONFIG or hf:NAME:CONFIG:SPLIT."
        )
    _check_reachable(location, name)

    import datasets

    number = 0
    try:
        with _quiet_client():
            dataset = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        if dataset.column_names:
            dataset = dataset.select_columns(choose(dataset.column_names))
        for batch in dataset.iter(batch_size=64):  # several times faster than row by row
            for values in zip(*batch.values(), strict=True):
                number += 1
                yield number, dict(zip(batch, values, strict=True))
    except (SlmError, MemoryError, ImportError):
        raise
    except Exception as error:  # from datasets, fsspec, pyarrow or the HTTP library
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        advice = "Check the network and run the command again." if number else f"Check the name. {_OWN_DATA}"
        raise SlmError(f"Cannot read {location} past row {number:,} ({cause}). {advice}") from error


@contextmanager
def _quiet_client() -> Iterator[None]:
    """No progress bars, and requests to the hub alone: behind a mirror, others cost a timeout each."""
    import datasets

    config = datasets.config
    had_bars = datasets.is_progress_bar_enabled()
    before = config.USE_PARQUET_EXPORT, config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.disable_progress_bars()
    config.USE_PARQUET_EXPORT = config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        config.USE_PARQUET_EXPORT, config.HF_UPDATE_DOWNLOAD_COUNTS = before
        if had_bars:
            datasets.enable_progress_bars()


def _check_reachable(location: str, name: str) -> None:
    """One quick request, since `datasets` takes seconds to import and then retries for minutes."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HFValidationError

    try:
        HfApi().dataset_info(name, timeout=hub.TIMEOUT_S)
    except HFValidationError as error:
        raise UsageError(f"{location}: write a hub dataset as hf:OWNER/NAME. {_OWN_DATA}") from error
    except Exception as error:
        raise SlmError(f"Cannot read {location}: {hub.explain(error)} {_OWN_DATA}") from error
