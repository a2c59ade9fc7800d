"""How a source names a Hugging Face dataset."""

from typing import NamedTuple

from slm_cli.errors import UsageError, suggest

_OPTIONS = ("revision", "data_dir", "data_files")


class Address(NamedTuple):
    """hf:NAME[@REVISION][:CONFIG[:SPLIT]][:data_dir=DIR][:data_files=GLOB]..."""

    name: str
    config: str | None
    split: str
    revision: str | None
    data_dir: str | None
    data_files: tuple[str, ...]

    @classmethod
    def parse(cls, location: str) -> "Address":
        repository, *parts = location.removeprefix("hf:").split(":")
        name, at, revision = repository.partition("@")
        options: dict[str, list[str]] = {key: [] for key in _OPTIONS}
        if at:
            options["revision"].append(revision)
        names = []
        for part in parts:
            key, equals, value = part.partition("=")
            if not equals:
                names.append(part)
            elif key in options:
                options[key].append(value)
            else:
                raise UsageError(f"{location}: a hub dataset has no option {key!r}. {suggest(key, _OPTIONS)}")
        for key, values in options.items():
            if not all(values) or (len(values) > 1 and key != "data_files"):
                raise UsageError(f"{location}: give one value for {key}.")
        config, split, *extra = [*names, "", ""]
        if not name or any(extra) or "?" in name:
            raise UsageError(
                f"{location}: write a hub dataset as hf:NAME, hf:NAME:CONFIG or hf:NAME:CONFIG:SPLIT. "
                "NAME may end in @REVISION, and :data_dir=DIR or :data_files=GLOB may follow."
            )
        if options["data_files"] and split not in ("", "train"):
            raise UsageError(f"{location}: data_files chooses the files by itself. Leave the split out.")
        return cls(
            name,
            config or None,
            split or "train",
            next(iter(options["revision"]), None),
            next(iter(options["data_dir"]), None),
            tuple(options["data_files"]),
        )

    def has_same_rows(self, other: "Address") -> bool:
        """Whether both name one split. Two revisions of it count as one, since they mostly overlap."""

        def rows(address: Address) -> tuple[object, ...]:
            name, config = address.name.lower(), address.config or "default"
            return name, config, address.split, (address.data_dir or "").strip("/"), set(address.data_files)

        return rows(self) == rows(other)
