"""The lines of `slm chat` that start with a slash."""

import json
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from slm_cli.decode.settings import Sampling
from slm_cli.errors import UsageError, suggest
from slm_cli.settings import parse_value

if TYPE_CHECKING:
    from slm_cli.decode.chat import Conversation

HELP = """\
/set NAME VALUE  Change a setting, as in /set temperature 0. /set alone lists them.
/system TEXT     Replace the system message. /system alone shows it.
/reset           Forget the conversation, but keep the system message and settings.
/exit            Leave, as Ctrl-D does. Ctrl-C only stops a reply.
//word           Send "/word" to the model."""

_COMMANDS = ("/set", "/system", "/reset", "/exit", "/quit", "/help")
_SETTINGS = ("temperature", "top-k", "top-p", "min-p", "repetition-penalty", "max-new-tokens", "seed")
# A slash and one word. A path such as /usr/bin and a comment such as // or /* are ordinary text.
_COMMAND = re.compile(r"\s*(/+)([^\W\d][\w-]*|\?)(?:[\s=]+(.*))?", re.DOTALL)


def is_command(line: str) -> bool:
    match = _COMMAND.fullmatch(line)
    return match is not None and match[1] == "/"


def unescape(line: str) -> str:
    """The message that a line stands for: a doubled slash keeps a word from being a command."""
    return line.replace("/", "", 1) if _COMMAND.fullmatch(line) else line


@dataclass
class ChatState:
    """What the commands change."""

    conversation: "Conversation"
    sampling: Sampling
    has_ended: bool = False

    def run(self, line: str) -> str:
        """Carry out a command, and return what to tell the user."""
        match = _COMMAND.fullmatch(line)
        assert match
        command, argument = f"/{match[2].lower()}", (match[3] or "").strip()
        if command == "/set":
            return self._set(argument) if argument else self._settings()
        if command == "/system":
            return self._system(argument)
        if command in ("/help", "/?"):
            return HELP
        if command not in _COMMANDS:
            raise UsageError(_unknown(command))
        if argument:
            raise UsageError(
                f"{command} takes nothing after it. To send this as text, start with /{command}."
            )
        if command == "/reset":
            self.conversation.reset()
            return "Starting over."
        self.has_ended = True
        return ""

    def _settings(self) -> str:
        return ", ".join(self._shown(name) for name in _SETTINGS)

    def _shown(self, name: str) -> str:
        value = getattr(self.sampling, name.replace("-", "_"))
        return f"{name} {'none' if value is None else json.dumps(value)}"

    def _set(self, argument: str) -> str:
        """Names and values are spelt as on the command line or as in Python."""
        words = argument.replace("=", " ").split()
        if len(words) != 2:
            raise UsageError("/set takes a name and a value, as in /set temperature 0.5.")
        name, typed = _setting_name(words[0]), words[1]
        if name not in _SETTINGS:
            raise UsageError(f"There is no setting {words[0]}. {suggest(name, _SETTINGS)}")
        value: Any = typed  # `Sampling` reads and checks the other numbers itself
        if name == "seed":
            value = None if typed.lower() == "none" else parse_value("seed", int, typed)
        self.sampling = replace(self.sampling, **{name.replace("-", "_"): value})
        return f"Set {self._shown(name)}."

    def _system(self, text: str) -> str:
        if not text:
            return self.conversation.system or "There is no system message."
        self.conversation.set_system(text)
        return "The system message is set."


def _setting_name(typed: str) -> str:
    return typed.lower().lstrip("/-").replace("_", "-")


def _unknown(command: str) -> str:
    name = _setting_name(command)
    hint = f"Did you mean /set {name}?" if name in _SETTINGS else suggest(command, _COMMANDS)
    return (
        f"Unknown command {command}, so nothing was sent. {hint} To send it as text, start with /{command}."
    )
