"""Files of prompts."""

import re
from pathlib import Path

from slm_cli.data.rows import json_rows, text_lines
from slm_cli.errors import SlmError

_JSON_ENDINGS = {".jsonl", ".ndjson", ".json"}
_PROMPT_ROW = re.compile(r'\s*\{.*"prompt"\s*:')


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    """JSONL rows with "prompt", or else one prompt on each line that is not blank."""
    prompts = [line for _, line in text_lines(path, encoding) if line.strip()]
    if not prompts:
        raise SlmError(f"{path} holds no prompts. Write one on each line.")
    if _JSON_ENDINGS.isdisjoint(suffix.lower() for suffix in path.suffixes) and not _PROMPT_ROW.match(
        prompts[0]
    ):
        return prompts
    prompts = []
    for line, row in json_rows(path, encoding):
        if not isinstance(row.get("prompt"), str):
            raise SlmError(
                f'{path}, line {line} has no text in "prompt" (its fields: {", ".join(row)}). '
                'Write each row as {"prompt": "..."}.'
            )
        prompts.append(row["prompt"])
    return prompts
