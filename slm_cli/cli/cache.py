"""`slm cache` and `slm cache clear`."""

from typing import TYPE_CHECKING, Annotated

import typer

from slm_cli.cli.help import Command
from slm_cli.cli.options import Json
from slm_cli.cli.output import notice, print_json, print_table, printable
from slm_cli.errors import SlmError
from slm_cli.files import cache_dir
from slm_cli.numbers import short_bytes, short_count

if TYPE_CHECKING:
    from slm_cli.data.cache_entries import Entry

_ID_LENGTH = 8

cache = typer.Typer(rich_markup_mode=None)
commands = typer.Typer()
commands.add_typer(cache, name="cache")


@cache.callback(invoke_without_command=True, epilog="Example: slm cache && slm cache clear kernels")
def show(context: typer.Context, as_json: Json = False) -> None:
    """Show or clear the cached tokens, tokenizers and kernels.

    The cache is the folder that SLM_CACHE names, or else your user's cache folder.
    """
    context.obj = as_json
    if context.invoked_subcommand:
        return
    from slm_cli.data.cache_entries import list_entries

    entries = list_entries()
    total = sum(entry.size for entry in entries)
    if as_json:
        print_json({"path": str(cache_dir()), "bytes": total, "entries": list(map(_as_json, entries))})
        return
    if entries:
        rows = [(_id(entry), entry.kind, short_bytes(entry.size), _contents(entry)) for entry in entries]
        print_table(rows, ("ID", "Kind", "Size", "Contents"), right=(2,))
    print(printable(f"{short_bytes(total)} in {cache_dir()}"))


@cache.command(cls=Command, epilog="Example: slm cache clear data --dry-run")
def clear(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WHAT",
            help="IDs or sources as `slm cache` lists them, or data, tokenizers or kernels. [default: all]",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would go, and remove nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove entries, except those that a running job uses."""
    from slm_cli.data.cache_entries import KINDS, clear_drafts, list_entries

    removed: list[Entry] = []
    kept: list[Entry] = []
    for entry in _choose(list_entries(), names or list(KINDS)):
        is_removed = not entry.is_in_use if dry_run else entry.remove()
        (removed if is_removed else kept).append(entry)
    for kind in KINDS:
        if not dry_run and kind in (names or KINDS):
            clear_drafts(kind)
    for entry in kept:
        notice(f"Keeping {_id(entry)} ({entry.source or entry.kind}), which a running job uses.")
    for entry in removed:
        if entry.is_download or entry.runs:
            notice(_consequence(entry))
    freed = sum(entry.size for entry in removed)
    if as_json or context.obj:
        removed_json, kept_json = list(map(_as_json, removed)), list(map(_as_json, kept))
        print_json({"dry_run": dry_run, "bytes": freed, "removed": removed_json, "kept": kept_json})
        return
    count = "1 entry" if len(removed) == 1 else f"{len(removed):,} entries"
    print(f"{'Would remove' if dry_run else 'Removed'} {count}, {short_bytes(freed)}.")


def _choose(entries: list["Entry"], names: list[str]) -> list["Entry"]:
    """Every name is checked before anything is removed."""
    from slm_cli.data.cache_entries import KINDS

    def is_named(entry: "Entry", name: str) -> bool:
        return name in (entry.kind, entry.source, _id(entry), entry.path.name, str(entry.path))

    for name in names:
        if name not in KINDS and not any(is_named(entry, name) for entry in entries):
            raise SlmError(
                f"The cache in {cache_dir()} holds no {name!r}, so nothing was removed. "
                "Give an ID or a source from `slm cache`, or data, tokenizers or kernels."
            )
    return [entry for entry in entries if any(is_named(entry, name) for name in names)]


def _consequence(entry: "Entry") -> str:
    who = ", ".join(map(str, entry.runs)) or "a run that used it"
    if not entry.is_download:
        return f"To resume or evaluate {who}, {entry.source} will be tokenised again, and must be unchanged."
    version = f"at commit {entry.commit[:7]}" if entry.commit else "as the hub has it then"
    return f"To resume or evaluate {who}, slm will download {entry.source} again, {version}."


def _id(entry: "Entry") -> str:
    return entry.path.name[:_ID_LENGTH]


def _contents(entry: "Entry") -> str:
    parts = []
    if entry.source:
        parts.append(f"{short_count(entry.tokens or 0)} tokens of {entry.source}")
    else:
        descriptions = {"data": "unfinished or damaged", "tokenizers": "a trained vocabulary"}
        parts.append(descriptions.get(entry.kind, "compiled for generating on a CPU"))
    if entry.commit:
        parts.append(f"commit {entry.commit[:7]}")
    if entry.runs:
        parts.append(f"used by {', '.join(run.name for run in entry.runs)}")
    if entry.is_in_use:
        parts.append("in use now")
    return "; ".join(parts)


def _as_json(entry: "Entry") -> dict[str, object]:
    return {
        "id": _id(entry),
        "kind": entry.kind,
        "path": str(entry.path),
        "bytes": entry.size,
        "source": entry.source,
        "tokens": entry.tokens,
        "commit": entry.commit,
        "runs": list(map(str, entry.runs)),
        "in_use": entry.is_in_use,
    }
