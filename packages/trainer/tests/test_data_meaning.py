"""Whatever a record says about what is learnt, in the forms of other trainers, is obeyed or refused."""

import json

import pytest

from packages.trainer.tests import model_samples
from packages.trainer.tests.data_samples import chat, configured, jsonl, marked, prepared, saved_tokenizer, seen, stored
from stageloom.core import UsageError
from stageloom.trainer._data.tokens.pretrained import check_loads_beside
from stageloom.trainer._train.parts import load_tokenizer, prepare_tokens

TOOLS = (
    "{{ style or '' }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}>"
    "{{ m.reasoning_content + '|' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ 'assistant>' if add_generation_prompt }}"
)
SCHEMA, CALL = {"name": "add", "parameters": {}}, {"name": "add", "arguments": {"to": 2}}
ASK = {"role": "user", "content": "Q"}


def answer(content="", **more):
    return {"role": "assistant", "content": content, **more}


def shown(tmp_path, *records, template=TOOLS, kind="sft", **options):
    (tmp_path / "chat.jinja").write_text(template)
    data = prepared(jsonl(tmp_path, records), kind, chat_template=str(tmp_path / "chat.jinja"), **options)
    return [text.replace("<|end|>", "$") for text in seen(data)]


def text(words, **marks):
    return {"type": "text", "text": words, **marks}


def span(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (answer([text("no ", train=False), text("yes")]), "no «yes$»"),
        (answer([text("yes", weight=1), text(" no", weight=0)]), "«yes» no«$»"),
        (answer("no yes no", train_detail=[span(0, 2, False), span(3, 5, True)]), "no «yes» no«$»"),
        (answer([{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "yes"}]), "«hm|yes$»"),
        (answer("yes", thinking="hm"), "«hm|yes$»"),
        (answer(None, refusal="Sorry"), "«Sorry$»"),
    ],
)
def test_the_parts_of_an_answer(tmp_path, message, expected):
    assert shown(tmp_path, {"messages": [ASK, message]}) == [f"user>Q$assistant>{expected}"]


@pytest.mark.parametrize("key", ["weight", "train", "training", "loss", "loss_weight", "loss_mask", "Loss_Scale"])
def test_an_answer_that_is_switched_off_is_read(tmp_path, key):
    record = {"messages": [ASK, answer("no", **{key: 0}), ASK, answer("yes", **{key: True})]}
    assert shown(tmp_path, record) == ["user>Q$assistant>no$user>Q$assistant>«yes$»"]


def test_every_form_of_a_call_is_rendered_as_transformers_renders_the_present_one(tmp_path):
    _, theirs = saved_tokenizer(tmp_path)
    calls = [{"type": "function", "function": CALL}] * 2
    present = [ASK, answer(tool_calls=calls), {"role": "tool", "content": "4"}, answer("A")]
    tools = [{"type": "function", "function": SCHEMA}]
    expected = theirs.apply_chat_template(present, tools=tools, chat_template=TOOLS, tokenize=False, style="S")
    turns = [("human", "Q"), ("function_call", json.dumps([CALL] * 2)), ("observation", "4"), ("gpt", "A")]
    older = {**CALL, "arguments": json.dumps(CALL["arguments"])}
    apart = [{"role": "tool_call", "content": json.dumps(CALL)}] * 2
    records = [
        {"conversations": [{"from": who, "value": what} for who, what in turns], "tools": json.dumps([SCHEMA])},
        {
            "messages": [ASK, answer(None, function_call=older, tool_calls=calls[:1]), *present[2:]],
            "functions": [SCHEMA],
        },
        {"messages": [ASK, *apart, {"role": "tool_response", "content": "4"}, answer("A")], "tools": tools},
    ]
    found = shown(tmp_path, *({**each, "chat_template_kwargs": {"style": "S"}} for each in records))
    assert {each.replace("«", "").replace("»", "") for each in found} == {expected.replace("</s>", "$")}
    assert all(f"«{json.dumps(CALL) * 2}$»" in each for each in found)


