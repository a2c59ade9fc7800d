"""A run folder's record of its data: to name a file that has changed, and to find what was held out."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from slm_cli.data.cache import note_run
from slm_cli.data.corpus import Corpus
from slm_cli.data.sources import Sample, Source
from slm_cli.data.spec import DataSpec
from slm_cli.data.training import TrainingData, training_data
from slm_cli.errors import SlmError
from slm_cli.files import atomic
from slm_cli.progress import Progress
from slm_cli.text.tokenizer import Tokenizer

FILE_NAME = ".slm-sources.json"
VERSION = 1

_READING_FIELDS = ("text_field", "encoding", "version", "exclude", "as_pairs")
_MAX_DIGESTS = 1000  # in a checkpoint
_MAX_FILES_NAMED = 20


def write_provenance(run_folder: Path, data: TrainingData) -> None:
    """The paths stay here. Checkpoints, which people share, hold only digests."""
    spec, first = data.spec, data.spec.sources[0]
    record = {
        "version": VERSION,
        "directory": str(Path.cwd()),
        "sources": [str(source) for source in spec.sources],
        "val_source": spec.val_source and str(spec.val_source),
        "reading": {name: getattr(first, name) for name in _READING_FIELDS},
        "sample": first.sample,
        "val_fraction": spec.val_fraction,
        "weights": spec.weights,
        "block_size": data.block_size,
        "max_tokens": data.max_tokens,
        "decisions": data.decisions,
        "digest": data.digest,
        "files": {name: digest for name, (_, _, digest) in _files(spec).items()},
    }
    with atomic(run_folder / FILE_NAME) as draft:
        draft.write_text(json.dumps(record))
    for corpus in data.corpora:
        if corpus.folder:
            note_run(corpus.folder, run_folder)


def describe_changes(run_folder: Path, spec: DataSpec) -> list[str]:
    """Which files differ from those that the run last read. Files that only moved do not count."""
    record = read_provenance(run_folder)
    if record is None:
        return []
    before, now = record["files"], _files(spec)
    old_digests, new_digests = set(before.values()), {digest for _, _, digest in now.values()}
    changed = {name: entry for name, entry in now.items() if entry[2] not in old_digests}
    changes = [
        f"{path} {'has changed' if name in before else 'is new'}" for name, (_, path, _) in changed.items()
    ]
    changes += [f"{name} is gone" for name in before if name not in now and before[name] not in new_digests]
    if len(changes) > _MAX_FILES_NAMED:
        return [*changes[:_MAX_FILES_NAMED], f"and {len(changes) - _MAX_FILES_NAMED:,} more files"]
    for source in spec.sources:
        paths = [path for owner, path, _ in changed.values() if owner is source]
        if 0 < len(paths) < len(source.files):
            changes.append(f"if that is no part of the data, add: {source.exclude_options(paths)}")
    return changes


def held_out_corpora(
    run_folder: Path, record: dict[str, Any], tokenizer: Tokenizer, progress: Progress
) -> list[Corpus]:
    """What the run never trained on. `record` is its provenance."""
    spec = _spec(record)
    data = training_data(
        spec,
        tokenizer,
        record["block_size"],
        max_tokens=record["max_tokens"],
        decisions=record["decisions"],
        progress=progress,
    )
    if data.digest != record["digest"]:
        changes = "".join(f"\n  {change}" for change in describe_changes(run_folder, spec))
        raise SlmError(
            f"The data of {run_folder} has changed since it was trained:{changes}\n"
            "Restore it, or give other text to score with --data."
        )
    if not data.is_held_out:
        raise SlmError(f"{run_folder} held nothing out of its data. Give other text to score with --data.")
    corpora = [each.corpus for each in data.validation if each.corpus]
    if spec.sources[0].as_pairs:  # a low loss on rejected replies would be no merit
        corpora = [corpus.pick(range(0, len(corpus.conversation_numbers), 2)) for corpus in corpora]
    return corpora


def content_digests(source: Source, corpus: Corpus) -> list[str]:
    """Digests by which the same data is recognised later: as a whole, and its largest files one by one."""
    states = sorted(source.file_states().values(), key=lambda state: -state.size)
    files = [state.digest for state in states[:_MAX_DIGESTS] if state.size]
    return [source.fingerprint() if source.is_stream else corpus.digest, *files]


def _files(spec: DataSpec) -> dict[str, tuple[Source, Path, str]]:
    """By absolute name: each file's source, its path as the user would write it, and its digest."""
    sources = [*spec.sources, *(source.validation for source in spec.sources), spec.val_source]
    return {
        str(path.absolute()): (source, path, state.digest)
        for source in filter(None, sources)
        for path, state in source.file_states().items()
    }


def _spec(record: dict[str, Any]) -> DataSpec:
    directory = Path(record["directory"])
    reading = record["reading"] | {"exclude": tuple(record["reading"]["exclude"])}

    def locate(location: str) -> Source:
        """From where the run was started or, if the project has been moved, from here."""
        source = Source(location, **reading)
        if source.is_local and directory.is_dir() and directory != Path.cwd():
            return Source(str(directory / source.path), **reading)
        return source

    sample = Sample(*record["sample"]) if record["sample"] else None
    return DataSpec.of(
        [replace(locate(location), sample=sample) for location in record["sources"]],
        locate(record["val_source"]) if record["val_source"] else None,
        val_fraction=record["val_fraction"],
        weights=record["weights"] and tuple(record["weights"]),
    )


def read_provenance(run_folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        record = json.loads((run_folder / FILE_NAME).read_bytes())
        if isinstance(record, dict) and record.get("version") == VERSION:
            return record
    return None
