"""Scores through every back end, against the uncached model."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.decode.cuda_graph import GraphBackend
from slm_cli.decode.engine import Engine
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.errors import SlmError
from slm_cli.evaluate.choices import Question, evaluate_choices
from slm_cli.evaluate.questions import read_questions
from slm_cli.evaluate.text import evaluate_text
from slm_cli.model.transformer import Transformer
from slm_cli.text.chat import Chat
from slm_cli.text.replies import ReplyEncoder
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.fakes import EOS, fake_engine
from tests.models import random_weights, small_config

CONFIG = small_config("smolgpt", block_size=300)
MODEL = Transformer.from_weights(CONFIG, random_weights(CONFIG))
BYTES = load_tokenizer("bytes")
BACKENDS = {
    "cpu": lambda: CpuBackend(CONFIG, random_weights(CONFIG)),
    "torch": lambda: TorchBackend(MODEL),
    "graph": lambda: GraphBackend(MODEL),
    "cuda": lambda: GraphBackend(Transformer.from_weights(CONFIG, random_weights(CONFIG), "cuda")),
}


@pytest.fixture(params=["cpu", "torch", "graph", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request):
    return Engine(BACKENDS[request.param](), BYTES)


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "rows.jsonl"

    return write


@torch.no_grad()
def logits_of(ids):
    return MODEL(torch.tensor([ids[:-1]])).logits[0]


def losses_of(ids):
    return F.cross_entropy(logits_of(ids), torch.tensor(ids[1:]), reduction="none")


@pytest.mark.parametrize("context", [7, 100, None])
def test_every_token_but_the_first_is_scored_once(engine, jsonl, context):
    texts = ["".join(chr(32 + n * n % 95) for n in range(500)), "é" + "second document " * 9]
    ids, width = [*texts[0].encode(), EOS, *texts[1].encode()], context or 300
    logits = torch.cat([logits_of(ids[at : at + width + 1]) for at in range(0, len(ids) - 1, width)])
    targets = torch.tensor(ids[1:])
    loss, hits = F.cross_entropy(logits, targets).item(), logits.topk(5).indices == targets[:, None]
    scores = evaluate_text(
        engine, [prepare(Source(jsonl(*({"text": text} for text in texts))), BYTES)], context
    )
    assert scores.tokens == len(targets)
    assert (scores.loss, scores.perplexity) == pytest.approx((loss, math.exp(loss)), rel=1e-4)
    assert scores.bits_per_byte == pytest.approx(
        loss * len(targets) / (len(targets) - 1) / math.log(2), rel=1e-4
    )
    assert scores.top1_accuracy == int(hits[:, 0].sum()) / len(targets)
    assert scores.top5_accuracy == int(hits.sum()) / len(targets) > scores.top1_accuracy


@pytest.mark.parametrize("context", [2, 7, 300])
def test_every_window_starts_with_bos_if_texts_do(jsonl, context):
    bos, text = 1, "".join(chr(32 + n * n % 95) for n in range(40))
    tokenizer = BYTES.with_settings(bos_id=bos)
    corpus, ids = prepare(Source(jsonl({"text": text})), tokenizer), list(text.encode())
    expected = losses_of([bos, *ids[:context]]).tolist()
    for start in range(context - 1, len(ids) - 1, context - 1):
        expected += losses_of([bos, *ids[start : start + context]])[1:].tolist()
    scores = evaluate_text(Engine(TorchBackend(MODEL), tokenizer), [corpus], context)
    assert scores.tokens == len(expected) == len(text)
    assert scores.loss == pytest.approx(sum(expected) / len(expected), rel=1e-4)


def test_a_bos_that_also_ends_texts_is_not_repeated(jsonl):
    tokenizer, engine = BYTES.with_settings(bos_id=1, stop_ids=(1,)), fake_engine()
    corpus = prepare(Source(jsonl({"text": "abcdefg"})), tokenizer)
    evaluate_text(Engine(engine.backend, tokenizer), [corpus], 4)
    assert [bytes(span.tokens) for spans in engine.backend.calls for span in spans] == [b"\1abc", b"def"]


def test_max_tokens_holds_also_when_more_is_cached(jsonl):
    corpus = prepare(Source(jsonl({"text": "x" * 100})), BYTES)
    assert evaluate_text(fake_engine(), [corpus], max_tokens=60).tokens == 59


def talk(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def test_only_replies_count_and_conversations_are_apart(engine, jsonl, caplog):
    good = [talk("Hi", "Hello there"), talk("q" * 150, "Yes", "Sure?", "Quite sure"), talk("Go", "on " * 200)]
    rows = [{"messages": messages} for messages in (*good, talk("no reply"), talk("x" * 400, "too late"))]
    expected = []
    for messages in good:
        ((ids, is_reply),) = ReplyEncoder(BYTES).sequences(Chat(messages))
        expected += losses_of(ids[:301])[is_reply[1:301]].tolist()
    scores = evaluate_text(engine, [prepare(Source(jsonl(*rows)), BYTES)])
    assert (scores.tokens, scores.replies_only) == (len(expected), True)
    assert scores.loss == pytest.approx(sum(expected) / len(expected), rel=1e-4)
    assert "Cut 2 conversations" in caplog.text and "1 of them" in caplog.text


@pytest.mark.parametrize("row", [{"text": "x"}, {"messages": talk("x" * 400, "too late")}])
def test_nothing_to_score_is_refused(jsonl, row):
    with pytest.raises(SlmError, match="nothing to score"):
        evaluate_text(fake_engine(), [prepare(Source(jsonl(row)), BYTES)])


def test_choices_are_ranked_by_their_log_probability(engine):
    words = "a I at on cat dog tree moon river stone".split()  # noqa: SIM905
    questions, by_length = [], 0
    for number in range(40):
        context = f"Question {number}:" + " so" * 3 * number  # the last ones overflow
        choices = [words[(number + step * step) % 10] + "!" * (step % 2) for step in range(2 + number % 3)]
        kept = list(context.encode())[max(map(len, choices)) - 300 :]
        totals = torch.stack(
            [-losses_of([*kept, *f" {text}".encode()])[len(kept) - 1 :].sum() for text in choices]
        )
        questions.append(Question(context, choices, int(totals.argmax()), ""))
        by_length += int((totals / torch.tensor([len(text) for text in choices])).argmax() == totals.argmax())
    scores = evaluate_choices(engine, questions)
    assert (scores.accuracy, scores.accuracy_stderr, scores.questions) == (1, 0, 40)
    assert scores.accuracy_norm == by_length / 40 < 1
    assert scores.accuracy_norm_stderr == pytest.approx(math.sqrt(by_length * (40 - by_length) / 40**2 / 39))


@pytest.mark.parametrize(
    ("context", "gap"), [("the context", ""), ("the context ", ""), ("the context", " ")]
)
def test_the_context_runs_once_and_one_space_precedes_a_choice(context, gap):
    engine = fake_engine()
    evaluate_choices(engine, [Question(context, [gap + "abc", gap + "xyz"], 0, "")])
    assert [bytes(span.tokens) for spans in engine.backend.calls for span in spans] == [
        b"the context ab",
        b"t xy",
    ]


def test_hellaswag_rows_and_answers_given_as_text(jsonl):
    swag = {"activity_label": "Baking", "ctx_a": "[header] How [title] Mix it.", "ctx_b": "she", "label": "1"}
    path = jsonl(
        swag | {"endings": ["naps. [step] Then", "stirs."]},
        {"context": "", "choices": ["no", "yes"], "answer": "yes"},
    )
    assert [question[:3] for question in read_questions(path)] == [
        ("Baking: How. Mix it. She", ["naps. Then", "stirs."], 1),
        ("", ["no", "yes"], 1),
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": 2}, "index from 0 to 1"),
        ({"answer": -1}, "index from 0 to 1"),
        ({"answer": True}, "index from 0 to 1"),
        ({"answer": ""}, "index from 0 to 1"),
        ({"choices": ["1", "2"], "answer": "1"}, "a choice or an index"),
        ({"choices": "ab"}, "a list"),
        ({"choices": ["a", ""]}, "non-empty"),
        ({"context": None}, "must be text"),
        ({"choices": ["a", "b" * 60]}, "61 tokens"),
    ],
)
def test_a_bad_question_is_named_by_its_line(jsonl, change, cause):
    good = {"context": "c", "choices": ["a", "b"], "answer": 0}
    with pytest.raises(SlmError, match=f"line 2.*{cause}"):
        evaluate_choices(fake_engine(), read_questions(jsonl(good, good | change)))
