"""Which files of a folder a version-1 run read. Frozen: only the resume of such a run comes here."""

import re
from collections.abc import Sequence
from pathlib import Path

from slm_cli.data.listing import BINARY_ENDINGS, DATASET_PAPERS, ROW_ENDINGS, Listing, Walker, is_token_file
from slm_cli.data.rows import ending

_VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)
_TEXT_ENDINGS = {".txt", ".md", *ROW_ENDINGS} - {".json"}


def list_files(root: Path, entries: Sequence[Path], exclude: Sequence[str]) -> Listing:
    """Text was one corpus, whatever its files were called. Only token files had a validation split."""
    walker = Walker(root, exclude)
    files = list(dict.fromkeys(file for entry in entries for file in walker.visit(entry)))
    token_files = list(filter(is_token_file, files))
    has_text = any(ending(path) in _TEXT_ENDINGS for path in files)
    if _named_train(token_files) or (token_files and not has_text):
        validation = [path for path in token_files if _VALIDATION_NAME.search(path.name)]
        others = [path for path in token_files if path not in validation]
        return Listing(_named_train(others) or others, validation) if others else Listing(token_files)
    is_dataset = any(ending(path) in ROW_ENDINGS for path in files)
    return Listing(
        [
            path
            for path in files
            if ending(path) not in {*BINARY_ENDINGS, ".bin"}
            if not (is_dataset and path.stem.lower() in DATASET_PAPERS)
        ]
    )


def _named_train(paths: list[Path]) -> list[Path]:
    return [path for path in paths if "train" in path.name.lower()]
