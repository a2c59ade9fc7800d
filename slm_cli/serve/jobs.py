"""A request as work for the engine: its prompts, sampling and grammar."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from slm_cli.api import Model
from slm_cli.data.messages import REASONING_FIELDS
from slm_cli.decode.chat import read_conversation, with_defaults
from slm_cli.decode.engine import Engine
from slm_cli.decode.grammar import GrammarMask
from slm_cli.decode.json_schema import json_rule
from slm_cli.decode.reply import ReplyParser, spelt_controls
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.serve.protocol import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    Function,
    GenerationRequest,
    Tool,
    blaming,
)
from slm_cli.text.chat import Chat
from slm_cli.text.tokenizer import PIECE

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's. A chat reply may fill the context.
# With those that clients copy from a response or add for their own use, which no prompt shows.
_MESSAGE_FIELDS = {
    *("role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal", *REASONING_FIELDS),
    *("id", "annotations", "parsed", "cache_control", "provider_specific_fields", "metadata"),
}
_SAME_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos", "regex", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


@dataclass(frozen=True)
class Choice:
    """One completion of a request."""

    prompt: Prompt
    sampling: Sampling
    sample_index: int
    mask: GrammarMask | None
    parser: ReplyParser | None = None  # of a chat reply


def completion_choices(model: Model, request: CompletionRequest) -> list[Choice]:
    engine = model.engine
    sampling = _sampling(
        model,
        request,
        max_new_tokens=_DEFAULT_COMPLETION_TOKENS if request.max_tokens is None else request.max_tokens,
        logprobs=request.logprobs is not None,
        top_logprobs=request.logprobs or 0,
        prompt_logprobs=request.echo and request.logprobs is not None,
    )
    choices = []
    for given in request.prompts:
        if isinstance(given, str):
            _refuse_if_far_too_long(engine, [given], "prompt")
            prompt = engine.encode(given)
        else:
            with blaming("prompt"):
                engine.check_ids(given)
            prompt = Prompt(engine.tokenizer.decode(given[: engine.context]), given)
        own = _within_context(engine, prompt, sampling, "prompt")
        choices += [Choice(prompt, own, index, _mask(engine, own, prompt)) for index in range(request.n)]
    return choices


def chat_choices(model: Model, request: ChatRequest) -> list[Choice]:
    engine, template = model.engine, model.engine.template
    limits = {request.max_tokens, request.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", param="max_tokens")
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    sampling = _sampling(
        model,
        request,
        max_new_tokens=limits.pop() if limits else engine.context,
        logprobs=request.logprobs,
        top_logprobs=request.top_logprobs,
    )
    functions = _callable_functions(request)
    chat = _chat(engine, request, has_tools=bool(functions))
    grammar = _tool_grammar(engine, request, functions, sampling) if functions else None
    is_constrained = sampling.is_constrained or grammar is not None
    ids = template.prompt_ids(with_defaults(chat, template, is_constrained))

    calls = engine.call_format if functions else None
    prompt = Prompt("", ids, is_turn=True, spelt=spelt_controls(template, calls))
    sampling = _within_context(engine, prompt, sampling, "messages")
    names = {function.name for function in functions}
    return [
        Choice(
            prompt,
            sampling,
            index,
            engine.grammars.mask(grammar) if grammar else _mask(engine, sampling, prompt),
            ReplyParser.for_prompt(template, ids, calls, names, is_constrained),
        )
        for index in range(request.n)
    ]


def _sampling(model: Model, request: GenerationRequest, **options: Any) -> Sampling:
    options |= {name: value for name in _SAME_NAMES if (value := getattr(request, name)) is not None}
    if (wanted := request.response_format) and (wanted.type == "json_schema") != bool(wanted.json_schema):
        raise ApiError(
            'json_schema goes with the type "json_schema", and only with that.', param="response_format"
        )
    if wanted and wanted.type != "text":
        schema = wanted.json_schema.schema if wanted.json_schema else None
        options["json_schema"] = {"type": "object"} if schema is None else schema
    return model.sampling(**options)


def _mask(engine: Engine, sampling: Sampling, prompt: Prompt) -> GrammarMask | None:
    return engine.grammars.for_sampling(sampling, prompt) if sampling.is_constrained else None


def _within_context(engine: Engine, prompt: Prompt, sampling: Sampling, param: str) -> Sampling:
    """The engine would drop old tokens to go on. A server stops instead, with the reason "length"."""
    if not prompt.ids:
        raise ApiError("A prompt needs at least one token.", param=param)
    if len(prompt.ids) > engine.context:
        raise _too_long(engine, f"{len(prompt.ids):,}", param)
    engine.check(prompt, sampling)
    room = engine.context - len(prompt.ids) + 1  # the last token is drawn, but never read
    return sampling if sampling.max_new_tokens <= room else replace(sampling, max_new_tokens=room)


def _refuse_if_far_too_long(engine: Engine, texts: Iterable[str], param: str) -> None:
    """Megabytes of text are refused once their first pieces fill the context."""
    text, tokens = "\n".join(texts), 0
    for piece in engine.tokenizer.pieces([text]) if len(text) > 2 * PIECE else ():
        tokens += len(engine.tokenizer.encode(piece))
        if tokens > 2 * engine.context:
            raise _too_long(engine, f"more than {engine.context:,}", param)


def _too_long(engine: Engine, count: str, param: str) -> ApiError:
    return ApiError(
        f"The prompt has {count} tokens, but this model's maximum context length is {engine.context:,}. "
        "Shorten it.",
        param=param,
        code="context_length_exceeded",
    )


def _chat(engine: Engine, request: ChatRequest, has_tools: bool) -> Chat:
    if len(request.messages) > engine.context:
        raise _too_long(engine, f"more than {engine.context:,}", "messages")
    for message in request.messages:
        for key in message.keys() - _MESSAGE_FIELDS:
            if message[key] and f"message.{key}" not in engine.template.source:
                raise ApiError(
                    f"slm does not support {key[:60]} in a message. Leave it out.",
                    param="messages",
                    code="unsupported_parameter",
                )
    variables = dict(request.chat_template_kwargs or {})
    if effort := request.reasoning_effort:
        if "reasoning_effort" in engine.template.source:
            variables["reasoning_effort"] = effort
        elif effort == "none":
            variables["enable_thinking"] = False
        else:
            raise ApiError(
                'This model has no levels of reasoning, so reasoning_effort can only be "none".',
                param="reasoning_effort",
                code="unsupported_value",
            )
    fields = {"tools": request.tools if has_tools else None, "chat_template_kwargs": variables}
    chat = read_conversation(request.messages, fields)
    # A template may leave out the reasoning in earlier replies, so what follows that is all that counts.
    texts = (message["content"].rpartition("</think>")[2] for message in chat.messages)
    _refuse_if_far_too_long(engine, texts, "messages")
    return chat


def _callable_functions(request: ChatRequest) -> list[Function]:
    functions, choice = request.functions, request.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError("Two tools have the same name.", param="tools")
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if choice not in ("auto", "none") and not functions:
        raise ApiError("tool_choice asks for a tool that is not among the tools.", param="tool_choice")
    return [] if choice == "none" else functions


def _tool_grammar(
    engine: Engine, request: ChatRequest, functions: list[Function], sampling: Sampling
) -> str | None:
    """The grammar of a reply that may call tools, or None if the request leaves the model free."""
    if sampling.regex is not None:
        raise ApiError("Give tools or a regex, not both.", param="regex")
    must_call = request.tool_choice != "auto"
    is_single = isinstance(request.tool_choice, Tool) or not request.parallel_tool_calls
    if not (must_call or is_single or sampling.is_constrained or any(each.strict for each in functions)):
        return None
    arguments = {function.name: _arguments_rule(function) for function in functions}
    rules = engine.call_format.lark_rules(arguments, is_single=is_single)
    space = engine.grammars.leading_space
    if must_call:
        return f"start: {space} calls\n{rules}"
    if sampling.is_constrained:
        return f"start: {space} (calls | value)\nvalue: {json_rule(sampling.json_schema)}\n{rules}"
    return f"start: text_then_calls\n{rules}"


def _arguments_rule(function: Function) -> str:
    schema = {"type": "object", **(function.parameters or {})}
    if not any(schema[key] for key in schema.keys() - {"type", "title", "description"}):  # it takes none
        schema["additionalProperties"] = False
    return json_rule(schema, is_strict=bool(function.strict))
