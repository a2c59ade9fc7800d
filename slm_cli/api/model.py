"""`slm_cli.load(ckpt)` and the model that it returns."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Unpack, get_args

from slm_cli.api.arguments import Paths, StrPath, one_path, path_list
from slm_cli.arch.tensors import count_parameters
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.decode.chat import Conversation, read_conversation, reply_prompts
from slm_cli.decode.choose import BackendOptions, Workload, open_backend
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Completion
from slm_cli.decode.settings import BackendName, Drafting, Quantization, Sampling, SamplingOptions
from slm_cli.errors import UsageError, suggest
from slm_cli.files import user_path
from slm_cli.numbers import short_count
from slm_cli.progress import Progress, progress_lines
from slm_cli.settings import Range, parse_value
from slm_cli.text.chat import Message

if TYPE_CHECKING:
    from slm_cli.evaluate.answers import AnswerScores
    from slm_cli.evaluate.choices import ChoiceScores
    from slm_cli.evaluate.text import TextScores

log = logging.getLogger(__name__)


class Model:
    """A loaded model. The options of its methods are those of `slm generate`, with underscores."""

    def __init__(self, engine: Engine, info: Mapping[str, Any] | None = None, ckpt: str = "") -> None:
        self.engine, self.ckpt = engine, ckpt
        self.info = info or {}
        """What the checkpoint records about its training, such as `val_loss`."""
        self.config, self.tokenizer = engine.backend.config, engine.tokenizer
        # The working directory may change before `evaluate` looks for the run.
        self._absolute_ckpt = str(user_path(ckpt).absolute())
        self.sampling_defaults = _usable(self.info.get("sampling", {}))
        """The options that the model's own generation_config.json sets."""

    def __repr__(self) -> str:
        config, step = self.config, self.info.get("step")
        return (
            f"<Model {self.ckpt}{f' at step {step:,}' if step else ''}: "
            f"{short_count(count_parameters(config))} parameters, {config.shape_in_words}, "
            f"context {config.block_size:,}, vocabulary {self.tokenizer.size:,}>"
        )

    def sampling(self, **options: Unpack[SamplingOptions]) -> Sampling:
        """These options, with the model's own defaults for the rest."""
        for name in options.keys() - SamplingOptions.__annotations__:
            raise UsageError(f"Unknown option {name}. {suggest(name, SamplingOptions.__annotations__)}")
        return Sampling(**{**self.sampling_defaults, **options})

    def generate(self, prompts: str | Iterable[str], **options: Unpack[SamplingOptions]) -> list[Completion]:
        """Continue one prompt or many, as a batch. The completions keep the prompts' order."""
        return self.engine.generate(prompts, self.sampling(**options))

    def stream(self, prompt: str, **options: Unpack[SamplingOptions]) -> Iterator[str]:
        """The continuation of one prompt, piece by piece."""
        return _pieces(self.engine.stream([prompt], self._single(options)))

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Completion:
        """The reply to a conversation. What it shares with the previous call is not computed again.

        `tools`, `documents` and `chat_template_kwargs` go to the model's chat template.
        """
        extras = {"tools": tools, "documents": documents, "chat_template_kwargs": chat_template_kwargs}
        *_, completion = self._reply(messages, extras, options)
        assert isinstance(completion, Completion)
        return completion

    def stream_chat(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Iterator[str]:
        """The text of `chat`, piece by piece."""
        extras = {"tools": tools, "documents": documents, "chat_template_kwargs": chat_template_kwargs}
        return _pieces(self._reply(messages, extras, options))

    def chat_many(
        self,
        conversations: Iterable[str | Sequence[Message]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> list[Completion]:
        """The reply to each conversation, computed as a batch. The completions keep their order."""
        if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
            raise UsageError("chat_many takes a list of conversations. For one, call chat.")
        extras = {"tools": tools, "documents": documents, "chat_template_kwargs": chat_template_kwargs}
        sampling, chats = self.sampling(**options), []
        for index, messages in enumerate(conversations):
            try:
                chats.append((f"Conversation {index}", read_conversation(_messages(messages), extras)))
            except UsageError as error:
                raise UsageError(f"Conversation {index}: {error}") from None
        return self.engine.generate(reply_prompts(self.engine, chats, sampling), sampling)

    def evaluate(
        self,
        data: Paths | None = None,
        *,
        context: int | None = None,
        max_tokens: int | str | None = None,
        exclude: str | Sequence[str] = (),
        text_field: str = "text",
        encoding: str = "utf-8",
        progress: Progress | None = None,
    ) -> "TextScores":
        """The loss on one source or several, as `slm eval --data` gives it.

        Without `data`, it is the loss on what the model's run held out. A long job prints its progress,
        unless `progress` is a function to call instead.
        """
        from slm_cli.data.sources import Source
        from slm_cli.evaluate.sources import evaluate_held_out, evaluate_sources

        context = parse_value("context", int | None, context)
        limit = parse_value("max_tokens", Annotated[int, Range(2)] | None, max_tokens)
        progress = progress or _printed_progress()
        if data is None:
            if exclude or (text_field, encoding) != ("text", "utf-8"):
                raise UsageError(
                    "What a run held out is read as the run read it. Name the data to score, "
                    "or leave out the encoding, the text field and the files to exclude."
                )
            return evaluate_held_out(self.engine, self.info, self._absolute_ckpt, context, limit, progress)
        globs = tuple(path_list("exclude", exclude)) if exclude else ()
        sources = [Source(each, text_field, encoding, exclude=globs) for each in path_list("data", data)]
        return evaluate_sources(self.engine, self.info, sources, context, limit, progress)

    def evaluate_choices(
        self,
        path: StrPath,
        *,
        context: int | None = None,
        encoding: str = "utf-8",
        progress: Progress | None = None,
    ) -> "ChoiceScores":
        """The accuracy on a file of multiple-choice questions, as `slm eval --choices` gives it."""
        from slm_cli.evaluate.choices import evaluate_choices
        from slm_cli.evaluate.questions import read_questions

        questions = read_questions(user_path(one_path("path", path)), encoding)
        context = parse_value("context", int | None, context)
        return evaluate_choices(self.engine, questions, context, progress or _printed_progress())

    def evaluate_answers(
        self,
        path: StrPath,
        *,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        encoding: str = "utf-8",
        progress: Progress | None = None,
    ) -> "AnswerScores":
        """The share of a file's conversations that it answers exactly, as `slm eval --answers` gives it."""
        from slm_cli.evaluate.answers import GREEDY, evaluate_answers, read_answered_rows

        sampling = replace(GREEDY, json_schema=json_schema, regex=regex)
        rows = read_answered_rows(user_path(one_path("path", path)), encoding, chat_template_kwargs or {})
        return evaluate_answers(self.engine, rows, sampling, progress or _printed_progress())

    def _single(self, options: SamplingOptions) -> Sampling:
        if options.get("num_samples", 1) != 1:
            raise UsageError("This method gives one text. Only generate() and chat_many() take num_samples.")
        return self.sampling(**options)

    def _reply(
        self, messages: str | Sequence[Message], extras: Mapping[str, Any], options: SamplingOptions
    ) -> Iterator[str | Completion]:
        return Conversation(self.engine, _messages(messages), **extras).reply(self._single(options))


def load(
    ckpt: StrPath,
    *,
    base: StrPath | None = None,
    tokenizer: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    backend: BackendName = "auto",
    device: str = "auto",
    quantize: Quantization | None = None,
    threads: int | None = None,
    compile: bool = False,
    draft: Drafting = "auto",
    workload: Workload | None = None,
) -> Model:
    """Open a run folder, a checkpoint file, a Hugging Face folder or a hub id.

    `base` is the model that a LoRA adapter goes on, if not the one that it names.
    `settings` holds the config fields that a foreign file does not say, such as `{"n_head": 8}`.
    `workload` is all that will be generated, if that is known. A small job then does not wait for a GPU.
    """
    if draft not in get_args(Drafting):
        raise UsageError(f'draft must be "auto" or "off", not {draft!r}.')
    options = BackendOptions(backend, str(device).lower(), quantize, threads, compile)
    ckpt = one_path("ckpt", ckpt)
    checkpoint = open_checkpoint(
        ckpt,
        tokenizer=None if tokenizer is None else one_path("tokenizer", tokenizer),
        settings=settings,
        base=None if base is None else one_path("base", base),
    )
    vocabulary = checkpoint.tokenizer  # its absence is reported before the weights are read
    runner = open_backend(options, checkpoint.config, checkpoint.weights, workload)
    return Model(Engine(runner, vocabulary, draft=draft == "auto"), checkpoint.info, ckpt)


def _printed_progress() -> Progress:
    return progress_lines(partial(print, file=sys.stderr, flush=True))


def _usable(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A model opens even if one of its defaults is out of range, such as a top_k of -1."""
    usable = {}
    for name, value in defaults.items():
        try:
            usable[name] = getattr(Sampling(**{name: value}), name)
        except (UsageError, TypeError) as error:
            log.warning(f"Not using the {name} of the model's generation_config.json: {error}")
    return usable


def _messages(conversation: str | Sequence[Message]) -> Sequence[Message]:
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    if isinstance(conversation, Mapping) and "role" in conversation:
        raise UsageError("A conversation is a list of messages. Put this one message in a list of its own.")
    if isinstance(conversation, Mapping) or not isinstance(conversation, Iterable):
        raise UsageError(f"A conversation is a text or a list of messages, not {conversation!r:.60}.")
    return conversation


def _pieces(events: Iterator[str | Completion]) -> Iterator[str]:
    return (event for event in events if isinstance(event, str))
