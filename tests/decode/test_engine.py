"""The engine against a fake back end."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.decode.request import Completion
from slm_cli.decode.settings import Sampling
from slm_cli.decode.stops import StopFilter
from tests.decode.fakes import EOS, fake_engine, hashed, scripted


def greedy(**options):
    return Sampling(temperature=0, **options)


def by_hand(ids, count, context):
    window, tokens = ids[-context:], []
    for _ in range(count):
        tokens.append(int(hashed(window).argmax()))
        window = [*window, tokens[-1]]
        if len(window) > context:
            window = window[max(1, context // 4) :]
    return tokens


@pytest.mark.parametrize("context", [1, 2, 16])
@pytest.mark.parametrize("size", [lambda t: 0, lambda t: t - 1, lambda t: t, lambda t: 10 * t])
def test_generation_goes_on_past_the_context(context, size, caplog):
    prompt = ("abcdefg" * 30)[: size(context)]
    ids = list(prompt.encode()) or [EOS]
    [done] = fake_engine(block_size=context).generate([prompt], greedy(max_new_tokens=100))
    assert (done.token_ids, done.finish_reason) == (by_hand(ids, 100, context), "length")
    assert done.prompt_ids == ids[-context:]
    assert ("keeping the end" in caplog.text) == (len(ids) > context)


@given(
    tails=st.lists(st.text("ab", max_size=30), min_size=1, max_size=7),
    head=st.sampled_from(["", "a shared opening of some length"]),
    slots=st.integers(1, 4),
    step=st.sampled_from([5, 256]),
    samples=st.integers(1, 3),
)
def test_each_prompt_of_a_batch_equals_its_solo_run(tails, head, slots, step, samples):
    prompts = [head + tail for tail in tails]
    sampling = Sampling(
        seed=1, top_p=0.9, repetition_penalty=1.2, max_new_tokens=12, stop="e", num_samples=samples
    )
    solo = [done for prompt in prompts for done in fake_engine().generate([prompt], sampling)]
    engine = fake_engine()
    engine.backend.max_slots, engine.backend.step_tokens = slots, step
    events = list(engine.stream(prompts, sampling))
    batch = [event for event in events if isinstance(event, Completion)]
    assert [(d.prompt, d.token_ids, d.finish_reason) for d in batch] == [
        (d.prompt, d.token_ids, d.finish_reason) for d in solo
    ]
    streamed = "".join(event if isinstance(event, str) else "|" for event in events)
    assert streamed == "".join(f"{done.text}|" for done in solo)
    assert len(engine.backend.slots) <= slots


def test_a_seed_repeats_and_no_seed_does_not():
    def texts(seed):
        return [
            done.text
            for done in fake_engine().generate(["a"], Sampling(seed=seed, num_samples=3, max_new_tokens=20))
        ]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2), *texts(None), *texts(None)}) == 12


def test_samples_share_one_prefill():
    engine = fake_engine(block_size=1024)
    done = engine.generate(["x" * 600], Sampling(num_samples=100, max_new_tokens=2))
    assert engine.backend.computed == 600 + 99 + 100  # each later sample repeats only the last prompt token
    assert [completion.cached_tokens for completion in done] == [0] + [599] * 99
    assert max(len(span.tokens) for spans in engine.backend.calls for span in spans) == 256


def test_prompts_share_their_common_opening():
    engine = fake_engine(block_size=256)
    engine.generate([f"{'x' * 200}{digit}?" for digit in range(10)], greedy(max_new_tokens=1))
    assert engine.backend.computed == 200 + 10 * 2


def test_a_free_slot_is_refilled_at_once():
    engine = fake_engine(lambda tokens: np.eye(257)[EOS if tokens[0] == ord("s") else 97])
    engine.backend.max_slots = 2
    engine.generate(["long", *"ssss"], greedy(max_new_tokens=5))
    assert len(engine.backend.calls) == 5


def test_the_cache_grows_only_as_it_is_used():
    engine = fake_engine(scripted("a", b"b" * 1100), block_size=100_000)
    [done] = engine.generate(["a"], greedy(max_new_tokens=10**9))
    assert len(done.text) == 1100
    assert engine.backend.length < 2200


@pytest.mark.parametrize(
    ("options", "text", "count", "reason"),
    [
        ({}, "one two", 8, "eos"),
        ({"ignore_eos": True}, "one two", 10, "length"),
        ({"stop": "e t"}, "on", 5, "stop"),
        ({"stop": ["two", "ne"]}, "o", 3, "stop"),
        ({"stop": "twofold"}, "one two", 8, "eos"),
        ({"stop": "one two", "max_new_tokens": 3}, "one", 3, "length"),
        ({"stop": ">"}, "one two", 8, "eos"),  # the prompt does not count
        ({"max_new_tokens": 0}, "", 0, "length"),
    ],
)
def test_how_a_completion_ends(options, text, count, reason):
    *pieces, done = fake_engine(scripted(">", b"one two")).stream(
        [">"], greedy(**{"max_new_tokens": 10} | options)
    )
    assert ("".join(pieces), done.text, len(done.token_ids), done.finish_reason) == (
        text,
        text,
        count,
        reason,
    )


@given(st.lists(st.text("ab", max_size=4)), st.text("ab", min_size=1, max_size=5))
def test_a_stop_string_is_found_across_and_inside_pieces(pieces, stop):
    stops, shown = StopFilter([stop]), ""
    for index, piece in enumerate(pieces):
        shown += stops.push(piece, last=index == len(pieces) - 1)
        if stops.stopped:
            break
    assert (shown, stops.stopped) == ("".join(pieces).split(stop)[0], stop in "".join(pieces))


def test_a_character_split_over_tokens_streams_whole():
    *pieces, _ = fake_engine(scripted(">", "é猫🙂".encode())).stream([">"], greedy())
    assert pieces == ["é", "猫", "🙂"]


def test_ids_without_text_take_no_probability():
    engine = fake_engine(lambda tokens: np.r_[np.zeros(257), np.full(43, 50.0)], vocab_size=300)
    [done] = engine.generate(["a"], Sampling(max_new_tokens=30, ignore_eos=True, logprobs=True))
    assert max(done.token_ids) < 257
    assert done.logprobs == pytest.approx([-np.log(257)] * 30)


def test_bos_opens_the_prompt_where_the_tokenizer_has_one():
    engine = fake_engine()
    engine.tokenizer = engine.tokenizer.with_settings(bos_id=1)
    assert [done.prompt_ids for done in engine.generate(["", "a"], greedy(max_new_tokens=1))] == [
        [1],
        [1, 97],
    ]


def test_interleaved_streams_do_not_disturb_each_other():
    engine, sampling = fake_engine(), greedy(max_new_tokens=9)
    *_, (first, second) = zip(engine.stream(["one"], sampling), engine.stream(["two"], sampling), strict=True)
    assert first.token_ids == by_hand(list(b"one"), 9, 48)
    assert second.token_ids == by_hand(list(b"two"), 9, 48)


def test_a_wide_call_and_a_long_call_do_not_multiply():
    engine, sampling = fake_engine(block_size=4096), greedy(max_new_tokens=3)
    backend = engine.backend
    backend.cache_bytes = 4096 * 2 * 4 * backend.config.n_layer * backend.config.kv_dim  # for 4096 tokens
    long = engine.stream(["x" * 2000], sampling)
    next(long)
    assert (len(backend.slots), backend.length) == (2, 2003)
    engine.generate(["a"] * 64, sampling)
    assert (len(backend.slots), backend.length) == (backend.max_slots, 4)
    assert list(long)[-1].token_ids == by_hand([ord("x")] * 2000, 3, 4096)
    engine.generate(["y" * 2000], sampling)
    assert (len(backend.slots), backend.length) == (2, 2003)
