"""A Jinja chat template as a Go template, which is the only kind that a Modelfile takes.

The Jinja source is never read. It is run on conversations of marked messages, which shows the text that
each message brings with it, depending on its role and the one before: its `_Step`. The Go template looks
each message's step up in that table. The table is then tried on other conversations, against the Jinja.
"""

import calendar
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from slm_cli.errors import SlmError
from slm_cli.text.chat import SENTINEL, ChatTemplate, Message
from slm_cli.text.tokenizer import Tokenizer

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
# The conversations to learn from, as the initials of their roles.
_PLAIN = ("u", "uau", "uauau", "uauauau")
_WITH_SYSTEM = tuple(f"s{roles}" for roles in _PLAIN)
_UNUSUAL = ("uasu", "uasuau", "suasu", "suasuau", "au", "auau", "sau", "sauau")  # taken where they fit

_PAD = "\N{THIN SPACE}"  # white space that no template writes itself, so it shows what is trimmed
_MARKED = re.compile(rf"({_PAD}?){SENTINEL}(\d)({_PAD}?)")
_DATE_PART = re.compile(rf"{SENTINEL}(%.)")
_END_OF_THOUGHTS = "</think>"
_TRIED_TEXTS = (
    "Hi",
    " \n Two  words,\n\n\tand a line.\r\n ",
    '\N{IDEOGRAPHIC SPACE}"Qu\'é" <b>&amp;</b> \\n {{ 你好 }} %s\N{NO-BREAK SPACE}',
    f"<think>\nLet me see.\n{_END_OF_THOUGHTS}\n\nYes.",
)
_WHITE_SPACE = [character for character in map(chr, range(0x3001)) if character.isspace()]  # as `trim` has it

Thoughts = Literal["kept", "cut", "cut with the newlines after them"]


class NoGoTemplate(SlmError):
    """The message is only the cause."""


class _Text(NamedTuple):
    """A place where a message's text goes."""

    is_system: bool  # the opening system message's, rather than the step's own
    trims_start: bool
    trims_end: bool


_Step = tuple[str | _Text, ...]


@dataclass
class GoTemplate:
    steps: dict[str, _Step] = field(default_factory=dict)
    thoughts: Thoughts = "kept"  # in earlier replies
    without_thinking: str = ""  # what is added when the request turns thinking off

    def render(self, messages: Sequence[Message]) -> str:
        """What `source` does in Ollama."""
        rendered = ""
        for name, message in _named_steps(messages):
            text = message["content"]
            if message["role"] == "assistant" and self.thoughts != "kept" and _END_OF_THOUGHTS in text:
                text = text.rpartition(_END_OF_THOUGHTS)[2]
                text = text if self.thoughts == "cut" else text.lstrip("\n")
            for part in self.steps[name]:
                if isinstance(part, str):
                    rendered += part
                    continue
                shown = messages[0]["content"] if part.is_system else text
                shown = shown.lstrip() if part.trims_start else shown
                rendered += shown.rstrip() if part.trims_end else shown
        return rendered

    def source(self) -> str:
        names_by_step = defaultdict(list)
        for name, step in self.steps.items():
            names_by_step[step].append(name)
        trims = {part[1:] for step in names_by_step for part in step if isinstance(part, _Text)}
        lines = [line for trim in sorted(trims) if any(trim) for line in _define_trim(*trim)]
        lines += [
            "{{- $first := index .Messages 0 }}",
            '{{- $previous := "start" }}',
            "{{- range $i, $message := .Messages }}",
            '{{- if or $i (ne .Role "system") }}',
            '{{- $step := print $previous " " .Role }}',
            '{{- if eq $first.Role "system" }}{{ $step = print "system, " $step }}{{ end }}',
            '{{- if and (eq .Role "user") (eq (len (slice $.Messages $i)) 1) }}'
            '{{ $step = print $step " end" }}{{ end }}',
            "{{- $text := .Content }}",
            *_cut_thoughts(self.thoughts),
        ]
        for index, (step, names) in enumerate(names_by_step.items()):
            keyword = "else if" if index else "if"
            lines.append(f"{{{{- {keyword} eq $step {' '.join(map(_quoted, names))} }}}}")
            lines.append(
                "  {{- " + " }}{{ ".join(action for part in step for action in _actions(part)) + " }}"
            )
        lines += [
            # Go templates cannot raise an error, but calling one that does not exist shows its name.
            '{{- else }}{{ template "This model takes no messages in this order of roles" . }}{{ end }}',
            "{{- $previous = .Role }}",
            "{{- end }}{{ end }}",
        ]
        if self.without_thinking:
            condition = 'and .IsThinkSet (not .Think) (eq $previous "user")'
            lines.append(f"{{{{- if {condition} }}}}{{{{ {_quoted(self.without_thinking)} }}}}{{{{ end }}}}")
        return "\n".join(lines)


