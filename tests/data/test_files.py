"""Which format a file is in, and its rows."""

import csv
import gzip
import json
import os
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.data import rows
from slm_cli.data.documents import open_reader
from slm_cli.data.json_rows import json_rows
from slm_cli.data.prepare import prepare
from slm_cli.data.rows import InputFile
from slm_cli.data.sources import Source
from slm_cli.decode.prompts import read_prompts
from slm_cli.errors import SlmError
from slm_cli.evaluate.questions import read_questions
from slm_cli.text.simple import Chars

JSONL = '{"id": 1, "text": "one"}\n{"id": 2, "text": "two"}\n'


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(
            gzip.compress(content.encode()) if name.endswith(".gz") else content.encode()
        )
        return tmp_path / name

    return save


def documents(path, **options):
    return list(open_reader(Source(str(path), **options)).read())


@pytest.mark.parametrize("name", ["a.txt", "shard.gz", "a.jsonl.001", "part-0", "A.DAT"])
@pytest.mark.parametrize(
    "content",
    [JSONL, "\ufeff\r\n" + JSONL, '[\n {"text": "one"},\n {"text": "two"}]', "id,text\r\n1,one\r\n2,two"],
)
def test_rows_under_a_vague_name_are_read_as_rows(save, name, content):
    assert documents(save(name, content)) == ["one", "two"]


def test_rows_under_a_vague_name_are_never_read_raw(save):
    with pytest.raises(SlmError, match="no field 'text', only 'body'"):
        documents(save("a.txt", '{"body": "one"}'))
    with pytest.raises(SlmError, match="line 1, is not valid JSON"):
        documents(save("a.txt", '{"text": "cut\n' + JSONL))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.log", JSONL),
        ("a.txt", '{"a": 1} is an object.'),
        ("a.txt", "[1] A footnote"),
        ("a.txt", "{{title}}"),
        ("a.txt", "question, answer\nand more"),
    ],
)
def test_text_that_resembles_rows_stays_text(save, name, content):
    assert InputFile(save(name, content)).format == "text" and documents(save(name, content)) == [content]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Open', "b", "c", 'closed"', "e"],
        ['"To be," he said.', "b"],
        ['"Quoted"', "b"],
        ['"a, b"', 'a 5" nail'],
        ['"never closed', "b"],
    ],
)
@pytest.mark.parametrize("row", ["1\t{}\n", "{}\t1\n"])
def test_bare_quotes_in_a_tsv_are_text(save, texts, row):
    assert documents(save("a.tsv", "".join(map(row.format, ["text", *texts])))) == texts


@given(
    st.lists(st.text('ab" \n', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([("text",), ("id", "text"), ("id", "text", "score")]),
)
def test_a_tsv_written_with_quoting_reads_back(tmp_path_factory, texts, quoting, columns):
    path = tmp_path_factory.mktemp("tsv") / "a.tsv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, restval="1", delimiter="\t", quoting=quoting)
        writer.writeheader()
        writer.writerows({"text": text} for text in texts)
    assert documents(path) == texts


values = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.lists(st.dictionaries(st.text(max_size=3), values | st.lists(values), max_size=3)),
    st.integers(1, 30),
    st.sampled_from([None, 2]),
)
def test_a_json_array_reads_the_same_in_blocks_of_any_size(tmp_path_factory, items, block, indent):
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(json.dumps(items, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_BLOCK_CHARS", block)
        assert list(json_rows(InputFile(path))) == list(enumerate(items, 1))


def test_a_json_array_is_read_in_bounded_memory(save):
    path = save("a.json", json.dumps([{"text": "x" * 10_000}] * 2_000))
    tracemalloc.start()
    count = sum(1 for _ in json_rows(InputFile(path)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2_000 and peak < path.stat().st_size / 5


def test_indented_objects_and_a_cut_array(save):
    assert documents(save("a.json", "\n".join(json.dumps({"text": t}, indent=1) for t in "ab"))) == ["a", "b"]
    with pytest.raises(SlmError, match="line 2, is not valid JSON"):
        documents(save("a.json", '[{"text": "a"},\n{"text": "b"}\n'))


@pytest.mark.parametrize(
    ("settings", "version", "expected"),
    [
        ({"eos_id": 3}, 2, "a.b"),
        ({"bos_id": 2, "eos_id": 3}, 2, "^a.^b"),
        ({"bos_id": 2, "eos_id": 3, "stop_ids": (2, 3)}, 2, "^a^b"),
        ({"bos_id": 2, "eos_id": 3}, 1, "a.b"),
    ],
)
def test_documents_are_framed_as_the_model_expects(save, settings, version, expected):
    tokenizer = Chars.of("ab^.").with_settings(**settings)
    path = save("a.txt", "a<|endoftext|>b")
    corpus = prepare(Source(str(path), version=version), tokenizer, out=path.with_name("out"))
    assert tokenizer.decode(corpus.read(0, len(corpus))) == expected and corpus.counts["documents"] == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'id,Prompt\n1,one\n,\n2,"two\n\nthree "\n'),
        ("p.txt", 'id\tprompt\n1\tone\n2\t"two\n\nthree "\n'),
        ("p.json", '[{"question": "one", "answer": "1"}, {"instruction": "two", "input": "three "}]'),
    ],
)
def test_prompts_are_read_from_rows(save, name, content):
    assert read_prompts(save(name, content)) == ["one", "two\n\nthree "]


def test_a_prompt_may_be_json(save):
    assert read_prompts(save("p.txt", '{"name": \n{"age": 1}\n')) == ['{"name": ', '{"age": 1}']


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.csv", "one\ntwo\n", "no column 'prompt'.*\\.txt file"),
        ("p.jsonl", '{"system": "s", "prompt": "one"}', 'line 1: "system" needs a chat template'),
        ("p.txt", '{"messages": [{"role": "user", "content": "one"}]}', '"messages" needs a chat template'),
    ],
)
def test_prompts_that_would_be_misread_are_refused(save, name, content, cause):
    with pytest.raises(SlmError, match=cause):
        read_prompts(save(name, content))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no named pipes in its file system")
def test_prompts_may_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=['{"prompt": "one"}'], daemon=True).start()
    assert read_prompts(pipe) == ["one"]


def test_a_question_follows_its_context_in_any_format(save):
    table = 'Context,Question,Choices,Answer\nIt rains.,Wet?,"[""no"", ""yes""]",1\n'
    assert read_questions(save("q.csv", table))[0][:3] == ("It rains.\nWet?", ["no", "yes"], 1)


def test_a_long_cell_is_read_without_changing_the_limit_of_the_csv_module(save):
    limit = csv.field_size_limit()
    (prompt,) = read_prompts(save("p.csv", "prompt\n" + "x" * (limit + 1)))
    assert len(prompt) == limit + 1 and csv.field_size_limit() == limit
