"""Requests that come and go on a running engine, from several callers, threads and processes."""

import gc
import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.decode.cpu.backend import CpuBackend
from slm_cli.decode.engine import Engine
from slm_cli.decode.sampler import BrokenLogits
from slm_cli.decode.settings import Sampling
from slm_cli.errors import UsageError
from slm_cli.evaluate.choices import evaluate_choices
from slm_cli.evaluate.questions import Question
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.fakes import Template, drain, fake_engine, hashed
from tests.models import random_weights, small_config

ENDLESS = Sampling(temperature=0, max_new_tokens=10**9)
either_way = pytest.mark.parametrize("runs_ahead", [False, True])


def greedy(count, **options):
    return Sampling(temperature=0, max_new_tokens=count, **options)


def alone(prompt, sampling, **sizes):
    return fake_engine(**sizes).generate([prompt], sampling)[0]


samplings = st.builds(
    Sampling,
    seed=st.integers(0, 9),
    temperature=st.sampled_from([0, 1.5]),
    top_p=st.sampled_from([1, 0.8]),
    repetition_penalty=st.sampled_from([1, 1.5]),
    max_new_tokens=st.integers(0, 60),
    stop=st.sampled_from([(), "e"]),
)
arrivals = st.tuples(st.text("ab", max_size=60), samplings, st.integers(0, 5), st.none() | st.integers(0, 4))


@either_way
@given(
    arrivals=st.lists(arrivals, min_size=1, max_size=8), slots=st.integers(1, 5), budget=st.integers(3, 50)
)
def test_requests_added_and_aborted_at_any_time_equal_their_solo_runs(runs_ahead, arrivals, slots, budget):
    engine, events, expected, aborted = fake_engine(runs_ahead=runs_ahead), [], {}, set()
    engine.backend.max_slots, engine.backend.step_tokens = slots, budget
    for prompt, sampling, steps, victim in arrivals:
        expected[engine.add(prompt, sampling)] = alone(prompt, sampling, runs_ahead=runs_ahead)
        for _ in range(steps):
            events += engine.step()
        if victim in expected and not any(event.id == victim and event.is_last for event in events):
            engine.abort(victim)
            aborted.add(victim)
    events += drain(engine)
    for id, solo in expected.items():
        own = [event for event in events if event.id == id]
        tokens = [token for event in own for token in event.token_ids]
        if id in aborted:
            assert tokens == solo.token_ids[: len(tokens)] and not any(event.is_last for event in own)
        else:
            assert tokens == own[-1].completion.token_ids == solo.token_ids
            assert "".join(event.text for event in own) == solo.text


def test_a_back_end_that_runs_ahead_gets_each_step_before_the_last_is_collected():
    engine = fake_engine(runs_ahead=True)
    engine.generate(["abc"], greedy(3))
    assert engine.backend.log == ["launch", "launch", "wait", "launch", "wait", "wait"]
    assert engine.backend.computed == 3 + 2


@either_way
def test_a_mask_restricts_one_request_and_its_forced_tokens_take_one_step(runs_ahead):
    engine, sampling = fake_engine(runs_ahead=runs_ahead), Sampling(seed=1, temperature=9, max_new_tokens=30)
    masked, free = engine.add("a", sampling, mask=Template('?, "age": ??')), engine.add("a", sampling)
    events = drain(engine)
    assert [len(event.token_ids) for event in events if event.id == masked] == [10, 1, 2]
    done = {event.id: event.completion for event in events}
    assert done[masked].finish_reason == "eos" and done[masked].text[1:10] == ', "age": '
    assert (done[masked].text[0] + done[masked].text[10:]).isdigit()
    assert done[free].token_ids == alone("a", sampling, runs_ahead=runs_ahead).token_ids
    engine.add("a", Sampling(**vars(sampling) | {"logprobs": True}), mask=Template('?, "age": ??'))
    scored = drain(engine)[-1].completion
    assert scored.token_ids == done[masked].token_ids and len(scored.logprobs) == 13


@either_way
def test_broken_logits_or_a_failing_mask_end_only_their_own_request(runs_ahead):
    engine = fake_engine(lambda ids: hashed(ids) * (np.nan if ids[0] == 33 else 1), runs_ahead=runs_ahead)
    stuck = Template("??")
    ids = [engine.add("!", greedy(5)), engine.add("a", greedy(5), mask=stuck), engine.add("a", greedy(5))]
    stuck.allowed = lambda: np.zeros(257, bool)
    last = {event.id: event for event in drain(engine)}
    assert [type(last[id].error) for id in ids] == [BrokenLogits, UsageError, type(None)]
    assert last[ids[2]].completion.token_ids == alone("a", greedy(5)).token_ids
    with pytest.raises(BrokenLogits):
        engine.generate(["!"], greedy(5))


