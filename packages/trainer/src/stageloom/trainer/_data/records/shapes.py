"""Recognising what a record is."""

import re
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from stageloom.trainer._data.config import Task
from stageloom.trainer._data.records.columns import Fields, listed, spelled, unknown_columns
from stageloom.trainer._data.records.directions import template_arguments
from stageloom.trainer._data.records.messages import PARTS, messages_of, said, tools_of
from stageloom.trainer._data.records.record import BadRecordError, Message
from stageloom.trainer._data.records.values import holds_messages, list_of, text_of

# For each task, the fields that decide a record's shape, in order of preference.
_DECIDING = {"text": ("text",), "answers": ("messages", "completion", "chosen", "text")}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_ANSWER = "\n\nAssistant:"


@dataclass
class Dialogue:
    """A record with answers, as messages."""

    #: The messages that are read and not learnt. None if the record can only be taken as it is written.
    context: list[Message] | None
    #: What follows, or for a pair the chosen and the rejected way to go on. The assistant's messages are learnt.
    endings: list[list[Message]]
    #: The prompt and then each answer, for records that need no template when there is none.
    written: list[str] | None = None
    #: For the chat template, with any tools.
    arguments: dict[str, Any] = field(default_factory=dict)
    #: The places in the context whose answers are learnt too, where there is one ending.
    history: range = range(0)


def recognise(fields: Fields, task: Task) -> str | Dialogue:
    deciding = fields.best(_DECIDING.get(task.records, ("chosen",)))
    if deciding is None or (task.rows == 2 and "rejected" not in fields.layout):
        raise BadRecordError(_unfit(fields, task))
    if deciding == "text" or ("text" in fields.mapping and task.rows == 1):
        return _text(fields)
    if deciding == "messages":
        messages = messages_of(fields.get("messages") or [], fields.label("messages"))
        answer = fields.best(("completion", "chosen"))
        # Messages that stop at a question are the prompt of an answer in another column.
        if not (messages and messages[-1]["role"] != "assistant" and answer and fields.peek(answer) is not None):
            return _with_preamble(Dialogue([], [messages]), fields)
        return _with_preamble(Dialogue(messages, [fields.messages(answer, "assistant")]), fields)
    # Even where only the chosen text is learnt, the rejected one may be needed to tell where the prompt ends.
    paired = deciding == "chosen" and (task.rows == 2 or fields.peek("rejected") is not None)
    dialogue = _answered(fields, ["chosen", "rejected"] if paired else [deciding])
    del dialogue.endings[task.rows :], (dialogue.written or [])[1 + task.rows :]
    return _with_preamble(dialogue, fields)


def _text(fields: Fields) -> str:
    column = fields.layout["text"]
    if "text" not in fields.mapping and spelled(column) == "content" and "role" in map(spelled, fields.record):
        raise BadRecordError(
            'the record is a single message. Write each conversation as one record, {"messages": [...]}, '
            "or learn the words as plain text with data.columns=text:content"
        )
    return fields.text("text")


def _unfit(fields: Fields, task: Task) -> str:
    has = f"the record has {listed(fields.record)}"
    if task.rows == 2:
        return (
            f"{has}, and objective.kind={task.kind} needs chosen and rejected. "
            "Map your own names, as in data.columns=chosen:better,rejected:worse"
        )
    if answers := next((name for name in ("chosen", "messages", "completion") if name in fields.layout), None):
        kinds = "dpo, simpo, orm or sft" if answers == "chosen" else "sft"
        setting = "objective.records=answers" if task.kind == "distill" else f"objective.kind to {kinds}"
        return (
            f"{has}, and objective.kind={task.kind} needs text. Set {setting} to learn the answers, "
            "or take one column as text with data.columns=text:NAME"
        )
    return f"the record {unknown_columns(fields.record)}"


def _answered(fields: Fields, answers: list[str]) -> Dialogue:
    endings = [fields.messages(name, "assistant") for name in answers]
    if any(ending and ending[0]["role"] != "assistant" for ending in endings):
        return _after_prompt(endings, fields)
    texts = [] if any(holds_messages(fields.get(name)) for name in answers) else [fields.text(name) for name in answers]
    # An input only adds to a prompt, even if it is the column that the user named.
    source = fields.best(("prompt", "messages") if fields.peek("prompt") else ("prompt", "input", "messages"))
    if source is None:
        return _whole_texts(texts, fields)
    context = fields.messages(source, "user")
    if holds_messages(fields.get(source)):
        if source == "prompt" and fields.peek("input") is not None:
            _add_input(context, fields)
        return Dialogue(context, endings)
    if source == "prompt" and fields.get("input") is not None:
        context[0]["content"] += f"\n\n{fields.text('input')}"
    if not texts:
        return Dialogue(context, endings)
    prompt = context[0]["content"]
    # Only these names suggest text that runs straight on, as a completion does. A question is put to an assistant.
    runs_on = fields.layout[source].strip().lower() == "prompt" and "input" not in fields.layout
    return _transcript(prompt, texts) or Dialogue(context, endings, [prompt, *texts] if runs_on else None)


def _add_input(context: list[Message], fields: Fields) -> None:
    """It follows the last question, as it follows a prompt of text. Many data sets have put it there already."""
    text = fields.text("input")
    if any(text.strip() in each["content"] for each in context):
        return
    if not context or context[-1]["role"] != "user" or PARTS in context[-1]:
        raise BadRecordError(f"{fields.label('input')} adds to a question, and the prompt does not end with one")
    context[-1]["content"] += f"\n\n{text}"