def test_a_tokenizers_template_for_tools_is_used_with_tools(tmp_path):
    folder, theirs = saved_tokenizer(tmp_path, template={"default": "D" + TOOLS, "tool_use": "T" + TOOLS})
    records = [{"messages": chat("Q", "A")}, {"messages": chat("Q", "A"), "tools": [SCHEMA]}]
    expected = [theirs.apply_chat_template(each["messages"], each.get("tools"), tokenize=False) for each in records]
    assert stored(prepared(jsonl(tmp_path, records), "sft", tokenizer=folder)) == expected


def test_other_trainers_files(tmp_path):
    segments = [{"label": False, "text": "Q"}, {"label": True, "text": "A<|end|>"}, {"label": False, "text": "?"}]
    records = [
        {"segments": segments},
        {"input_ids": [81, 65, 255, 0], "labels": [-100, 65, 255, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [81, 65, 255], "completion_mask": [0, 1, 1]},
        {"prompt": "Q", "completion": "bad", "label": False},
        {"messages": chat("Q", "bad"), "kto_tag": "False"},
        {"messages": chat("Q", "bad"), "weight": 0},
        {"instruction": "Q", "output": "B", "history": [["P", "A"]], "label": True},
    ]
    assert shown(tmp_path, *records) == ["Q«A$»"] * 3 + ["user>P$assistant>«A$»user>Q$assistant>«B$»"]
    pair = {"input": {"messages": [ASK]}, "preferred_output": [answer("A")], "non_preferred_output": [answer("B")]}
    assert shown(tmp_path, pair, kind="dpo") == [f"user>Q$assistant>«{each}$»" for each in "AB"]


SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ([SYSTEM], chat("Q", "A")),
        ([SYSTEM, ASK], chat("Q", "A")),
        ([SYSTEM, ASK], [SYSTEM, *chat("Q", "A")]),
        ([ASK], [SYSTEM, *chat("Q", "A")]),
    ],
)
def test_each_message_of_a_prompt_is_read_once(tmp_path, prompt, completion):
    assert shown(tmp_path, {"prompt": prompt, "completion": completion}) == ["system>S$user>Q$assistant>«A$»"]
    pair = {"prompt": prompt, "chosen": completion, "rejected": [*completion[:-1], answer("B")]}
    assert shown(tmp_path, pair, kind="dpo") == [f"system>S$user>Q$assistant>«{each}$»" for each in "AB"]


def test_a_column_is_not_hidden_by_another_name_for_its_field(tmp_path):
    records = [
        {"prompt": "", "instruction": "Q", "output": "A"},
        {"messages": None, "conversations": chat("Q", "A")},
        {"messages": chat("Q", "bad"), "weight": None, "sample_weight": 0},
        {"messages": chat("Q", "bad"), "label": "maths", "kto_tag": False},
    ]
    assert shown(tmp_path, *records) == ["user>Q$assistant>«A$»"] * 2


@pytest.mark.parametrize(
    "packing", [{"seq_lengths": [3, 3]}, {"position_ids": [0, 1, 2] * 2}, {"attention_mask": [1, 1, 1, 2, 2, 2]}]
)
def test_documents_that_were_packed_stay_apart(tmp_path, packing):
    record = {"input_ids": [*b"QA\xffRB\xff"], "loss_mask": [0, 1, 1] * 2, **packing}
    assert shown(tmp_path, record) == ["Q«A$»", "R«B$»"]


def test_segments_say_what_is_learnt_of_the_text_beside_them(tmp_path):
    segments = [{"label": False, "text": "QQ"}, {"label": True, "text": "A"}]
    assert shown(tmp_path, {"text": "QQA", "segments": segments}) == ["QQ«A$»"]