def learn_go_template(tokenizer: Tokenizer, added_start: str = "") -> GoTemplate:
    """`added_start` is what Ollama puts before every prompt by itself, which is then left out."""
    jinja = _Jinja(ChatTemplate(tokenizer), added_start)
    template, learnt = GoTemplate(), []
    for roles in (*_PLAIN, *_WITH_SYSTEM, *_UNUSUAL):
        steps = jinja.steps(roles)
        fits = steps and all(template.steps.get(name, step) == step for name, step in steps.items())
        if fits:
            template.steps |= steps
            learnt.append(roles)
        elif roles in _PLAIN or (roles in _WITH_SYSTEM and jinja.shows_system(roles)):
            raise NoGoTemplate("what it writes for a message depends on more than the roles around it")

    choices: tuple[Thoughts, ...] = ("kept", "cut", "cut with the newlines after them")
    tried = [(messages, jinja.render(messages)) for roles in learnt for messages in _tried_messages(roles)]
    for thoughts in choices:
        template.thoughts = thoughts
        if all(template.render(messages) == expected for messages, expected in tried):
            break
    else:
        raise NoGoTemplate("it changes the text of messages in a way that slm cannot write for Ollama")

    question = [{"role": "user", "content": "Hi"}]
    usual, unthinking = jinja.render(question), jinja.render(question, enable_thinking=False)
    if unthinking.startswith(usual):
        template.without_thinking = unthinking.removeprefix(usual)
    return template


def _named_steps(messages: Sequence[Message]) -> Iterator[tuple[str, Message]]:
    """An opening system message has no step of its own, since templates merge it into a user's turn."""
    has_system, previous = messages[0]["role"] == "system", "start"
    for index in range(int(has_system), len(messages)):
        role = messages[index]["role"]
        is_question = role == "user" and index == len(messages) - 1
        name = f"{'system, ' if has_system else ''}{previous} {role}{' end' if is_question else ''}"
        yield name, messages[index]
        previous = role


def _marked_messages(roles: str) -> list[Message]:
    return [
        {"role": _ROLES[role], "content": f"{_PAD}{SENTINEL}{index}{_PAD}"}
        for index, role in enumerate(roles)
    ]


def _tried_messages(roles: str) -> Iterator[list[Message]]:
    """Each text takes each place once."""
    for shift in range(len(_TRIED_TEXTS)):
        yield [
            {"role": _ROLES[role], "content": _TRIED_TEXTS[(index + shift) % len(_TRIED_TEXTS)]}
            for index, role in enumerate(roles)
        ]


class _Jinja(NamedTuple):
    template: ChatTemplate
    added_start: str

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """Each part of today's date is left as a mark."""
        variables["strftime_now"] = lambda form: re.sub("%.", lambda part: SENTINEL + part[0], form)
        rendered = self.template.render(messages, variables, add_generation_prompt=True)
        if not rendered.startswith(self.added_start):
            raise NoGoTemplate("only some of its conversations begin with the start token")
        return rendered.removeprefix(self.added_start)

    def shows_system(self, roles: str) -> bool:
        """If not, `slm chat` refuses a system message, and so will Ollama."""
        with suppress(SlmError):
            return f"{SENTINEL}0" in self.render(_marked_messages(roles))
        return False

    def steps(self, roles: str) -> dict[str, _Step]:
        """Empty unless the template shows each of these messages in turn, alike wherever its step recurs."""
        messages, has_system = _marked_messages(roles), roles.startswith("s")
        if has_system and not self.shows_system(roles):
            return {}
        try:
            parts = _MARKED.split(self.render(messages))
        except SlmError:
            if roles in _PLAIN:
                raise
            return {}
        # A step runs up to and including its message's text. The last one also takes all that follows.
        steps: list[list[str | _Text]] = [[]]
        order = []
        for before, start, index, end in zip(*(parts[offset::4] for offset in range(4)), strict=False):
            is_system = has_system and index == "0"
            steps[-1] += [before, _Text(is_system, trims_start=not start, trims_end=not end)]
            if not is_system:
                order.append(int(index))
                steps.append([])
        if order != list(range(int(has_system), len(roles))):
            return {}
        ending = steps.pop()
        steps[-1] += [*ending, parts[-1]]
        named = [(name, tuple(step)) for (name, _), step in zip(_named_steps(messages), steps, strict=True)]
        by_name = dict(named)
        return by_name if all(by_name[name] == step for name, step in named) else {}


