"""The engine's events as OpenAI's responses. A whole response is the stream's, written in one piece."""

import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from slm_cli.decode.request import Completion, Event
from slm_cli.decode.sampler import Draw
from slm_cli.serve.jobs import Choice
from slm_cli.serve.protocol import CompletionRequest, GenerationRequest
from slm_cli.text.stream import StreamDecoder
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.tool_calls import ID_LENGTH

Json = dict[str, Any]


class Responder(ABC):
    """Writes one request's response."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, request: GenerationRequest, choices: Sequence[Choice], tokenizer: Tokenizer, model_name: str
    ) -> None:
        self._choices, self._tokenizer = choices, tokenizer
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model_name,
        }
        self._started: set[int] = set()
        self._completions: dict[int, Completion] = {}

    @abstractmethod
    def _streamed_choices(self, index: int, event: Event, is_first: bool) -> list[Json]:
        """A choice of one chunk each."""

    @abstractmethod
    def _whole_choice(self, index: int, event: Event) -> Json: ...

    def chunks(self, index: int, event: Event) -> list[Json]:
        is_first = index not in self._started
        self._started.add(index)
        if event.completion:
            self._completions[index] = event.completion
        head = self._head | {"object": self.chunk_object} | ({"usage": None} if self._streams_usage else {})
        return [head | {"choices": [choice]} for choice in self._streamed_choices(index, event, is_first)]

    def closing_chunks(self) -> list[Json]:
        if not self._streams_usage:
            return []
        return [self._head | {"object": self.chunk_object, "choices": [], "usage": self.usage()}]

    def whole(self, events: Sequence[tuple[int, Event]]) -> Json:
        by_choice: list[list[Event]] = [[] for _ in self._choices]
        for index, event in events:
            by_choice[index].append(event)
            if event.completion:
                self._completions[index] = event.completion
        choices = [self._whole_choice(index, _joined(own)) for index, own in enumerate(by_choice)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        firsts = [done for index, done in self._completions.items() if not self._choices[index].sample_index]
        prompt = sum(len(done.prompt_ids) for done in firsts)
        completion = sum(len(done.token_ids) for done in self._completions.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }

    def _finish_reason(self, index: int, event: Event, has_calls: bool = False) -> str | None:
        """The reason "stop" promises whole constrained output, so a stop text that cuts it gives "length"."""
        if event.completion is None:
            return None
        choice, reason = self._choices[index], event.completion.finish_reason
        is_whole = choice.mask is None or (choice.mask.may_end() and choice.sampling.json_schema is None)
        if reason == "length" or (reason == "stop" and not is_whole):
            return "length"
        return "tool_calls" if has_calls else "stop"

    def _token_text(self, token: int) -> str:
        """A control token by its name, and part of a character in OpenAI's spelling."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode() or self._tokenizer.token_name(token) or ""
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionResponder(Responder):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, request: CompletionRequest, choices: Sequence[Choice], tokenizer: Tokenizer, model_name: str
    ) -> None:
        super().__init__(request, choices, tokenizer, model_name)
        self._echo = request.echo
        self._offsets: dict[int, _Offsets] = {}

    def _streamed_choices(self, index: int, event: Event, is_first: bool) -> list[Json]:
        choice = self._choice(index, event, is_first)
        return [choice] if choice["text"] or choice["logprobs"] or choice["finish_reason"] else []

    def _whole_choice(self, index: int, event: Event) -> Json:
        return self._choice(index, event, is_first=True)

    def _choice(self, index: int, event: Event, is_first: bool) -> Json:
        choice = self._choices[index]
        return {
            "index": index,
            "text": choice.prompt.text + event.text if is_first and self._echo else event.text,
            "logprobs": self._logprobs(index, event, is_first) if choice.sampling.logprobs else None,
            "finish_reason": self._finish_reason(index, event),
        }

    def _logprobs(self, index: int, event: Event, is_first: bool) -> Json:
        """Nothing predicts the first token of a prompt, so it has nulls."""
        prompt = self._choices[index].prompt
        if is_first:
            self._offsets[index] = _Offsets(self._tokenizer, [] if self._echo else prompt.ids)
        unscored = prompt.ids[:1] if is_first and self._echo else []
        draws = [*event.prompt_draws, *event.draws]
        tokens = unscored + [draw.token for draw in draws]
        return {
            "tokens": [self._token_text(token) for token in tokens],
            "token_logprobs": [None] * len(unscored) + [draw.logprob for draw in draws],
            "top_logprobs": [None] * len(unscored) + [self._alternatives(draw) for draw in draws],
            "text_offset": [self._offsets[index].push(token) for token in tokens],
        }

    def _alternatives(self, draw: Draw) -> dict[str, float]:
        """With the token itself. Of two ids that spell the same, the likelier stays."""
        alternatives: dict[str, float] = {}
        for token, logprob in (*draw.top_logprobs, (draw.token, draw.logprob)):
            alternatives.setdefault(self._token_text(token), logprob)
        return alternatives


class ChatResponder(Responder):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _streamed_choices(self, index: int, event: Event, is_first: bool) -> list[Json]:
        """As OpenAI does: the role first, and the reason for finishing last, each in a chunk of its own."""
        blank = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        chunks = [blank | {"delta": {"role": "assistant", "content": ""}}] if is_first else []
        delta, logprobs = self._message(index, event), self._logprobs(index, event)
        for number, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = number
        if delta or (logprobs and logprobs["content"]):
            chunks.append(blank | {"delta": delta, "logprobs": logprobs})
        if event.completion:
            chunks.append(blank | {"finish_reason": self._finish_reason(index, event, "tool_calls" in delta)})
        return chunks

    def _whole_choice(self, index: int, event: Event) -> Json:
        message = {"role": "assistant", "content": "", "refusal": None} | self._message(index, event)
        if "tool_calls" in message and not str(message["content"]).strip():
            message["content"] = None
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(index, event),
            "finish_reason": self._finish_reason(index, event, "tool_calls" in message),
        }

    def _message(self, index: int, event: Event) -> Json:
        parser = self._choices[index].parser
        assert parser
        part = parser.push(event.text, last=event.is_last)
        calls = [{"id": _call_id(), "type": "function", "function": call._asdict()} for call in part.calls]
        fields = {"reasoning_content": part.reasoning, "content": part.content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _logprobs(self, index: int, event: Event) -> Json | None:
        sampling = self._choices[index].sampling
        if not sampling.logprobs:
            return None
        content = [
            self._entry(draw.token, draw.logprob)
            | {"top_logprobs": [self._entry(*alternative) for alternative in draw.top_logprobs]}
            for draw in event.draws
            if sampling.ignore_eos or draw.token not in self._tokenizer.stop_ids
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": self._token_text(token), "logprob": logprob, "bytes": list(data) or None}


class _Offsets:
    """Where each token starts, in characters from the start of the prompt."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decoder = StreamDecoder(tokenizer)
        self._length = sum(len(self._decoder.push(token)) for token in before)

    def push(self, token: int) -> int:
        start = self._length
        self._length += len(self._decoder.push(token))
        return start


def _joined(events: Sequence[Event]) -> Event:
    return events[-1]._replace(
        text="".join(event.text for event in events),
        draws=[draw for event in events for draw in event.draws],
        prompt_draws=events[0].prompt_draws,
    )


def _call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
