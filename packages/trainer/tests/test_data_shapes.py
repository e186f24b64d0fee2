"""What each shape of record teaches, with byte tokens and no chat template."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from packages.trainer.tests.data_samples import chat, jsonl, prepared, seen
from stageloom.core import UsageError

SYSTEM = {"role": "system", "content": "S"}
ASKED = "User: Q\n\nAssistant:« A<|end|>»"
TWO_TURNS = f"{ASKED}\n\nUser: R\n\nAssistant:« B<|end|>»"
LAST_TURN = "User: Q\n\nAssistant: A<|end|>\n\nUser: R\n\nAssistant:« B<|end|>»"
HH = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: R\n\nAssistant:"


def sharegpt(*words):
    return [{"from": ("human", "gpt")[turn % 2], "value": each} for turn, each in enumerate(words)]


EXAMPLES = {
    "text": ({"text": "All of it"}, "A«ll of it<|end|>»"),
    "messages": ({"messages": [SYSTEM, *chat("Q", "A", "R", "B")]}, f"System: S\n\n{TWO_TURNS}"),
    "a last question": ({"messages": chat("Q", "A", "R")}, ASKED),
    "weight 0": ({"messages": [*chat("Q"), {**chat("", "A")[1], "weight": 0}, *chat("R", "B")]}, LAST_TURN),
    "parts": ({"messages": chat([{"type": "text", "text": "Q"}], "A")}, ASKED),
    "sharegpt": ({"system": "S", "conversations": sharegpt("Q", "A", "R", "B")}, f"System: S\n\n{TWO_TURNS}"),
    "completion": ({"prompt": "The sky is", "completion": " blue"}, "The sky is« blue<|end|>»"),
    "completion of messages": ({"prompt": chat("Q", "A", "R"), "completion": chat("", "B")[1:]}, LAST_TURN),
    "completion that opens with a tool": (
        {"prompt": chat("Q", "A"), "completion": [{"role": "tool", "content": "R"}, *chat("", "B")[1:]]},
        LAST_TURN.replace("User: R", "Tool: R"),
    ),
    "messages and a response": ({"messages": chat("Q", "A", "R"), "response": "B"}, LAST_TURN),
    "json answer": ({"prompt": "Q", "completion": '[{"value": 3}]'}, 'Q«[{"value": 3}]<|end|>»'),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A", "text": "ignored"}, ASKED),
    "alpaca input": ({"instruction": "Q", "input": "I", "output": 0}, "User: Q\n\nI\n\nAssistant:« 0<|end|>»"),
    "input after messages": (
        {"prompt": chat("Q"), "input": "I", "completion": "A"},
        "User: Q\n\nI\n\nAssistant:« A<|end|>»",
    ),
    "input within messages": ({"prompt": chat("Q"), "context": "Q", "completion": "A"}, ASKED),
    "alpaca history": (
        {"instruction": "R", "output": "B", "history": [["Q", "A"]]},
        LAST_TURN.replace(" A<|end|>", "« A<|end|>»"),
    ),
    "input and output": ({"Input": "Q", "OUTPUT": "A"}, ASKED),
    "orca": ({"system_prompt": "S", "question": "Q", "response": "A"}, f"System: S\n\n{ASKED}"),
    "chosen": ({"prompt": "Q", "chosen": "A", "rejected": None}, "Q«A<|end|>»"),
    "hh": ({"chosen": f"{HH} B", "rejected": f"{HH} C"}, f"{HH}« B<|end|>»"),
    "special string": ({"prompt": "Q", "completion": "<|end|>"}, "Q«<|end|><|end|>»"),
}


@pytest.mark.parametrize("shape", EXAMPLES)
def test_an_example(tmp_path, shape):
    record, expected = EXAMPLES[shape]
    assert seen(prepared(jsonl(tmp_path, [record]), "sft")) == [expected]


PAIRS = {
    "prompt": ({"prompt": "Q", "chosen": " B", "rejected": " C"}, "Q« B<|end|>»"),
    "orca": ({"system": "S", "question": "R", "chosen": "B", "rejected": "C"}, "System: S\n\n" + LAST_TURN[30:]),
    "hh": ({"chosen": f"{HH} B", "rejected": f"{HH} C"}, f"{HH}« B<|end|>»"),
    "hh with a marker in the answer": (
        {"chosen": f"{HH} B\n\nAssistant: x", "rejected": f"{HH} C\n\nAssistant: x"},
        f"{HH}« B\n\nAssistant: x<|end|>»",
    ),
    "hh answers that start alike": ({"chosen": f"{HH} It is B", "rejected": f"{HH} It is C"}, f"{HH}« It is B<|end|>»"),
    "whole texts": ({"chosen": "It is xB", "rejected": "It is xC"}, "It is« xB<|end|>»"),
    "whole conversations": (
        {"prompt": "Q", "chosen": chat("Q", "A", "R", "B"), "rejected": chat("Q", "A", "R", "C")},
        LAST_TURN,
    ),
    "messages": ({"prompt": chat("Q", "A", "R"), "chosen": chat("", "B")[1:], "rejected": "C"}, LAST_TURN),
    "sharegpt": (
        {"conversations": sharegpt("Q", "A", "R"), "chosen": sharegpt("", "B")[1], "rejected": sharegpt("", "C")[1]},
        LAST_TURN,
    ),
}


@pytest.mark.parametrize("kind", ["dpo", "simpo", "orm", "sft"])
@pytest.mark.parametrize("shape", PAIRS)
def test_a_pair(tmp_path, shape, kind):
    record, chosen = PAIRS[shape]
    expected = [chosen] if kind == "sft" else [chosen, chosen.replace("B", "C")]
    assert seen(prepared(jsonl(tmp_path, [record]), kind)) == expected


def test_columns_can_be_mapped(tmp_path):
    path = jsonl(tmp_path, [{"My Question": "Q", "reply": "A", "prompt": "P", "output": "O"}])
    data = prepared(path, "sft", columns={"prompt": "my_question", "completion": "reply"})
    assert seen(data) == [ASKED]
    assert list(data.lines)[1] == "1 record (My Question, reply): none truncated or dropped"
    assert seen(prepared(path, columns={"text": "reply"}, length=1)) == ["A«<|end|>»"]
    swapped = {"chosen": "rejected", "rejected": "chosen"}
    path = jsonl(tmp_path, [PAIRS["prompt"][0]])
    assert seen(prepared(path, "dpo", columns=swapped)) == ["Q« C<|end|>»", "Q« B<|end|>»"]


def test_a_column_that_lost_to_another_is_shown(tmp_path):
    data = prepared(jsonl(tmp_path, [{"id": 1, "prompt": "P", "instruction": "Q", "output": "A"}]), "sft")
    assert list(data.lines)[2].startswith("columns not used: instruction;")


@pytest.mark.parametrize("write", [json.dumps, str])
def test_messages_in_a_cell(tmp_path, write):
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "completion"], [write(chat("Q", "A", "R")), write(chat("", "B")[1:])]])
    assert seen(prepared(tmp_path / "a.csv", "sft")) == [LAST_TURN]


def test_a_table_of_several_shapes(tmp_path):
    columns = {
        "messages": [chat("Q", "A"), None, chat("Q", "A", "R")],
        "question": [None, "Q", None],
        "answer": [None, "A", "B"],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert seen(prepared(tmp_path / "a.parquet", "sft")) == [ASKED, ASKED, LAST_TURN]


@pytest.mark.parametrize(
    ("kind", "records", "message"),
    [
        ("pretrain", [{"messages": chat("Q", "A")}], "Set objective.kind to sft"),
        ("dpo", [{"prompt": "Q", "completion": "A"}], "needs chosen and rejected"),
        ("sft", [{"q": "Q", "a": "A"}], 'has "q", "a".*data.columns='),
        ("sft", [{"text": "Q", "answer": "A"}], "no prompt"),
        ("sft", [{"messages": [{"role": "critic", "content": "A"}]}], 'message 1 of "messages" has the role "critic"'),
        ("sft", [{"messages": chat([{"type": "image"}], "A")}], "a part that is not text"),
        ("sft", [{"messages": chat(*"QA" * 501)}], "the limit is 1,000"),
        ("sft", [{"messages": "[{'role': 'user', 'content': 'cut"}], "should be a list"),
        ("sft", [{"messages": [*chat("Q"), {**chat("", "A")[1], "weight": "0"}]}], 'has the weight "0"; use 1'),
        ("sft", [chat("Q", "A")], "a single message"),
        ("sft", [{"prompt": "Q", "completion": "A"}, {"text": "T"}], "line 2: this is plain text"),
    ],
)
def test_a_record_that_does_not_fit(tmp_path, kind, records, message):
    with pytest.raises(UsageError, match=message):
        prepared(jsonl(tmp_path, records), kind)


def test_a_mapped_column_must_exist(tmp_path):
    with pytest.raises(UsageError, match='names "reply", and the record has "prompt", "completion"'):
        prepared(jsonl(tmp_path, [{"prompt": "Q", "completion": "A"}]), "sft", columns={"completion": "reply"})


def test_an_optional_column_may_be_absent_from_some_records_or_turned_off(tmp_path):
    path = jsonl(tmp_path, [{"question": "Q", "answer": "A", **more} for more in ({}, {"rule": "S", "context": "C"})])
    assert seen(prepared(path, "sft", columns={"system": "rule", "input": "none"})) == [ASKED, f"System: S\n\n{ASKED}"]
    with pytest.raises(UsageError, match='names "rules", which no record'):
        prepared(path, "sft", columns={"system": "rules"})


def test_truncated_and_dropped_examples_are_counted(tmp_path):
    sides = [("abcd", "EFGH"), ("abcdefghij", "KL"), ("ab", "CDEFGHIJKL"), ("abcdefghij", "KLMNOPQRST"), ("a", " ")]
    path = jsonl(tmp_path, [{"prompt": prompt, "completion": answer} for prompt, answer in sides])
    data = prepared(path, "sft", length=8)
    assert seen(data) == ["abcd«EFGH<|end|>»", "efghij«KL<|end|>»", "ab«CDEFGHI»", "ghij«KLMNO»"]
    assert list(data.lines)[1] == "5 records (prompt, completion): 3 truncated, 1 dropped (no answer)"
    data = prepared(path, "sft", length=8, too_long="drop")
    assert seen(data) == ["abcd«EFGH<|end|>»"]
    assert list(data.lines)[1] == "5 records (prompt, completion): 1 dropped (no answer), 3 dropped (too long)"
    with pytest.raises(UsageError, match=r"nothing to train on.*Raise data\.sequence_length"):
        prepared(path, "sft", length=4, too_long="drop")


def test_a_truncated_pair_keeps_one_prompt_and_two_answers(tmp_path):
    sides = [("abcdefghij", "K", "LMN"), ("a", "B", "B"), ("a", "BCDEFGHIJK", "BCDEFGHIJL"), ("a", "B", "")]
    path = jsonl(tmp_path, [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in sides])
    data = prepared(path, "dpo", length=8)
    assert seen(data) == ["fghij«K<|end|>»", "fghij«LMN<|end|>»", "a«B<|end|>»", "a«<|end|>»"]
    assert list(data.lines)[1].endswith("1 truncated, 1 dropped (same answers), 1 dropped (same once truncated)")
    # A reward model reads the last token too, so it has room for one fewer.
    assert seen(prepared(path, "orm", length=8))[:2] == ["ghij«K<|end|>»", "ghij«LMN<|end|>»"]