def test_the_words_beside_a_written_call_are_learnt(tmp_path):
    call = {"role": "function_call", "content": f"Adding.\n<tool_call>{json.dumps(CALL)}</tool_call>"}
    assert shown(tmp_path, {"messages": [ASK, call]}) == [f"user>Q$assistant>«Adding.{json.dumps(CALL)}$»"]


def test_a_template_that_always_opens_an_answer_still_stops_at_the_end_of_the_turn(tmp_path):
    template = "{% for m in messages %}<s>{{ m.role }}</s>{{ m.content }}<|im_end|>{% endfor %}<s>assistant</s>\n"
    folder, theirs = saved_tokenizer(tmp_path, template=template)
    data = prepared(jsonl(tmp_path, [{"messages": chat("Q", "A")}]), "sft", tokenizer=folder)
    assert seen(data) == ["<s>user</s>Q<|im_end|><s>assistant</s>«A<|im_end|>»"]
    assert data.tokenizer.end_ids == (theirs.convert_tokens_to_ids("<|im_end|>"),)


@pytest.mark.parametrize(
    "record",
    [
        {"segments": [{"label": False, "text": "Q"}, {"label": True, "text": "A<|im_end|>\n"}]},
        {"messages": [ASK, answer([text("no ", train=False), text("yes")])]},
    ],
)
def test_generation_stops_at_the_token_that_ends_a_turn_and_no_other(tmp_path, record):
    template = "{% for m in messages %}{{ '<s>' if m.role == 'assistant' }}{{ m.content }}<|im_end|>{% endfor %}"
    folder, theirs = saved_tokenizer(tmp_path, template=template)
    data = prepared(jsonl(tmp_path, [record]), "sft", tokenizer=folder)
    assert theirs.convert_ids_to_tokens(data.tokenizer.end_ids) == ["<|im_end|>"]


def test_what_a_template_only_mentions_is_not_taken_as_written(tmp_path):
    template = (
        "{# No tools, and no developer #}{{ (messages | selectattr('role', 'eq', 'system') | list)[-1].content }}:"
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    developer = {**SYSTEM, "role": "developer"}
    assert shown(tmp_path, {"messages": [developer, *chat("Q", "A")]}, template=template) == ["S:Q$«A$»"]
    with pytest.raises(UsageError, match="tools need a chat template that writes them"):
        shown(tmp_path, {"messages": [SYSTEM, *chat("Q", "A")], "tools": [SCHEMA]}, template=template)
    with pytest.raises(UsageError, match="leaves out the system message"):
        shown(tmp_path, {"messages": [SYSTEM, SYSTEM, *chat("Q", "A")]}, template=template)


PLAIN = "{% for m in messages %}{{ m.tool_calls[0] if m.tool_calls else m.content }}{{ eos_token }}{% endfor %}"


@pytest.mark.parametrize(
    ("record", "says"),
    [
        ({"messages": [{**ASK, "train": True}, answer("A")]}, "only the assistant's"),
        ({"messages": [ASK, answer([text("A", weight=0.5)])]}, "the weight 0.5"),
        ({"messages": [ASK, answer("A", train_detail=[span(3, 4, True)])]}, "train_detail"),
        ({"messages": [ASK, answer("A", reasoning_content="hm")]}, "its reasoning"),
        ({"messages": [ASK, answer("Calling", tool_calls=[CALL])]}, "the words beside a tool call"),
        ({"messages": [ASK, answer(tool_calls=[CALL, CALL])]}, "one of the answer's tool calls"),
        ({"messages": [{**ASK, "content": [{"type": "image", "text": ""}]}, answer("A")]}, "not text"),
        ({"messages": chat("<image>Q", "A"), "images": ["cat.png"]}, "media:none"),
        ({"messages": chat("<video>Q", "A"), "images": [], "videos": ["cat.mp4"]}, "media:none"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 7]}, "position_ids:none"),
        ({"messages": chat("Q", "A"), "label": 0}, "label:none"),
        ({"messages": chat("Q", "A"), "sample_weight": 2}, "weight:none"),
        ({"chosen": chat("Q", "A"), "rejected": chat("Q", "B"), "margin": 0.5}, "margin:none"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "the token in the same place"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(tmp_path, record, says):
    with pytest.raises(UsageError, match=f"line 1: .*{says}"):
        shown(tmp_path, record, template=PLAIN, kind="orm" if "margin" in record else "sft")


def test_each_answer_learns_a_stop_after_the_prompt_of_inference(tmp_path):
    template = "{% for m in messages %}<t>{{ m.content }}</t>{% endfor %}{{ '<t>' if add_generation_prompt }}"
    found = shown(tmp_path, {"messages": chat("Q", "A", "R", "B")}, template=template)
    assert found == ["<t>Q</t><t>«A</t>$»", "<t>Q</t><t>A</t><t>R</t><t>«B</t>$»"]


def test_a_call_is_learnt_where_the_template_moves_the_system_message(tmp_path):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% elif m.tool_calls %}{{ m.tool_calls[0].name }}{{ eos_token }}"
        "{% else %} {{ m.content }}{% endif %}{% endfor %}"
    )
    record = {"messages": [{"role": "system", "content": "S"}, ASK, answer(tool_calls=[CALL])]}
    assert shown(tmp_path, record, template=template) == ["[SQ]«add$»"]