@either_way
def test_a_request_that_makes_the_back_end_fail_ends_alone(runs_ahead):
    def logits(ids):
        if len(ids) > 30:
            raise MemoryError
        return hashed(ids)

    engine, sampling = fake_engine(logits, runs_ahead), Sampling(seed=1, max_new_tokens=9)
    stream = engine.stream(["a"], sampling)
    next(stream)
    engine.add("x" * 40, sampling)
    assert list(stream)[-1].token_ids == alone("a", sampling, runs_ahead=runs_ahead).token_ids
    assert [type(event.error) for event in drain(engine)] == [MemoryError]


def test_ctrl_c_after_a_token_was_drawn_does_not_change_a_seeded_companion(monkeypatch):
    engine, sampling = fake_engine(), Sampling(seed=1, top_p=0.5, max_new_tokens=20)
    stream, sample = engine.stream(["a"], sampling), engine.backend.sample
    next(stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            engine.backend, "sample", lambda *args: sample(*args) and signal.raise_signal(signal.SIGINT)
        )
        engine.generate(["b"], sampling)
    assert list(stream)[-1].token_ids == alone("a", sampling).token_ids


def test_a_borrowed_back_end_stays_borrowed_through_nested_calls():
    engine = fake_engine()
    with ThreadPoolExecutor(1) as pool:
        with engine.borrow_backend():
            engine.forget_prefixes()
            other = pool.submit(engine.generate, "abc", greedy(2))
            with pytest.raises(TimeoutError):
                other.result(0.2)
        assert [done.prompt for done in other.result(60)] == ["abc"]


def test_add_does_not_drop_samples_in_silence():
    with pytest.raises(UsageError, match="one completion"):
        fake_engine().add("a", Sampling(num_samples=2))


@either_way
def test_prefixes_survive_between_calls_and_other_work(runs_ahead):
    engine = fake_engine(block_size=256, runs_ahead=runs_ahead)
    [first] = engine.generate(["x" * 100], greedy(50, stop="e"))
    engine.generate(["y" * 100], greedy(5))
    longer = "x" * 100 + first.text + "e?"
    [again] = engine.generate([longer], greedy(5))
    assert (first.finish_reason, again.cached_tokens) == ("stop", 100 + len(first.text))
    assert again.token_ids == alone(longer, greedy(5), block_size=256).token_ids
    engine.forget_prefixes()
    assert engine.generate([longer], greedy(5))[0].cached_tokens == 0


@pytest.mark.parametrize("count", [2, 40])  # the second is more than there are slots
def test_streams_read_in_turn_compute_no_more_than_one_after_the_other(count):
    engine, prompts = fake_engine(block_size=256), [chr(48 + index) * 50 for index in range(count)]
    *_, done = zip(*(engine.stream([prompt], greedy(20)) for prompt in prompts), strict=True)
    assert engine.backend.computed == count * (50 + 19)
    assert len(engine.backend.calls) <= count * 20
    assert done[-1].token_ids == alone(prompts[-1], greedy(20), block_size=256).token_ids


