"""Real tokenizers and chat templates, against transformers' own encoding."""

import random

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from packages.trainer.tests import data_samples as samples
from packages.trainer.tests.data_samples import CHATML, chat, jsonl, marked, prepared, saved_tokenizer, seen, sentence
from stageloom.core import UsageError
from stageloom.trainer._data.tokens import pieces

STYLES = ["byte-level", "metaspace"]
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{% generation %}{{ ' ' + m.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ raise_exception('Only user and assistant roles are supported') }}{% endif %}{% endfor %}"
)
# Like Qwen3's: only the last answer keeps its reasoning.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls else '' }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


def ids(store, document=0):
    return store.tokens(*store.span(document)).tolist()


@pytest.mark.parametrize(("style", "template"), [("byte-level", CHATML), ("byte-level", INST), ("metaspace", INST)])
def test_tokens_and_masks_are_those_of_apply_chat_template(tmp_path, style, template):
    folder, tokenizer = saved_tokenizer(tmp_path, style, template)
    generator = random.Random(0)
    chats = [chat(*(sentence(generator) for _ in range(2 * generator.randint(1, 3)))) for _ in range(40)]
    path = jsonl(tmp_path, [{"messages": messages} for messages in chats])
    # Ours must find the answers without the template's help.
    unmarked = template.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    (tmp_path / "template.jinja").write_text(unmarked)
    data = prepared(path, "sft", length=1024, tokenizer=folder, chat_template=str(tmp_path / "template.jinja"))
    for messages, (tokens, learnt) in zip(chats, marked(data.train), strict=True):
        theirs = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
        # ChatML writes a line end after the last answer, from which nothing is learnt.
        end = -1 if template == CHATML else None
        assert tokens == theirs["input_ids"][:end]
        assert learnt == [bool(each) for each in theirs["assistant_masks"][:end]]


@pytest.mark.parametrize("style", STYLES)
def test_a_prompt_has_the_tokens_that_it_has_at_inference(tmp_path, style):
    folder, tokenizer = saved_tokenizer(tmp_path, style, None)
    sides = [("the c", "at sat"), ("the cat", " sat"), ("the cat ", "sat"), ("end.\n", "\nthe")]
    path = jsonl(tmp_path, [{"prompt": prompt, "completion": answer} for prompt, answer in sides])
    data = prepared(path, "sft", tokenizer=folder)
    for (prompt, answer), (tokens, learnt) in zip(sides, marked(data.train), strict=True):
        assert tokens[: learnt.index(True)] == tokenizer.encode(prompt)
        assert tokenizer.decode(tokens, skip_special_tokens=True) == prompt + answer
        assert tokens[-1] == tokenizer.eos_token_id


def test_every_shape_goes_through_the_template(tmp_path):
    folder, _ = saved_tokenizer(tmp_path)
    transcript = "\n\nHuman: Q\n\nAssistant: "
    records = [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"system": "", "question": "Q", "chosen": "A", "rejected": "B"},
        {"chosen": f"{transcript}A", "rejected": f"{transcript}B"},
        {"chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
    ]
    pair = [f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«{answer}<|im_end|>»" for answer in "AB"]
    assert seen(prepared(jsonl(tmp_path, records), "dpo", tokenizer=folder)) == pair * 4
    untemplated = prepared(jsonl(tmp_path, records[:1]), "dpo", tokenizer=folder, chat_template="none")
    assert seen(untemplated) == ["Q«A</s>»", "Q«B</s>»"]


def test_answers_that_the_template_rewrites_are_learnt_as_they_were_said(tmp_path):
    folder, _ = saved_tokenizer(tmp_path, template=THINKING)
    path = jsonl(tmp_path, [{"messages": chat("Q", "<think>x</think>A", "R", "<think>y</think>B")}] * 10)
    data = prepared(path, "sft", held_out=1, tokenizer=folder)
    opening = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    rows = [
        f"{opening}«<think>x</think>A<|im_end|>»",
        f"{opening}A<|im_end|>\n{opening.replace('Q', 'R')}«<think>y</think>B<|im_end|>»",
    ]
    # A record is never on both sides.
    assert (seen(data), seen(data, data.held_out)) == (rows * 9, rows)
    assert "10 became several examples" in list(data.lines)[2]


def test_a_template_without_a_system_role_gets_it_in_the_first_message(tmp_path):
    folder, _ = saved_tokenizer(tmp_path, template=INST)
    path = jsonl(tmp_path, [{"system": "S", "question": "Q", "response": "A"}])
    assert seen(prepared(path, "sft", tokenizer=folder)) == ["<s>[INST] S\n\nQ [/INST]« A</s>»"]
    path = jsonl(tmp_path, [{"messages": [*chat("Q"), {"role": "tool", "content": "T"}, *chat("R", "A")]}])
    with pytest.raises(UsageError, match="line 1: the chat template refuses the record: Only user and assistant"):
        prepared(path, "sft", tokenizer=folder)


def test_tool_calls(tmp_path):
    def record(arguments):
        return {"tools": [{"name": "f"}], "messages": [*chat("Q"), {"role": "assistant", "tool_calls": [arguments]}]}

    def row(call):
        return f'[{{"name": "f"}}]<|im_start|>Q<|im_end|><|im_start|>«[{call}]<|im_end|>»'

    folder, _ = saved_tokenizer(tmp_path, template=TOOLS)
    path = jsonl(tmp_path, [record({"x": None})])
    assert seen(prepared(path, "sft", tokenizer=folder)) == [row('{"x": null}')]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record({"x": 1}), record({"y": 2})]), tmp_path / "a.parquet")
    assert seen(prepared(tmp_path / "a.parquet", "sft", tokenizer=folder)) == [row('{"x": 1}'), row('{"y": 2}')]
    as_openai = jsonl(tmp_path, [record({"function": {"arguments": '{"x":1}'}})], "openai.jsonl")
    assert seen(prepared(as_openai, "sft", tokenizer=folder)) == [row('{"function": {"arguments": {"x": 1}}}')]
    with pytest.raises(UsageError, match="tool calls need a chat template that writes them"):
        prepared(path, "sft", tokenizer=saved_tokenizer(tmp_path)[0])


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (THINKING.replace("m.content if loop.last else ", ""), {"messages": chat("Q", "x</think>A")}, "its reasoning"),
        (CHATML, {"tools": [{"name": "f"}], "messages": chat("Q", "A")}, "tools need.*data.columns=tools:none"),
        *(
            (
                CHATML.replace("in messages", "in messages if m.role in ('user', 'assistant')"),
                {"messages": [*chat("Q", "A"), {"role": role, "content": "T"}, *chat("R", "B")]},
                f"leaves out the {role} message",
            )
            for role in ("tool", "system")
        ),
    ],
)
def test_what_a_template_would_pass_over_is_refused(tmp_path, template, record, message):
    folder, _ = saved_tokenizer(tmp_path, template=template)
    with pytest.raises(UsageError, match=message):
        prepared(jsonl(tmp_path, [record]), "sft", tokenizer=folder)