def test_a_reward_model_has_the_tokens_that_it_will_score(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}{{ 'assistant ' if add_generation_prompt }}"
    )
    folder, theirs = saved_tokenizer(tmp_path, template=template)
    chats = [chat("the", "cat sat"), chat("the", "dog")]
    data = prepared(jsonl(tmp_path, [{"chosen": chats[0], "rejected": chats[1]}]), "orm", tokenizer=folder)
    assert [tokens for tokens, _ in marked(data.train)] == theirs.apply_chat_template(chats, return_dict=False)


@pytest.mark.parametrize(("words", "context", "length"), [(10, None, 128), (400, None, 401), (400, 300, 300)])
def test_the_default_length_holds_the_records_up_to_the_context(tmp_path, words, context, length):
    config = configured(jsonl(tmp_path, [{"prompt": "Q", "completion": "a" * words}]), "sft", length=None)
    if context:
        model_samples.pretrained("llama", tmp_path / "base", max_position_embeddings=context)
        config.model.name, config.data.tokenizer = str(tmp_path / "base"), "bytes"
    (text,) = stored(data := prepare_tokens(config))
    assert (data.length, text.endswith("<|end|>")) == (length, not context)


@pytest.mark.parametrize(("kind", "length"), [("sft", 400), ("pretrain", 128)])
def test_the_default_length_holds_records_of_text_unless_they_are_pretrained_on(tmp_path, kind, length):
    config = configured(jsonl(tmp_path, [{"text": "a" * 400}]), kind, length=None)
    assert prepare_tokens(config).length == length


def test_a_byte_order_mark_is_a_character_unless_it_opens_a_line(tmp_path):
    (path := tmp_path / "joined.jsonl").write_text('\ufeff{"text": "a\ufeffb"}\n' * 2, "utf-8")
    assert stored(prepared(path, length=2)) == ["a\ufeffb<|end|>"] * 2


@pytest.mark.parametrize("style", ["byte-level", "metaspace"])
def test_a_tokenizer_that_an_export_would_not_keep_is_refused_before_training(tmp_path, style):
    config = configured("unread", tokenizer=saved_tokenizer(tmp_path, style)[0])
    for kind in ("llama", "mistral", "gpt2", "qwen3", "gemma2", "t5"):
        check_loads_beside(load_tokenizer(config), kind)
    with pytest.raises(UsageError, match="the export would read other tokens"):
        check_loads_beside(load_tokenizer(config), "qwen2")
