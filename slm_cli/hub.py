"""Files from the Hugging Face hub. A cached file costs no request and no import of the client."""

import errno
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slm_cli.errors import SlmError, first_line
from slm_cli.files import read_json, user_path

log = logging.getLogger(__name__)

TIMEOUT_S = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".gguf", ".json", ".model", ".pkl", ".txt")


@dataclass
class ModelFolder:
    """A model's files: a folder on disk, or a hub repository whose files are fetched when asked for."""

    name: str  # as messages show it; for a repository, its id
    path: Path | None = None  # None for a repository
    _is_offline: bool = False

    @classmethod
    def local(cls, path: Path) -> "ModelFolder":
        return cls(str(path), path)

    def find(self, filename: str) -> Path | None:
        if self.path is None:
            return download(self.name, filename)
        return self.path / filename if (self.path / filename).is_file() else None

    def find_optional(self, filename: str) -> Path | None:
        """For files that many models lack. A cached model opens offline, where that cannot be confirmed."""
        if self._is_offline:
            cached = _cache_entry(self.name, "snapshots", filename)
            return cached if cached and cached.is_file() else None
        try:
            return self.find(filename)
        except SlmError as error:
            self._is_offline = True
            log.warning("Using only the files of %s that are already cached. %s", self.name, error)
            return None

    def read_json(self, filename: str) -> dict[str, Any]:
        """An optional JSON file. It is empty if there is none."""
        path = self.find_optional(filename)
        return read_json(path) if path else {}


def open_repository(name: str, first_file: str) -> ModelFolder | None:
    """The repository that `name` stands for, if it reads as OWNER/NAME and not as a mistyped path.

    `first_file` is asked for at once, so that a name that is neither gets a message that says both.
    """
    path = user_path(name)
    if not _REPO_ID.fullmatch(name) or path.suffix.lower() in _FILE_ENDINGS or path.parent.exists():
        return None
    try:
        download(name, first_file)
    except SlmError as error:
        raise SlmError(f"{name}: no such file or folder, so it was taken for a hub id. {error}") from None
    return ModelFolder(name)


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
    except (AttributeError, ImportError, MemoryError, NameError, TypeError):
        raise  # a fault of ours or of this machine, not of the hub or the network
    except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise SlmError(
                f"Cannot store {filename} of {repo} in the Hugging Face cache ({error.strerror}). "
                "Check free space and permissions, or set HF_HOME to another folder."
            ) from error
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
    if status and error.response.headers.get("X-Error-Code") == "GatedRepo":  # type: ignore[attr-defined]
        return (
            f"it is gated (HTTP {status}). Ask for access on its page on the hub, "
            "then log in with `hf auth login`."
        )
    if status in (401, 403, 404):
        return (
            f"the hub does not have it, or it is private (HTTP {status}). "
            "Check the name, or log in with `hf auth login`."
        )
    cause = f"HTTP {status}" if status else first_line(error)
    return f"the hub is out of reach ({cause}). Check the network."


def _cache_entry(repo: str, section: str, filename: str) -> Path | None:
    """Where the client's cache keeps a file of the main branch, if it has seen the repository.

    The client's `try_to_load_from_cache` reads the same, but importing it adds 0.1 s to every start, and
    it cannot record a file as absent where a mirror's 404 does not name the commit.
    """
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    chosen = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    cache = Path(chosen or Path(home, "hub")).expanduser()
    folder = cache / "--".join(["models", *repo.split("/")])
    if ".." in Path(filename).parts or Path(filename).is_absolute():
        raise SlmError(f"{repo} names the file {filename}, which lies outside it. Use another model.")
    try:
        return folder / section / (folder / "refs" / "main").read_text().strip() / filename
    except OSError:
        return None
