"""Files of prompts."""

from pathlib import Path

from slm_cli.data.json_rows import json_rows
from slm_cli.data.rows import InputFile
from slm_cli.errors import SlmError


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    """JSONL rows with "prompt", or else one prompt on each line that is not blank."""
    file = InputFile(path, encoding)
    lines = [(number, line) for number, line in file.lines() if line.strip()]  # once: it may be a pipe
    if not lines:
        raise SlmError(f"{path} holds no prompts. Write one on each line.")
    if file.format != "json":
        return [line.removesuffix("\n") for _, line in lines]
    prompts = []
    for line, row in json_rows(file):
        if not isinstance(row.get("prompt"), str):
            raise SlmError(
                f'{path}, line {line} has no text in "prompt" (its fields: {", ".join(row)}). '
                'Write each row as {"prompt": "..."}.'
            )
        prompts.append(row["prompt"])
    return prompts