def _after_prompt(endings: list[list[Message]], fields: Fields) -> Dialogue:
    """For endings that open with another speaker. Most repeat the prompt, and what they lack of it goes before them."""
    if not holds_messages(fields.peek("prompt")):
        return _whole_conversations(endings)
    prompt = messages_of(fields.peek("prompt"), fields.label("prompt"))
    turns, size = _turns_of(prompt), len(prompt)
    theirs = list(map(_turns_of, endings))
    if any(turns == each[at : at + size] for each in theirs for at in (0, each[:1] != [] and each[0][0] == "system")):
        return _whole_conversations(endings)
    lacking = next(at for at in range(size + 1) if all(each[: size - at] == turns[at:] for each in theirs))
    prompt = fields.messages("prompt", "user")[:lacking]
    if lacking == size:
        return Dialogue(prompt, endings)
    return _whole_conversations([prompt + ending for ending in endings])


def _turns_of(messages: list[Message]) -> list[tuple[str, str]]:
    return [(each["role"], each["content"].strip()) for each in messages]


def _whole_conversations(conversations: list[list[Message]]) -> Dialogue:
    shared = 0
    while all(len(each) > shared + 1 and each[shared] == conversations[0][shared] for each in conversations):
        shared += 1
    return Dialogue(conversations[0][:shared], [each[shared:] for each in conversations])


def _whole_texts(texts: list[str], fields: Fields) -> Dialogue:
    prompt = _shared_prompt(texts) if texts else ""
    answers = [text[len(prompt) :] for text in texts]
    if transcript := _transcript(prompt, answers):
        return transcript
    if not prompt or len(texts) == 1:
        raise BadRecordError(f"the record has {listed(fields.record)} and no prompt. Name it: data.columns=prompt:NAME")
    return Dialogue(None, [[said("assistant", answer)] for answer in answers], [prompt, *answers])


def _transcript(prompt: str, answers: list[str]) -> Dialogue | None:
    if (context := _turns(prompt)) is None:
        return None
    # The assistant spoke twice running, and the two texts differ only in its second turn.
    opening = f"{context.pop()['content']}\n\n" if context[-1]["role"] == "assistant" else ""
    endings = [[said("assistant", (opening + answer.strip()).strip())] for answer in answers]
    return Dialogue(context, endings, [prompt, *answers])


def _with_preamble(dialogue: Dialogue, fields: Fields) -> Dialogue:
    if dialogue.context is None:
        if given := [name for name in ("system", "history", "tools") if fields.peek(name) is not None]:
            raise BadRecordError(f"two whole texts have no place for {fields.label(given[0])}; give them a prompt")
        return dialogue
    preamble = []
    opening = (dialogue.context or dialogue.endings[0])[:1]
    if fields.get("system") is not None and [each["role"] for each in opening] != ["system"]:
        preamble.append(said("system", fields.text("system")))
    if (history := fields.get("history")) is not None:
        entries = list_of(history, what := fields.label("history"))
        if all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in entries):
            # This form is LLaMA-Factory's, which learns its answers.
            dialogue.history = range(len(preamble), len(preamble) + 2 * len(entries))
            for question, answer in entries:
                preamble += [said("user", text_of(question, what)), said("assistant", text_of(answer, what))]
        else:
            preamble += messages_of(entries, what)
    dialogue.arguments = template_arguments(fields)
    if (tools := fields.get("tools")) is not None:
        is_bare = {"functions", "conversations"} & set(map(spelled, fields.used))
        dialogue.arguments["tools"] = tools_of(tools, fields.label("tools"), wrap=bool(is_bare))
    if preamble or dialogue.arguments.get("tools"):
        # A system message of the conversation's own stays first.
        own = dialogue.context[:1] if [each["role"] for each in dialogue.context[:1]] == ["system"] else []
        dialogue.history = range(dialogue.history.start + len(own), dialogue.history.stop + len(own))
        dialogue.context, dialogue.written = own + preamble + dialogue.context[len(own) :], None
    return dialogue


def _shared_prompt(texts: list[str]) -> str:
    """What two texts open with: up to the last answer that both reach or, in other text, the last whole word."""
    # An answer may itself contain the marker, so the last one in each text is not always the same one.
    common = commonprefix(texts)  # noqa: RUF071 (these are not paths)
    if _is_transcript(common) and _ANSWER in common:
        return common[: common.rindex(_ANSWER) + len(_ANSWER)]
    if all(text[len(common) :][:1].isspace() or text == common for text in texts):
        return common.rstrip()
    return found[0].rstrip() if (found := re.match(r"(?s:.*)\W", common)) else ""


def _is_transcript(text: str) -> bool:
    return bool((found := _SPEAKER.match(text)) and found[1] == "Human")


def _turns(prompt: str) -> list[Message] | None:
    """The messages of a transcript that stops where the assistant is to speak. None for any other text."""
    prompt = prompt.rstrip()
    if not (_is_transcript(prompt) and prompt.endswith(_ANSWER)):
        return None
    _, *parts = _SPEAKER.split(prompt.removesuffix(_ANSWER))
    messages: list[Message] = []
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        # Many templates insist that the speakers alternate.
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] = f"{messages[-1]['content']}\n\n{words.strip()}".strip()
        else:
            messages.append(said(role, words.strip()))
    return messages
