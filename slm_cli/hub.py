"""Files from the Hugging Face hub. A cached file costs no request and no import of the client."""

import os
from contextlib import suppress
from pathlib import Path

from slm_cli.errors import SlmError

TIMEOUT_S = 10


def download(repo: str, filename: str) -> Path | None:
    """The local copy of a model repository's file, or None if the hub has no such file."""
    if cached := _cache_entry(repo, "snapshots", filename):
        if cached.is_file():
            return cached
        if (absent := _cache_entry(repo, ".no_exist", filename)) and absent.exists():
            return None

    import huggingface_hub as client

    try:
        # hf_hub_download retries for minutes without a network, so ask once first.
        client.get_hf_file_metadata(client.hf_hub_url(repo, filename), timeout=TIMEOUT_S)
        return Path(client.hf_hub_download(repo, filename))
    except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
        if http_status(error) != 404:
            raise SlmError(f"Cannot download {filename} of {repo}: {explain(error)}") from error
    if absent := _cache_entry(repo, ".no_exist", filename):
        with suppress(OSError):  # the cache may be read-only
            absent.parent.mkdir(parents=True, exist_ok=True)
            absent.touch()
    return None


def http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def explain(error: BaseException) -> str:
    """Why a request to the hub failed, and what to do about it."""
    status = http_status(error)
    if status in (401, 403, 404):
        return (
            f"the hub does not have it, or it is private (HTTP {status}). "
            "Check the name, or log in with `hf auth login`."
        )
    cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return f"the hub is out of reach ({cause}). Check the network."


def _cache_entry(repo: str, section: str, filename: str) -> Path | None:
    """Where the client's cache keeps a file of the main branch, if it has seen the repository."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    folder = cache / "--".join(["models", *repo.split("/")])
    if ".." in Path(filename).parts or Path(filename).is_absolute():
        raise SlmError(f"{repo} names the file {filename}, which lies outside it. Use another model.")
    try:
        return folder / section / (folder / "refs" / "main").read_text().strip() / filename
    except OSError:
        return None
