"""Files of prompts."""

import re
from contextlib import closing
from pathlib import Path

from slm_cli.data.messages import BadRow
from slm_cli.data.records import RowReader
from slm_cli.data.rows import FORMATS, InputFile, ending
from slm_cli.data.schemas import FIELDS
from slm_cli.data.tables import MissingColumn, all_rows
from slm_cli.errors import SlmError

_ROW_KEY = re.compile(rf'"({"|".join(["text", *FIELDS["prompt"], *FIELDS["messages"]])})"\s*:', re.IGNORECASE)


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    """Rows with "prompt", or else one prompt on each line that is not blank."""
    file = InputFile(path, encoding)
    if _holds_rows(file):
        prompts = _from_rows(file)
    else:
        prompts = [line.removesuffix("\n") for _, line in file.lines() if line.strip()]
    if not prompts:
        raise SlmError(f"{path} holds no prompts. Write one on each line.")
    return prompts


def _holds_rows(file: InputFile) -> bool:
    """In a text file, a line of JSON with none of a row's fields is itself a prompt."""
    if file.format != "json" or ending(file.path) in FORMATS:
        return file.format != "text"
    with closing(file.blocks()) as blocks:
        return bool(_ROW_KEY.search(next(blocks)))


def _from_rows(file: InputFile) -> list[str]:
    reader, prompts = RowReader(), []
    try:
        for number, row in all_rows(file, ["prompt", *FIELDS["prompt"]]):
            try:
                prompts.append(reader.prompt(row))
            except BadRow as error:
                raise SlmError(f"{file.path}, {file.unit} {number}: {error}") from None
    except MissingColumn as error:
        raise SlmError(f"{error} Add that header, or save one prompt on each line of a .txt file.") from None
    reader.report_unread(file.path)
    return prompts
