"""Files of multiple-choice questions."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from slm_cli.data.messages import from_cell
from slm_cli.data.rows import InputFile
from slm_cli.data.tables import MissingColumn, all_rows
from slm_cli.errors import SlmError


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int
    place: str  # its file and line, for messages


def read_questions(path: Path, encoding: str = "utf-8") -> list[Question]:
    file = InputFile(path, encoding)
    try:
        rows = all_rows(file, ["choices", "endings"])
        questions = [_question(row, f"{path}, {file.unit} {number}") for number, row in rows]
    except MissingColumn as error:
        raise SlmError(f'{error} A question needs "context", "choices" and "answer".') from None
    if not questions:
        raise SlmError(f'{path} holds no questions. Give JSONL rows with "context", "choices" and "answer".')
    return questions


def _question(row: dict[str, Any], place: str) -> Question:
    if "endings" in row and "choices" not in row:
        row = _from_hellaswag(row)
    if isinstance(question := row.get("question"), str) and question:
        passage = row.get("context") or ""
        if isinstance(passage, str) and question not in passage:
            row = row | {"context": f"{passage}\n{question}" if passage else question}
    if missing := [field for field in ("context", "choices", "answer") if field not in row]:
        raise SlmError(
            f'{place} has no "{missing[0]}" (its fields: {", ".join(row)}). '
            'A question needs "context", "choices" and "answer".'
        )
    context, choices, answer = row["context"], from_cell(row["choices"]), row["answer"]
    texts = isinstance(choices, list) and all(isinstance(choice, str) and choice for choice in choices)
    if not (isinstance(context, str) and texts and len(choices) > 1):
        raise SlmError(
            f'{place}: "context" must be text, and "choices" a list of two or more non-empty texts.'
        )
    if isinstance(answer, str):
        readings = {index for index, choice in enumerate(choices) if answer in (choice, str(index))}
        if len(readings) > 1 and answer.isdecimal():
            raise SlmError(
                f'{place}: "answer" {answer!r} could be a choice or an index. Write the index unquoted.'
            )
        answer = min(readings, default=answer)
    if isinstance(answer, bool) or answer not in range(len(choices)):
        raise SlmError(
            f'{place}: "answer" must be an index from 0 to {len(choices) - 1} or one of the choices, '
            f"not {answer!r:.60}."
        )
    return Question(context, choices, int(answer), place)


def _from_hellaswag(row: dict[str, Any]) -> dict[str, Any]:
    """The activity introduces the context, and WikiHow's bracketed tags go."""

    def clean(text: object) -> str:
        untagged = re.sub(r"\[[^\]\n]*\]", "", str(text).strip().replace(" [title]", ". "))
        return untagged.replace("  ", " ")

    found = {"answer": row["label"]} if "label" in row else {}
    text = f"{row['ctx_a']} {str(row.get('ctx_b', '')).capitalize()}" if "ctx_a" in row else row.get("ctx")
    if text is not None:
        found["context"] = clean(f"{row['activity_label']}: {text}" if "activity_label" in row else text)
    endings = from_cell(row["endings"])
    return row | found | {"choices": list(map(clean, endings)) if isinstance(endings, list) else endings}
