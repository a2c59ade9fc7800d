"""The one table of the fields that a row may have, by which every command reads rows."""

from typing import Any

from slm_cli.data.messages import (
    MEDIA_FIELDS,
    REASONING_FIELDS,
    is_missing,
    without_nulls,
)

FIELDS: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input", "inputs"),
    "context": ("context", "contexts", "passage"),
    "reply": ("output", "completion", "response", "solution", "answer", "target", "targets"),
    "reasoning": (*REASONING_FIELDS, "rationale", "chain_of_thought", "complex_cot"),
    "calls": ("tool_calls", "function_call"),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "variables": ("chat_template_kwargs",),
    "thinking_switch": ("enable_thinking",),
    "label": ("label", "kto_tag"),
    "weight": ("weight",),
    "choices": ("choices", "options", "choice_a", "option_a", "choice1", "option1"),
    "media": MEDIA_FIELDS,
}
"""Each part of a conversation, and the names that datasets give it, the preferred one first."""

SCHEMAS = (("messages",), ("prompt", "reply"), ("prompt", "calls"), ("history", "reply"), ("chosen",))
"""A row that has all the parts of one of these is a conversation. Its other parts join in."""

PART_OF = {name: part for part, names in FIELDS.items() for name in names}


class RowFields:
    """The fields of a row that have a value and have not been taken yet."""

    def __init__(self, values: dict[str, Any], is_padded: bool = False) -> None:
        self.values = {
            name: without_nulls(value) if is_padded else value
            for name, value in values.items()
            if not is_missing(value)
        }

    def name_of(self, part: str) -> str | None:
        for name in FIELDS[part]:
            if name in self.values:
                return name
        return None

    def has(self, part: str) -> bool:
        return self.name_of(part) is not None

    def take(self, part: str) -> Any:
        name = self.name_of(part)
        return None if name is None else self.values.pop(name)
