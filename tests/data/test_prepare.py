import bz2
import csv
import gzip
import io
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.data import prepare as preparing
from slm_cli.data import rows
from slm_cli.data.prepare import prepare, prepared_tokenizer
from slm_cli.data.sources import Source
from slm_cli.errors import SlmError
from slm_cli.text.simple import Chars
from slm_cli.text.vocabularies import load_tokenizer

BYTES = load_tokenizer("bytes")
TEXTS = ['Café, "crème";\nsecond line', "plain", "None"]
JSONL = "".join(
    json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS)
)


def as_csv(**dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows([("id", "text"), *enumerate(TEXTS)])
    return out.getvalue()


def as_parquet():
    pq.write_table(pa.table({"id": range(4), "text": [*TEXTS, None]}), out := io.BytesIO())
    return out.getvalue()


def ids_of(corpus):
    return corpus.read(0, len(corpus)).tolist()


def joined(texts):
    return [token for text in texts for token in (*text.encode(), 256)][:-1]


@pytest.fixture
def save(tmp_path):
    def save(name, content, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Source(str(path), **options)

    return save


FORMS = {
    "clean.jsonl": JSONL,
    "mes données/À LIRE [1].JSONL": "\ufeff\r\n" + JSONL.replace("\n", "\r\n  \r\n").strip(),
    "packed.jsonl.GZ": gzip.compress(JSONL.encode()),
    "packed.csv.bz2": bz2.compress(as_csv().encode()),
    "nulls.jsonl": '{"text": null}\n{"text": " "}\n{}\n' + JSONL,
    "pandas.jsonl": '{"text": NaN}\n' + JSONL,
    "no chat.jsonl": JSONL.replace('"id": 0', '"messages": null').replace('"id": 1', '"messages": 3'),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "excel.csv": "\ufeff" + as_csv() + ",\r\n\r\n",
    "semicolons.csv": "sep=;\nMy export\n\n" + as_csv(delimiter=";").replace("text", " Text "),
    "spaced.csv": as_csv().replace("id,", "id, ").replace("0,", "0, ").replace("1,", "1, "),
    "tabs.tsv": as_csv(delimiter="\t"),
    "table.parquet": as_parquet(),
    "table.parquet.gz": gzip.compress(as_parquet()),
    "stories.txt": "\ufeff" + "<|endoftext|>".join([*TEXTS, "\n"]).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_tokens(save, name):
    corpus = prepare(save(name, FORMS[name]), BYTES)
    assert ids_of(corpus) == joined(TEXTS)
    assert corpus.counts["documents"] == 3


def test_text_rows_among_conversations_are_not_taken_for_empty(save):
    chat = {"text": None, "messages": [{"role": "assistant", "content": "b"}]}
    with pytest.raises(SlmError, match="line 2: the source mixes"):
        prepare(save("a.jsonl", json.dumps(chat) + '\n{"text": "a", "messages": null}'), BYTES)


def test_sharegpt_rows_are_conversations(save):
    theirs = {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}
    ours = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    first, second = (prepare(save("a.jsonl", json.dumps(row)), BYTES) for row in (theirs, ours))
    assert first.is_chat and ids_of(first) == ids_of(second)


def test_the_token_that_ends_trained_replies_ends_generation(save):
    letters = Chars.of("ab.!")
    letters.controls = {"<eos>": 2, "<turn>": 3}
    template = "{% for message in messages %}{{ message.content }}<turn>{% endfor %}"
    source = save("a.jsonl", '{"instruction": "a", "output": "b"}')
    assert prepare(source, letters.with_settings(eos_id=2, chat_template=template)).tokenizer.stop_ids == (
        2,
        3,
    )


def test_plain_text_needs_no_chat_template(save):
    letters = Chars.of("ab.")
    letters.controls = {}  # as in a model whose config ends documents with an ordinary token
    corpus = prepare(save("a.txt", "a<|endoftext|>b"), letters.with_settings(eos_id=2))
    assert ids_of(corpus) == [0, 2, 1]


def test_a_stray_zero_byte_is_text(save):
    assert ids_of(prepare(save("a.txt", "from a fixed-width export\0"), BYTES))[-1] == 0


def test_empty_rows_and_separators_are_counted(save):
    assert "3 empty skipped" in prepare(save("a.jsonl", FORMS["nulls.jsonl"]), BYTES).summary
    assert "split at 3 literal" in prepare(save("a.txt", FORMS["stories.txt"]), BYTES).summary


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused_until_it_is_named(save, encoding):
    with pytest.raises(SlmError, match=r"a\.jsonl is not utf-8 text.*--encoding"):
        prepare(save("a.jsonl", JSONL.encode(encoding)), BYTES)
    assert ids_of(prepare(save("a.jsonl", JSONL.encode(encoding), encoding=encoding), BYTES)) == joined(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"id": 1, "body": "x"}', "line 1: there is no field 'text', only 'id', 'body'"),
        ("a.jsonl", JSONL + '\n{"text": "cut', "line 5, is not valid JSON"),
        ("a.jsonl", JSONL + '"text"', "line 4, holds"),
        ("a.jsonl", '{"text": 7}', "line 1: text should be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: text holds half"),
        ("a.jsonl", '{"text": ' + "[" * 10**5, "line 1, is not valid JSON"),
        ("a.jsonl", '{"messages": ["hi"]}', "line 1: write each message"),
        ("a.jsonl", JSONL + '{"instruction": "a", "output": "b"}', "line 4: the source mixes"),
        ("a.csv", "messages\nhello", "line 2: messages should be a JSON list"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}\n]', "line 3, is not valid JSON"),
        ("a.csv", "id,body\n1,x", "no column 'text'. Its header is: id,body"),
        ("a.csv", "id,type,body\n1,text,x\n2,image,y", "no column 'text'. Its header is: id,type,body"),
        ("a.csv", "text,Text\na,b", "two columns named 'text'"),
        ("a.csv", "word\nbook\ntext\npage", "no column 'text'. Its header is: word"),
        ("a.csv", "id,text\n1,x\n2,one, two", "line 3, is not valid CSV"),
        ("a.csv", 'id,text\n1,"never closed\n2,x', "line 2, is not valid CSV"),
        ("a.parquet", as_parquet()[:-9], "not valid Parquet"),
        ("a.txt.gz", gzip.compress(b"words" * 99)[:-9], "fetch it again"),
        ("a.txt", "", "found 0 tokens"),
        ("a.pdf", "%PDF", "is not text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_by_name_and_leaves_nothing(save, tmp_path, name, content, message):
    with pytest.raises(SlmError, match=f"{name}.*{message}"):
        prepare(save(name, content), BYTES, out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_row_past_the_limit_is_refused_but_a_text_file_is_not(save, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_CHARS", 100)
    with pytest.raises(SlmError, match="line 4, is over the limit of 100"):
        prepare(save("a.jsonl", JSONL + json.dumps({"text": "x" * 100})), BYTES)
    assert len(prepare(save("a.txt", "x" * 999), BYTES)) == 999


@given(st.sampled_from(sorted(FORMS)), st.lists(st.tuples(st.integers(0), st.binary(max_size=3)), min_size=1))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, edits):
    content = bytearray(FORMS[name].encode() if isinstance(FORMS[name], str) else FORMS[name])
    for at, replacement in edits:
        content[at % len(content) : at % len(content) + 1] = replacement
    (path := tmp_path_factory.mktemp("fuzz") / name.replace("/", "")).write_bytes(content)
    try:
        assert max(ids_of(prepare(Source(str(path)), BYTES))) <= 256
    except SlmError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("shift", [-14, -13, -7, -1, 0])
def test_a_separator_across_two_reads(save, shift):
    texts = ["é" * (2**18 + shift), "b" * 70_000, "c"]
    assert ids_of(prepare(save("a.txt", "<|endoftext|>".join(texts)), BYTES)) == joined(texts)


def test_folders_and_globs(save, tmp_path):
    for name in ("b.md", "a/z.txt", "c", ".hidden", ".git/config", "photo.PNG", "runs/x/metrics.jsonl"):
        save(name, name)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for _ in range(2):  # the second time, the output lies inside the source
        corpus = prepare(Source(str(tmp_path)), BYTES, out=tmp_path / "out")
        assert ids_of(corpus) == joined(["a/z.txt", "b.md", "c"])
    assert ids_of(prepare(Source(f"{tmp_path}/*.md"), BYTES)) == joined(["b.md"])
    with pytest.raises(SlmError, match="No file or folder matches"):
        prepare(Source(f"{tmp_path}/*.text"), BYTES)


def test_the_cache_follows_content_and_is_written_once(save, monkeypatch):
    writes, write = [], preparing.write_arrays
    monkeypatch.setattr(preparing, "write_arrays", lambda *args: writes.append(1) or write(*args))
    source = save("a.txt", "written only once")
    with ThreadPoolExecutor(4) as ranks:
        assert len({corpus.digest for corpus in ranks.map(lambda _: prepare(source, BYTES), range(4))}) == 1
    folder = prepare(save("renamed.txt", "written only once"), BYTES).folder
    assert len(writes) == 1
    (folder / "tokens.bin").write_bytes(bytes(34))
    assert bytes(ids_of(prepare(source, BYTES))) == b"written only once"
    assert bytes(ids_of(prepare(save("a.txt", "written ONLY once"), BYTES))) == b"written ONLY once"


def test_a_killed_preparation_never_passes_for_a_finished_one(save, tmp_path):
    source, out = save("a.txt", "word " * 300_000), tmp_path / "out"
    die = (
        "import os, sys, slm_cli.data.folders as p; p.write_manifest = lambda *a, **k: os._exit(9); "
        "from slm_cli.cli.app import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", die, "prepare", str(source), "--tokenizer=bytes", f"--out={out}"]
    )
    assert done.returncode == 9 and not out.exists()
    assert len(prepare(source, BYTES, out=out)) == 1_500_000
    assert {path.name for path in tmp_path.iterdir()} == {"a.txt", "out"}


def test_a_prepared_folder_is_bound_to_its_tokenizer_and_checked(save, tmp_path):
    prepare(save("a.txt", "abba"), Chars.of("ab"), out=(out := tmp_path / "out"))
    assert ids_of(prepare(Source(str(out)), prepared_tokenizer(Source(str(out))))) == [0, 1, 1, 0]
    with pytest.raises(SlmError, match="prepared with the vocabulary"):
        prepare(Source(str(out)), Chars.of("ba"))
    (out / "tokens.bin").write_bytes(bytes(8))
    with pytest.raises(SlmError, match="damaged"):
        prepare(Source(str(out)), Chars.of("ab"))
    (out / "slm-data.json").write_text('{"version": 3}')
    with pytest.raises(SlmError, match="newer slm"):
        prepare(Source(str(out)), Chars.of("ab"))


def test_out_replaces_only_what_prepare_wrote(save, tmp_path):
    prepare(save("a.txt", "old"), BYTES, out=tmp_path / "out")
    assert bytes(ids_of(prepare(save("a.txt", "new"), BYTES, out=tmp_path / "out"))) == b"new"
    notes = save("out/notes.txt", "mine").path
    with pytest.raises(SlmError, match="did not write"):
        prepare(save("a.txt", "newer"), BYTES, out=tmp_path / "out")
    assert notes.read_text() == "mine"


def test_max_tokens(save):
    source = save("a.jsonl", JSONL + "\n")  # not yet in the cache, whose whole copy would do
    short = prepare(source, BYTES, max_tokens=30)
    assert (ids_of(short), short.counts["documents"]) == (joined(TEXTS)[:30], 2)
    assert ids_of(prepare(source, BYTES)) == joined(TEXTS)


def test_a_large_vocabulary_has_32_bit_ids(save):
    characters = [chr(0x10000 + n) for n in range(70_000)]
    assert ids_of(prepare(save("a.txt", characters[69_999] + characters[1]), Chars.of(characters))) == [
        69_999,
        1,
    ]


def token_file(ids, dtype="<u2", header=()):
    return (
        np.array([*header, *[0] * (256 - len(header))] if header else [], "<i4").tobytes()
        + np.array(ids, dtype).tobytes()
    )


@pytest.mark.parametrize(
    ("dtype", "header"), [("<u2", ()), ("<u2", (20240520, 1, 3)), ("<u4", (20240801, 7, 3))]
)
def test_token_files(save, tmp_path, dtype, header):
    source = save("a.BIN", token_file([1, 256, 3], dtype, header))
    assert (
        ids_of(prepare(source, BYTES)) == ids_of(prepare(source, BYTES, out=tmp_path / "out")) == [1, 256, 3]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"abc", "not a run of 16-bit ids"),
        (b"", "not a run of 16-bit ids"),
        (token_file([1, 257]), "id 257, past the vocabulary"),
        (token_file([1, 2], header=(20240520, 1, 3)), "should hold 3 tokens"),
        (token_file(range(1, 99), "<u4"), "wider than 16 bits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_token_files(save, content, message):
    with pytest.raises(SlmError, match=message):
        prepare(save("a.bin", content), BYTES)


def test_a_folder_of_token_files(save, tmp_path):
    for name, ids in {
        "train_1": [0, 1],
        "train_2": [2],
        "train_3": [1, 1],
        "val": [2, 2],
        "tokens": [0],
    }.items():
        save(f"{name}.bin", token_file(ids))
    save("input.txt", "the text that they were made from")
    save("meta.pkl", pickle.dumps({"itos": dict(enumerate("abc"))}))
    source = Source(str(tmp_path))
    corpus = prepare(source, prepared_tokenizer(source))
    assert (ids_of(corpus), corpus.read(1, 4).tolist(), ids_of(corpus.held_out)) == (
        [0, 1, 2, 1, 1],
        [1, 2, 1],
        [2, 2],
    )
    with pytest.raises(SlmError, match=r"meta\.pkl"):
        prepare(source, BYTES)


def test_small_text_needs_no_heavy_library(save):
    heavy = "{'torch', 'datasets', 'pyarrow', 'huggingface_hub', 'jinja2', 'tiktoken', 'multiprocessing'}"
    code = f"import sys, atexit; atexit.register(lambda: print({heavy} & set(sys.modules)))"
    code += "; from slm_cli.cli.app import main; main()"
    command = [sys.executable, "-c", code, "prepare", str(save("a.txt", "light")), "--tokenizer=bytes"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("set()\n")
