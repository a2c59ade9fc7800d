from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.arch.tensors import count_parameters
from slm_cli.errors import SlmError
from slm_cli.recipe import SECTIONS, load_recipe, shipped_recipes

CLEAN = '[model]\npreset = "smolgpt"\n\n[data]\nsource = "café"\n\n[train]\nsteps = 2000\nlr = 0.0003\n'


@pytest.fixture
def load(tmp_path):
    def read(text, *assignments, encoding="utf-8"):
        (tmp_path / "my recipe.TOML").write_bytes(text.encode(encoding))
        return load_recipe(str(tmp_path / "my recipe.TOML"), assignments)

    return read


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_parse_and_leave_the_hardware_to_auto(name):
    train = load_recipe(name, [("train", "init_from", "a model")]).train
    assert (train.micro_batch, train.precision, train.compile) == ("auto",) * 3


def test_the_smolgpt_recipe_is_the_whole_model():
    assert count_parameters(load_recipe("smolgpt").model_config()) == 98_511_616


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.0003", '"3e-4"'),
        CLEAN.replace("2000", "2e3"),
        CLEAN.replace("2000", '"2k"'),
        CLEAN.replace("smolgpt", "SmolGPT"),
    ],
)
def test_other_spellings_give_the_same_recipe(load, text):
    assert load(text) == load(CLEAN)


def test_a_budget_from_the_command_line_replaces_the_others(load):
    train = load(CLEAN, ("train", "tokens", "2B")).train
    assert train == replace(load(CLEAN).train, steps=None, tokens=2 * 10**9)
    assert load(CLEAN, ("train", "steps", "1e3")).train.steps == 1000


@pytest.mark.parametrize("text", ["2024", "true", "C:\\new\\text", "a=b.txt"])
def test_text_from_the_command_line_stays_text(load, text):
    assert load(CLEAN, ("data", "source", text)).data.source == (text,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "warmup_step = 3", "train.warmup_step. Did you mean warmup_steps"),
        (CLEAN + "[trian]", r"\[trian\]. Did you mean train"),
        (CLEAN + "tokens = 5", "train.steps and train.tokens"),
        (CLEAN + 'optimizer = "sgd"', 'train.optimizer must be "auto" or "muon" or "adamw"'),
        (CLEAN.replace("2000", "2.5"), "train.steps must be a whole number"),
        (CLEAN.replace("0.0003", "nan"), "train.lr must be a number above 0"),
        (CLEAN.replace('"smolgpt"', '"minigpt"\nn_head = 3'), "model.n_head"),
        (CLEAN.replace('"smolgpt"', '"gpt2"\nvocab_size = 9'), "follows the tokenizer"),
        (CLEAN.replace('"café"', '"C:\\Users"'), "line 5.*single quotes"),
        ("steps = 3\n" + CLEAN, "steps must stand under a section"),
    ],
)
def test_mistakes_name_the_file_and_the_key(load, text, message):
    with pytest.raises(SlmError, match=f"my recipe.TOML: .*{message}"):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_refused(load, encoding):
    with pytest.raises(SlmError, match="Save the recipe as UTF-8"):
        load(CLEAN, encoding=encoding)


KEYS = [(name, key) for name, kind in SECTIONS.items() for key in kind.__annotations__]
KEYS += [("model", key) for key in ("preset", "n_embd", "n_head", "dropout", "tied")]


@given(st.text('0123456789.e-+_kB naif"[', max_size=8) | st.text(max_size=5) | st.just("9" * 5000))
def test_any_typed_value_is_taken_or_refused_by_name(value):
    for section, key in KEYS:
        try:
            assert (section, key) in load_recipe("tiny", [(section, key, value)]).assigned
        except SlmError as error:
            assert f"{section}." in str(error)


def test_a_vocabulary_from_the_command_line_replaces_the_recipes():
    assert load_recipe("tiny", [("tokenizer", "vocab_size", "500")]).model_config().vocab_size == 500
    assert load_recipe("quickstart", [("tokenizer", "path", "bytes")]).model_config().vocab_size == 257
    assert load_recipe("quickstart", [("tokenizer", "kind", "sentencepiece")]).tokenizer.vocab_size < 32_000


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.max_iters", "train.steps"),
        ("train.learning_rate", "train.lr"),
        ("train.n_layer", "model.n_layer"),
    ],
)
def test_a_name_from_nanogpt_or_another_section_leads_to_ours(typed, meant):
    with pytest.raises(SlmError, match=f"Unknown setting {typed}. Did you mean {meant}"):
        load_recipe("tiny", [(*typed.split("."), "1")])


def test_a_text_in_place_of_a_recipe_leads_to_the_command_that_trains_on_it(tmp_path):
    (tmp_path / "book.txt").write_text("Call me Ishmael.")
    with pytest.raises(SlmError, match="slm train auto --data"):
        load_recipe(str(tmp_path / "book.txt"))