def _actions(part: str | _Text) -> Iterator[str]:
    """What goes between {{ and }} to write one part of a step."""
    if isinstance(part, _Text):
        value = "$first.Content" if part.is_system else "$text"
        yield f"template {_trim_name(*part[1:])} {value}" if any(part[1:]) else value
        return
    for index, piece in enumerate(_DATE_PART.split(part)):
        if index % 2:
            yield from _date_actions(piece)
        elif piece:
            yield _quoted(piece)


def _date_actions(directive: str) -> Iterator[str]:
    """Ollama's `currentDate` is always like 2024-07-26."""
    digits = {"%Y": "0 4", "%y": "2 4", "%m": "5 7", "%d": "8 10"}
    month_names = {"%b": calendar.month_abbr, "%B": calendar.month_name}
    if directive in digits:
        yield f"slice currentDate {digits[directive]}"
    elif directive in month_names:
        for month in range(1, 13):
            yield from (f'if eq (slice currentDate 5 7) "{month:02}"', _quoted(month_names[directive][month]))
            yield "end"
    else:
        raise NoGoTemplate(f"it writes the time with {directive}, and Ollama tells a template only the date")


def _trim_name(start: bool, end: bool) -> str:
    return '"trim"' if start and end else '"trim start"' if start else '"trim end"'


def _define_trim(start: bool, end: bool) -> Iterator[str]:
    """Go templates have no trim and no arithmetic. This takes off one character and calls itself again."""
    name, keyword = _trim_name(start, end), "if"
    yield f"{{{{- define {name} }}}}"
    for size in (1, 2, 3):  # of a character in UTF-8, since Go slices bytes
        spaces = " ".join(_quoted(space) for space in _WHITE_SPACE if len(space.encode()) == size)
        last = f"(len (slice . {size}))"  # where the last character starts
        sides = [(f"0 {size}", f"{size}")] if start else []
        sides += [(last, f"0 {last}")] if end else []
        for character, rest in sides:
            yield f"{{{{- {keyword} and (ge (len .) {size}) (eq (slice . {character}) {spaces}) }}}}"
            yield f"  {{{{- template {name} (slice . {rest}) }}}}"
            keyword = "else if"
    yield "{{- else }}{{ . }}{{ end }}{{ end }}"


def _cut_thoughts(thoughts: Thoughts) -> Iterator[str]:
    if thoughts == "kept":
        return
    size = len(_END_OF_THOUGHTS)
    yield '{{- if eq .Role "assistant" }}{{ range $at := len .Content }}'
    yield f'  {{{{- if eq (printf "%.{size}s" (slice $message.Content $at)) "{_END_OF_THOUGHTS}" }}}}'
    yield f"    {{{{- $text = slice (slice $message.Content $at) {size} }}}}"
    if thoughts != "cut":
        yield '    {{- range len $text }}{{ if eq (slice $text 0 1) "\\n" }}'
        yield "      {{- $text = slice $text 1 }}{{ end }}{{ end }}"
    yield "{{- end }}{{ end }}{{ end }}"


def _quoted(text: str) -> str:
    """A Go string. Ollama drops unprintable characters from a Modelfile, so those are escaped."""
    escapes = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r"}

    def escaped(character: str) -> str:
        if character.isprintable():
            return character
        return f"\\u{ord(character):04x}" if ord(character) < 0x10000 else f"\\U{ord(character):08x}"

    return '"' + "".join(escapes.get(character) or escaped(character) for character in text) + '"'
