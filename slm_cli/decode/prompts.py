"""Files of prompts."""

import re
from pathlib import Path

from slm_cli.data.rows import InputFile, ending
from slm_cli.data.sources import JSON_ENDINGS
from slm_cli.errors import SlmError

_PROMPT_ROW = re.compile(r'\s*\{.*"prompt"\s*:')


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    """JSONL rows with "prompt", or else one prompt on each line that is not blank."""
    file = InputFile(path, encoding)
    lines = [(number, line) for number, line in file.lines() if line.strip()]  # once: it may be a pipe
    if not lines:
        raise SlmError(f"{path} holds no prompts. Write one on each line.")
    if ending(path) not in JSON_ENDINGS and not _PROMPT_ROW.match(lines[0][1]):
        return [line.removesuffix("\n") for _, line in lines]
    prompts = []
    for line, row in file.json_rows(iter(lines)):
        if not isinstance(row.get("prompt"), str):
            raise SlmError(
                f'{path}, line {line} has no text in "prompt" (its fields: {", ".join(row)}). '
                'Write each row as {"prompt": "..."}.'
            )
        prompts.append(row["prompt"])
    return prompts