def test_threads_compute_no_more_than_one_after_the_other():
    engine, prompts = fake_engine(block_size=256), [chr(48 + index) * 50 for index in range(40)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        found = list(pool.map(lambda prompt: engine.generate([prompt], greedy(20))[0], prompts))
    assert engine.backend.computed == 40 * (50 + 19)
    expected = fake_engine(block_size=256).generate(prompts, greedy(20))
    assert [done.token_ids for done in found] == [done.token_ids for done in expected]


def test_an_abandoned_stream_frees_its_slot():
    engine = fake_engine()
    engine.backend.max_slots = 1
    stream = engine.stream(["a"], ENDLESS)
    next(stream)
    del stream
    engine.generate(["b"], greedy(3))
    assert len(engine.backend.calls) == 1 + 3


def test_a_stream_that_nobody_reads_pauses():
    engine = fake_engine(block_size=512)
    held = engine.stream(["a"], ENDLESS)
    next(held)
    engine.generate(["b"], greedy(200))
    assert engine.backend.computed < 200 + 20


@either_way
def test_an_unread_stream_gives_up_the_only_slot_and_goes_on_later(runs_ahead):
    engine, sampling = fake_engine(runs_ahead=runs_ahead), Sampling(seed=1, max_new_tokens=1200)
    engine.backend.max_slots = 1
    held = engine.stream(["a"], sampling)
    next(held)
    engine.generate(["b"], greedy(3))
    assert len(engine.backend.calls) < 1100
    assert list(held)[-1].token_ids == alone("a", sampling, runs_ahead=runs_ahead).token_ids


@either_way
def test_a_stream_outlasts_an_evaluation_and_another_callers_ctrl_c(runs_ahead):
    engine = fake_engine(runs_ahead=runs_ahead)
    stream = engine.stream(["a"], greedy(30))
    next(stream)
    evaluate_choices(engine, [Question("context", ["x", "y"], 0, "")])
    next(stream), next(stream), next(stream)
    engine.backend.interrupt_at = len(engine.backend.calls) + 2
    with pytest.raises(KeyboardInterrupt):
        engine.generate(["b"], greedy(9))
    assert list(stream)[-1].token_ids == alone("a", greedy(30)).token_ids


def test_the_engine_recovers_from_a_cache_that_cannot_grow(monkeypatch):
    engine = fake_engine(block_size=4096)
    stream = engine.stream(["a"], greedy(30))
    next(stream)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(engine.backend, "reserve", lambda *_: bytearray(1 << 60))
        engine.generate(["b" * 1000], greedy(2))
    assert list(stream)[-1].token_ids == alone("a", greedy(30)).token_ids


def test_a_long_job_keeps_only_a_batch_of_requests_alive():
    logits = hashed([])
    engine, peaks = fake_engine(lambda ids: logits), []
    for count in (200, 2000):
        gc.collect()
        tracemalloc.start()
        for _ in engine.stream(["a"] * count, greedy(1)):
            engine.backend.calls.clear()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 1800 < 400  # bytes for each prompt; a request takes over 3,000


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_generates_can_generate():
    config = small_config("smolgpt")
    engine = Engine(CpuBackend(config, random_weights(config), threads=2), load_tokenizer("bytes"))
    expected = engine.generate(["abc"], greedy(20))[0].token_ids
    started, stop = threading.Event(), threading.Event()

    def generate():
        for _ in engine.stream(["x"], Sampling(max_new_tokens=10**9, ignore_eos=True)):
            started.set()
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(generate)
        try:
            assert started.wait(60)
            for _ in range(5):
                if (child := os.fork()) == 0:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(30)
                    same = False
                    try:
                        same = engine.generate(["abc"], greedy(20))[0].token_ids == expected
                    finally:
                        os._exit(0 if same else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
        busy.result()


def log_softmax(logits):
    return logits - np.log(np.exp(logits.astype(np.float64)).sum())


@either_way
@given(prompt=st.text("ab", min_size=1, max_size=40), budget=st.integers(3, 50), count=st.integers(0, 3))
def test_a_prompt_is_scored_whatever_is_cached_and_however_it_is_chunked(runs_ahead, prompt, budget, count):
    engine = fake_engine(runs_ahead=runs_ahead)
    engine.backend.step_tokens = budget
    engine.generate([prompt], greedy(2))
    for done in engine.generate([prompt] * 2, greedy(count, prompt_logprobs=True, top_logprobs=3)):
        ids = done.prompt_ids + done.token_ids
        rows = [log_softmax(hashed(ids[:end])) for end in range(1, len(ids))]
        assert len(done.token_ids) == count
        expected = [row[token] for row, token in zip(rows, ids[1:], strict=True)]
        assert done.prompt_logprobs + done.logprobs == pytest.approx(expected, abs=1e-4)
        best = [[token for token, _ in top] for top in done.prompt_top_logprobs + done.top_logprobs]
        assert best == [np.argsort(-row)[:3].tolist() for row in rows]


@either_way
def test_biases_and_penalties_apply_to_their_own_request_alone(runs_ahead):
    row = np.zeros(257, np.float32)
    row[[97, 98, 99]] = 3, 2.5, 1.2
    engine = fake_engine(lambda tokens: row, runs_ahead)
    options = [{}, {"logit_bias": {97: -100}}, {"presence_penalty": 2}, {"frequency_penalty": 1}]
    done = engine.generate(["a"] * 4, [greedy(6, **own) for own in options])
    assert [each.text for each in done] == ["aaaaaa", "bbbbbb", "abcaaa", "ababca"]
    with pytest.raises(UsageError, match="outside the vocabulary"):
        engine.add("a", greedy(1, logit_bias={257: 1}))


@either_way
def test_a_short_prompt_overtakes_a_long_one_and_its_samples(runs_ahead):
    engine = fake_engine(runs_ahead=runs_ahead, block_size=1024)
    engine.backend.step_tokens = 32
    for index in range(2):
        engine.add("x" * 900, greedy(1), sample_index=index)
    short = engine.add("y" * 20, greedy(3))
    early = [event for _ in range(5) for event in engine.step()]
    assert [event.id for event in early] == [short] * 3
    drain(engine)
    assert engine.backend.computed < 950


@either_way
def test_requests_without_a_limit_share_the_cache_until_it_is_really_full(runs_ahead, monkeypatch):
    monkeypatch.setattr("slm_cli.decode.scheduler._RESERVED_OUTPUT", 16)
    sampling = Sampling(seed=1, max_new_tokens=150)
    engine = fake_engine(runs_ahead=runs_ahead, block_size=256)
    monkeypatch.setattr(engine.backend, "capacity", lambda length: max(1, 256 // length))
    done = engine.generate(list("abcdef"), sampling)
    assert max(map(len, engine.backend.calls)) == 6 and len(engine.backend.calls[-1]) == 1
    solo = [alone(prompt, sampling, runs_ahead=runs_ahead, block_size=256) for prompt in "abcdef"]
    assert [each.token_ids for each in done] == [each.token_ids for each in solo]
