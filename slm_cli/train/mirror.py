"""Lets a run resume on machines that do not share its folder, by sending them the main rank's saves."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import xxhash

from slm_cli.errors import SlmError
from slm_cli.train.distributed import World
from slm_cli.train.folder import RunFolder

log = logging.getLogger(__name__)

_CHUNK_BYTES = 64 << 20
_HEADER_BYTES = 1 << 20


@contextmanager
def main_ranks_folder(folder: RunFolder, world: World) -> Iterator[RunFolder]:
    """`folder` if this rank sees the same saves in it as the main rank, and otherwise a temporary copy.

    Only the main rank writes to a run folder, so the others need it only to start.
    """
    listings = world.gather_objects(_listing(folder)) if world.size > 1 else [{}]
    if all(listing == listings[0] for listing in listings):
        yield folder
        return
    if not listings[0]:
        holder = next(rank for rank, listing in enumerate(listings) if listing)
        raise SlmError(
            f"The saves of {folder.path} are on the machine of process {holder}, but a run resumes from that "
            "of process 0, which has none. Give that machine node rank 0, or copy the folder."
        )
    log.info("Sending the saves of %s to the machines that do not share that folder.", folder.path)
    needs_copy = listings[world.rank] != listings[0]
    with tempfile.TemporaryDirectory(prefix="slm-run-") if needs_copy else nullcontext() as copy:
        for name in listings[0]:
            _broadcast_file(folder.path / name, Path(copy, name) if copy else None, world)
        yield RunFolder(Path(copy)) if copy else folder


def _listing(folder: RunFolder) -> dict[str, tuple[int, str]]:
    """The size and the start of each file that a resume reads. A save's header holds a digest of the rest."""
    if not any(map(Path.is_file, folder.saves)):
        return {}
    listing = {}
    for path in filter(Path.is_file, (*folder.saves, folder.base, folder.mark)):
        with path.open("rb") as file:
            header = xxhash.xxh3_64_hexdigest(file.read(_HEADER_BYTES))
        listing[path.relative_to(folder.path).as_posix()] = (path.stat().st_size, header)
    return listing


def _broadcast_file(source: Path, target: Path | None, world: World) -> None:
    """Send the main rank's `source` in chunks. The ranks that give a `target` keep it there."""
    with ExitStack() as stack:
        reader = stack.enter_context(source.open("rb")) if world.is_main else None
        if target:
            target.parent.mkdir(exist_ok=True)
        writer = stack.enter_context(target.open("wb")) if target else None
        while chunk := world.broadcast(reader.read(_CHUNK_BYTES) if reader else b""):
            if writer:
                writer.write(chunk)
