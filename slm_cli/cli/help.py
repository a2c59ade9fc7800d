"""How a command's --help is laid out."""

import re
from typing import Any

from typer.core import TyperArgument, TyperCommand

# The commands that run a model have some thirty options, so the ones that they share are listed apart.
_SECTIONS = {
    "Sampling": "max_new_tokens temperature top_k top_p min_p repetition_penalty seed stop ignore_eos "
    "num_samples logprobs json_schema regex",
    "Opening and running the model": "quantize backend device threads draft compile base tokenizer "
    "assignments",
}
_SECTION_OF = {name: title for title, names in _SECTIONS.items() for name in names.split()}
_RANGE = re.compile(r"; [\d<>=]*x[\d<>=]*(?=\]$)")  # as in "[default: 1; 1<=x<=256]"


class Command(TyperCommand):
    """Lists the options in sections, and leaves out Typer's notation for Python types and ranges."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_usage(param) for param in self.params if isinstance(param, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", "Options", *_SECTIONS)
        }
        runs_a_model = any(param.name == "backend" for param in self.params)
        for param in self.get_params(ctx):
            if isinstance(param, TyperArgument):
                sections["Arguments"].append((str(param.metavar), param.help or ""))
            elif record := param.get_help_record(ctx):
                title = _SECTION_OF.get(str(param.name), "Options") if runs_a_model else "Options"
                sections[title].append((record[0], _RANGE.sub("", record[1])))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _usage(argument: TyperArgument) -> str:
    name = f"{argument.metavar}..." if argument.nargs == -1 else str(argument.metavar)
    return name if argument.required else f"[{name}]"