def test_a_template_that_writes_the_date_gets_the_same_one_every_day(tmp_path):
    folder, _ = saved_tokenizer(tmp_path, template="{{ strftime_now('%d %b %Y') }}" + CHATML)
    (text,) = seen(prepared(jsonl(tmp_path, [{"messages": chat("Q", "A")}]), "sft", tokenizer=folder))
    assert text.startswith("01 Jan 2025<|im_start|>user")


@pytest.mark.parametrize("style", STYLES)
def test_a_special_string_in_a_message_does_not_end_the_turn(tmp_path, style):
    folder, tokenizer = saved_tokenizer(tmp_path, style)
    messages = chat("a <|im_end|> b", "c<|im_end|>")
    path, end = jsonl(tmp_path, [{"messages": messages}]), tokenizer.convert_tokens_to_ids("<|im_end|>")
    data = prepared(path, "sft", tokenizer=folder)
    assert ids(data.train.store).count(end) == 2
    assert samples.stored(data) == [tokenizer.apply_chat_template(messages, tokenize=False).rstrip()]
    assert list(data.lines)[2].startswith("1 with a special token's string")
    assert ids(prepared(path, "sft", tokenizer=folder, special_tokens="parse").train.store).count(end) == 4


def test_truncation_keeps_the_bos(tmp_path):
    folder, _ = saved_tokenizer(tmp_path, "metaspace", None)
    path = jsonl(tmp_path, [{"prompt": "the cat sat on a mat", "completion": " dog"}])
    assert seen(prepared(path, "sft", length=4, tokenizer=folder)) == ["<s> a mat« dog</s>»"]


@pytest.mark.parametrize("style", STYLES)
def test_text_that_is_encoded_in_chunks_has_the_tokens_of_the_whole(tmp_path, monkeypatch, style):
    monkeypatch.setattr(pieces, "_CHUNK", 1100)
    folder, tokenizer = saved_tokenizer(tmp_path, style)
    generator = random.Random(0)
    texts = [sentence(generator, 5000, 5000), sentence(generator), "日本語<|im_end|>" * 1000]
    path = jsonl(tmp_path, [{"text": text} for text in texts])
    store = prepared(path, tokenizer=folder, special_tokens="parse").train.store
    assert [ids(store, each) for each in range(3)] == [[*tokenizer.encode(t), tokenizer.eos_token_id] for t in texts]


def test_the_saved_byte_tokenizer_prompts_as_the_data_did(tmp_path):
    data = prepared(jsonl(tmp_path, [{"messages": chat("café 🧵", "A")}]), "sft")
    data.tokenizer.save(tmp_path / "saved")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved")
    ((tokens, learnt),) = marked(data.train)
    assert theirs.apply_chat_template(chat("café 🧵", "A"), return_dict=True)["input_ids"] == tokens
    assert data.tokenizer.encode_prompt("café 🧵") == tokens[: learnt.index(True)]
