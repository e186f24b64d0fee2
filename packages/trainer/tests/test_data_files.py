"""Every format gives the same records, however it was saved, and a bad one is named with its line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import sys
import tracemalloc

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from packages.trainer.tests.data_samples import jsonl, prepared, stored
from stageloom.core import UsageError
from stageloom.trainer import _text

TEXT = "Naïve café, 日本語 and 🧵.\n\n  An indented line.\n" * 20 + "The end."
TEXTS = ["plain", 'a, b; c\t"d" | e', "two\nlines, café \u2028 日本語", " spaced ", '"Quoted" first', '\t"x', "007"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text"), **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *map(dict.values, ROWS)])
    return file.getvalue()


def arrow(write):
    sink = pyarrow.BufferOutputStream()
    write(pyarrow.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return prepared(tmp_path / name, length=1, **options)


def texts(data):
    return [text.removesuffix("<|end|>") for text in stored(data)]


@pytest.fixture
def small_reads(monkeypatch):
    """So that characters, line ends and records straddle them."""
    monkeypatch.setattr("stageloom.core._text._CHUNK", 7)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_does_not_depend_on_how_it_was_saved(tmp_path, small_reads, encoding, newline):
    content = f"\n{TEXT}\n\n".replace("\n", newline).encode(encoding)
    assert stored(read(tmp_path, "a.txt", content)) == [TEXT]


SAVED = {
    "a.jsonl": LINES,
    "windows.jsonl": ("\n" + LINES.replace("\n", "\n \n")).replace("\n", "\r\n").encode("utf-8-sig"),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "pretty.JSON": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "unnamed": LINES,
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv": table(),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.tsv": table("\t").encode("utf-16"),
    "semicolons.csv": table(";", ("ID", " Text ")).replace("\n", "\r\n").encode("utf-8-sig"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "titled.csv": f"Text\n\n{table()},\n\n",
    "exported.csv": f"Exported,today\n\n{table()}",
    "a.parquet": arrow(lambda rows, sink: pyarrow.parquet.write_table(rows, sink, row_group_size=2)),
    "a.arrow": arrow(pyarrow.feather.write_feather),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_records(tmp_path, small_reads, name):
    assert texts(read(tmp_path, name, SAVED[name])) == TEXTS


@pytest.mark.parametrize("delimiter", [",", "\t", ";", "|"])
def test_what_the_csv_module_writes_is_read_back(tmp_path, delimiter):
    generator, file = random.Random(0), io.StringIO()
    cells = [["".join(generator.choices('ab",;|\t\n ', k=5)) + "x" * side for side in (1, 0)] for _ in range(500)]
    csv.writer(file, delimiter=delimiter).writerows([["text", "note"], *cells])
    assert texts(read(tmp_path, "a.csv", file.getvalue())) == [row[0] for row in cells]


def test_a_tsv_that_was_written_without_quoting_keeps_its_quotes(tmp_path):
    assert texts(read(tmp_path, "a.tsv", 'id\ttext\n1\t"Go," he said.\n2\t5" nail\n')) == ['"Go," he said.', '5" nail']


def test_a_lone_column_is_not_divided(tmp_path):
    assert texts(read(tmp_path, "a.csv", 'text\nHello, world\n"a; b\nc"\n')) == ["Hello, world", "a; b\nc"]


GOOD = '{"text": "good"}\n'
BAD_RECORDS = [
    ("a.jsonl", GOOD + '\n{"text": "cut\n' + GOOD, "line 3: not valid JSON"),
    ("a.jsonl", GOOD + '{"body": "x"}\n' + GOOD, 'line 2: the record has "body"'),
    ("a.jsonl", GOOD + '{"text": null}\n' + GOOD, 'line 2: "text" is null'),
    ("a.jsonl", GOOD + '{"text": "a", "text": "b"}\n' + GOOD, 'line 2: the record has the key "text" twice'),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}\n' + GOOD, "line 2: .* half of a character"),
    ("a.jsonl", GOOD + "[" * 100_000 + "\n" + GOOD, "line 2: .* nested too deeply"),
    ("a.jsonl", GOOD + '{"role": "user", "content": "Hi"}\n' + GOOD, "line 2: the record is a single message"),
    ("a.json", '[\n{"text": "good"},\n{"text":\n[1]},\n{"text": "good"}]', 'line 3: "text" is a list'),
    ("a.csv", 'id,text\n"1\n",good\n2,a, b\n3,good\n', "line 4: the row has 3 cells and the header 2"),
    ("a.csv", "text,label\ngood,a\ngood,b\n2 rows in all\n", "line 4: the row has 1 cell and the header 2"),
    ("a.csv", 'id,text\n1,good\n2,"a" b\n3,good\n', "line 3: a quoted cell does not end"),
    (
        "a.parquet",
        arrow(lambda _, sink: pyarrow.parquet.write_table(pyarrow.table({"text": ["good", None, "good"]}), sink)),
        'record 2: "text" is null',
    ),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_RECORDS, ids=[each[2] for each in BAD_RECORDS])
def test_a_bad_record_is_named_and_skipped_only_on_request(tmp_path, name, content, message):
    where = f"{re.escape(str(tmp_path / name))}, {message}"
    data = read(tmp_path, name, content, skip_bad_records=True)
    assert texts(data) == ["good", "good"]
    assert list(data.lines)[1] == "3 records (text): 1 skipped as bad"
    assert re.match(f"skipped {where}", list(data.lines)[2])
    with pytest.raises(UsageError, match=f"{where}.*data.skip_bad_records=true"):
        read(tmp_path, name, content)


BAD_FILES = [
    ("a.txt", b"", "is empty"),
    ("a.txt", "one\ntwo\ncafé au lait".encode("cp1252"), "line 3 has the byte 0xe9"),
    ("a.txt", b"text\n" * 99 + b"\0", "line 100 has the byte 0x00"),
    ("a.jsonl", (GOOD + '{"text": "é"}\n' + GOOD).encode("cp1252"), "line 2 has the byte 0xe9"),
    ("a.xlsx", b"PK\x03\x04\x14\0", "a workbook"),
    ("a.jsonl.txt", LINES, "data.format=json"),
    ("a.txt", table("\t").encode("utf-16"), "data.format=tsv"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
    ("a.jsonl.zst", SAVED["a.jsonl.zst"][:-20], "cannot be read"),
    ("a.parquet", SAVED["a.parquet"][:-20], "cannot be read as Parquet"),
    ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 4: .* cut short"),
    ("a.json", '[\n{"text": "a"},\n{"text": b},\n' + '{"text": "c"},' * 9, "line 3: not valid JSON"),
    ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: a quote that opens a cell is not closed"),
    ("a.csv", "text,Text\na,b\n", "two columns are called"),
    ("a.csv", "type,body\ntext,Hello\ntext,Goodbye\n", 'no column whose .* Line 1 has "type", "body"'),
    ("a.csv", "id,text\n", "is empty"),
    ("a.csv", "```csv\ntext\na\n```\n", "code fence"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[each[2] for each in BAD_FILES])
def test_a_bad_file_is_refused_even_when_skipping(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(tmp_path, name, content, skip_bad_records=True)


def test_a_stated_format_beats_the_name(tmp_path):
    assert texts(read(tmp_path, "a.txt", LINES, format="jsonl")) == TEXTS
    assert texts(read(tmp_path, "a.txt", LINES, format="text")) == [LINES.rstrip()]


def test_a_record_past_the_limit_is_refused(tmp_path, small_reads, monkeypatch):
    monkeypatch.setattr("stageloom.trainer._data.records.record.MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(UsageError, match="line 2: the record is longer than the limit of 100"):
        prepared(jsonl(tmp_path, [{"text": "a"}, {"text": "b" * 200}]))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_the_file_is_never_held_whole(tmp_path, name):
    words, count = "0123456789 abcde" * 1024, 1536
    start, record, end = {
        "a.txt": ("", f"{words}\n", ""),
        "a.jsonl": ("", f'{{"text": "{words}"}}\n', ""),
        "a.json": ("[", f'{{"text": "{words}"}},', '"end"]'),
        "a.csv": ("text\n", f"{words}\n", ""),
    }[name]
    (tmp_path / name).write_text(start + record * count + end)
    tracemalloc.start()
    try:
        assert len(prepared(tmp_path / name).train.store) >= len(words) * count
        assert tracemalloc.get_traced_memory()[1] < len(words) * count / 2
    finally:
        tracemalloc.stop()


def test_control_characters_are_shown_and_not_obeyed():
    assert _text.printable("a\x1b[2J\r\x9b\u202e\tb\né") == "a\\x1b[2J\\r\\x9b\\u202e\tb\né"


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("data.parquet", lambda: arrow(pyarrow.parquet.write_table), "Parquet"),
        ("data.jsonl.zst", lambda: pyarrow.compress(LINES.encode(), "zstd", asbytes=True), "Zstandard"),
    ],
)
def test_without_pyarrow_a_file_that_needs_it_says_so(tmp_path, monkeypatch, name, content, kind):
    content = content()
    monkeypatch.setenv("STAGELOOM_CACHE", str(tmp_path))  # Another test has cached the same bytes.
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=f"{name} is in the {kind} format, which needs pyarrow. `pip install pyarrow`"):
        read(tmp_path, name, content)
    assert read(tmp_path, "data.jsonl.gz", gzip.compress(LINES.encode()))
