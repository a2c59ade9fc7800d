"""The requests of OpenAI's API as far as slm serves them, and the shape of an error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from slm_cli.decode.settings import MAX_TOP_LOGPROBS
from slm_cli.errors import UsageError

MAX_COMPLETIONS = 1024
"""In one request: its prompts times `n`."""

_Natural = Annotated[int, Meta(ge=0)]
_Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]
_Schema = dict[str, Any]

# These cannot change the result: they are for billing, tracing or another server's caches.
_NO_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "keep_alive"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
}
# These are not supported, but clients send the value that asks for nothing.
_NEUTRAL_VALUES: dict[str, Any] = {"best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name the field of the request that the library refuses."""
    try:
        yield
    except UsageError as error:
        raise ApiError(str(error), param=param) from None


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    """A field that slm does not know might change the result, so it is an error."""


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding, which clients ignore


class NamedSchema(_Strict):
    schema: _Schema | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(_Strict):
    name: Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}\Z")]
    description: str | None = None
    parameters: _Schema | None = None
    strict: bool | None = None


class Tool(_Strict):
    function: Function
    type: Literal["function"] = "function"


class GenerationRequest(_Strict):
    """What both kinds of request have. Where a rule of sampling is None, the model's default holds."""

    model: str | None = None
    max_tokens: _Natural | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[_Natural, float] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    # Beyond OpenAI's own:
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    regex: str | None = None

    @property
    def completions(self) -> int:
        return self.n


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | Annotated[list[str | _Natural | list[_Natural]], Meta(min_length=1)]
    echo: bool = False
    logprobs: _Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of ids."""
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def completions(self) -> int:
        return self.n * len(self.prompts)

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            raise ApiError("prompt must be a text, a list of token ids, or a list of either.", param="prompt")
        if self.completions > MAX_COMPLETIONS:
            raise ApiError(
                f"One request may ask for at most {MAX_COMPLETIONS:,} completions.", param="prompt"
            )


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: _Natural | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[dict[str, Any]], Meta(max_length=128)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def functions(self) -> list[Function]:
        """`tools` stays as it was sent, since the order of its keys shows in the prompt."""
        return [tool.function for tool in _convert({"tools": self.tools}, _Tools).tools]


class _Tools(Struct):
    tools: list[Tool]


class TokenizeRequest(_Strict):
    prompt: str
    add_special_tokens: bool = True
    model: str | None = None


class DetokenizeRequest(_Strict):
    tokens: list[_Natural]
    model: str | None = None


S = TypeVar("S", bound=Struct)


def parse_request(body: bytes, kind: type[S]) -> S:
    """A field that is null counts as left out."""
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"The body must be one JSON object, in UTF-8: {error}.") from None
    wanted = {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _NO_EFFECT and value != _NEUTRAL_VALUES.get(name)
    }
    return _convert(wanted, kind)


def _convert(fields: dict[str, Any], kind: type[S]) -> S:
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        path = re.sub(r"^`key` in |[`$]", "", place).lstrip(".")
        if field := re.fullmatch(
            r"Object (contains unknown|missing required) field `(.*)`", cause, re.DOTALL
        ):
            name = f"{path}.{field[2]}".lstrip(".")[:200]
            if field[1] == "missing required":
                raise ApiError(f"The request needs {name}.", param=name) from None
            raise ApiError(
                f"slm does not support {name}. Leave it out.", param=name, code="unsupported_parameter"
            ) from None
        raise ApiError(f"{path} is invalid: {cause[:200]}.", param=path, code="invalid_value") from None
