"""Files of prompts."""

import logging
from collections.abc import Iterator
from pathlib import Path

from slm_cli.data.json_rows import json_rows
from slm_cli.data.messages import BadRow, is_missing
from slm_cli.data.records import FIELDS, RowReader
from slm_cli.data.rows import InputFile, Row
from slm_cli.data.tables import MissingColumn, csv_rows, parquet_rows
from slm_cli.errors import SlmError

log = logging.getLogger(__name__)


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    """Rows with "prompt", or else one prompt on each line that is not blank."""
    file = InputFile(path, encoding)
    if file.format == "text":
        prompts = [line.removesuffix("\n") for _, line in file.lines() if line.strip()]
    else:
        prompts = _from_rows(file)
    if not prompts:
        raise SlmError(f"{path} holds no prompts. Write one on each line.")
    return prompts


def _from_rows(file: InputFile) -> list[str]:
    reader, prompts = RowReader(), []
    try:
        for number, row in _rows(file):
            try:
                prompts.append(reader.prompt(row))
            except BadRow as error:
                raise SlmError(f"{file.path}, {file.unit} {number}: {error}") from None
    except MissingColumn as error:
        raise SlmError(f"{error} Add that header, or save one prompt on each line of a .txt file.") from None
    if reader.unread:
        log.info("%s: these fields are not used: %s.", file.path, ", ".join(reader.unread))
    return prompts


def _rows(file: InputFile) -> Iterator[tuple[int, Row]]:
    if file.format == "json":
        return json_rows(file)
    if file.format == "parquet":
        return parquet_rows(file, lambda names: names)
    rows = csv_rows(file, ["prompt", *FIELDS["prompt"]])
    return ((number, row) for number, row in rows if not all(map(is_missing, row.values())))
