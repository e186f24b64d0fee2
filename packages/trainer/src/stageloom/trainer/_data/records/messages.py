"""Chat messages in the forms of TRL, axolotl, LLaMA-Factory and OpenAI, as those that a chat template takes."""

import json
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from stageloom.trainer._data.records.record import BadRecordError, Message, shown
from stageloom.trainer._data.records.values import CALLERS, ROLES, checked, list_of, text_of

#: Our own keys, which no template sees: the content as `[text, is learnt]` pairs, and a role's name in the record.
PARTS, OWN_ROLE = "\0parts", "\0role"
#: The names that templates have for an answer's reasoning.
REASONING = ("reasoning_content", "thinking", "reasoning")
#: With 0 or false, a message or a part of one is read and not learnt.
SWITCHES = ("weight", "loss", "train", "training", "learn", "loss_weight", "loss_mask", "loss_scale")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_DETAILS = ("train_detail", "training_detail")
_KNOWN = {"role", "from", "content", "value", "tool_calls", "function_call", "refusal", "tool_call_id", "name"}
_KNOWN |= {*SWITCHES, *REASONING, *MEDIA, *_DETAILS}
_TEXTS = (None, "text", "input_text", "output_text", "refusal")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def messages_of(value: object, what: str) -> list[Message]:
    messages: list[Message] = []
    for number, each in enumerate(list_of(value, what), 1):
        message = _message(each, f"message {number} of {what}")
        last = messages[-1] if messages else {}
        # Some formats give each of an answer's calls a message.
        if message.get(OWN_ROLE) == "tool_call" and last.get("role") == "assistant" and not message["content"]:
            if is_learnt(message) != is_learnt(last):
                raise BadRecordError(f"message {number} of {what} continues an answer, and only one is to be learnt")
            last["tool_calls"] = [*last.get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and any(learnt for _, learnt in message.get(PARTS, [("", True)]))


def switch(fields: dict[str, Any], what: str) -> bool | None:
    """Takes the switches out. None if there are none."""
    found = {key: value for key in SWITCHES if (value := fields.pop(key, None)) is not None}
    for key, value in found.items():
        if value not in (0, 1):
            raise BadRecordError(f"{what} has the {key} {shown(value)}; use 1 to learn it, or 0 not to")
    return all(found.values()) if found else None


def _message(value: object, what: str) -> Message:
    if not isinstance(value := checked(value, what), dict):
        raise BadRecordError(f"{what} is {shown(value)}, and should be an object with a role and content")
    rest = _fields(value)
    speaker, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    if not isinstance(speaker, str) or (role := ROLES.get(speaker := speaker.strip().lower())) is None:
        raise BadRecordError(f"{what} has the role {shown(speaker)}; use system, user, assistant or tool")
    if media := next((key for key in MEDIA if rest.get(key)), None):
        raise BadRecordError(f"{what} has {media}, and only text is learnt")
    if speaker in CALLERS:
        content, rest["tool_calls"] = _written_calls(content, what)
    if call := rest.pop("function_call", None):
        rest["tool_calls"] = [*list_of(rest.get("tool_calls") or [], what), *map(_wrapped, list_of(call, what))]
    if content in (None, "") and (rest.get("tool_calls") or rest.get("refusal")):
        content = rest.pop("refusal", "")
    whole, called = switch(rest, what), f"the content of {what}"
    parts = _parts(content, rest, what) if isinstance(content, list) else [(text_of(content, called), None)]
    text = "".join(part for part, _ in parts)
    if detail := next((rest.pop(key) for key in _DETAILS if rest.get(key)), None):
        if any(learnt is not None for _, learnt in parts):
            raise BadRecordError(f"{what} says what to learn both in its parts and by offsets; use one of the two")
        parts = _by_offsets(text, list_of(detail, what), what)
    if unknown := next((key for key in rest if key.endswith(_DETAILS) and rest[key]), None):
        raise BadRecordError(f"{what} has {unknown}, and an answer's reasoning is learnt whole or not at all")
    if "tool_calls" in rest:
        rest["tool_calls"] = [_call(each, what) for each in list_of(rest["tool_calls"] or [], f"tool_calls of {what}")]
    if role != "assistant" and (whole or any(learnt for _, learnt in parts)):
        raise BadRecordError(f"{what} is marked to be learnt, and only the assistant's are; take that mark off")
    marks = [[part, whole is not False and learnt is not False] for part, learnt in parts]
    own: Message = {OWN_ROLE: speaker} if speaker in ("developer", "ipython", "tool_call") else {}
    if role == "assistant" and (whole is False or not all(learnt for _, learnt in marks)):
        own[PARTS] = marks
    return {**rest, **said(role, text), **own}


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    """A key that we do not know is the template's, which reads it as it is spelt."""
    return {(own if (own := key.strip().lower()) in _KNOWN else key): x for key, x in value.items() if x is not None}


def _parts(content: list[Any], message: Message, what: str) -> list[tuple[str, bool | None]]:
    """The text among them, each with its switch. Reasoning and calls go to the message."""
    parts, called = [], f"the content of {what}"
    for part in content:
        fields = _fields(part) if isinstance(part, dict) else {"text": part}
        kind, learnt = fields.get("type"), switch(fields, f"a part of {what}")
        words = next((fields[key] for key in ("text", "value", "content", str(kind)) if key in fields), None)
        if words is None or kind not in (*_TEXTS, "reasoning", "thinking", "tool_call"):
            raise BadRecordError(f"{what} has a part that is not text")
        if kind in _TEXTS:
            parts.append((text_of(words, called), learnt))
        elif learnt is False:
            raise BadRecordError(f"{what} has a {kind} part that is not to be learnt, and only text can be left out")
        elif kind == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", []), *_written_calls(words, what)[1]]
        else:
            message[REASONING[0]] = message.get(REASONING[0], "") + text_of(words, called)
    return parts


def _by_offsets(text: str, details: list[Any], what: str) -> list[tuple[str, bool | None]]:
    """As in axolotl, a range includes its end, and only what a range with `train` covers is learnt."""
    ranges = []
    for detail in details:
        match detail:
            case {"begin_offset": int(first), "end_offset": int(last), "train": bool() | 0 | 1 as learnt} if (
                0 <= first <= last and first < len(text)
            ):
                ranges.append((range(first, min(last + 1, len(text))), bool(learnt)))
            case _:
                raise BadRecordError(f"{what} has a train_detail without a begin_offset, end_offset and train that fit")
    cuts = sorted({0, len(text), *(end for span, _ in ranges for end in (span.start, span.stop))})
    return [
        (text[start:stop], {learnt for span, learnt in ranges if start in span} == {True})
        for start, stop in pairwise(cuts)
    ]


def _written_calls(content: object, what: str) -> tuple[str, list[Any]]:
    """LLaMA-Factory's: JSON of one call or of several, perhaps beside words. Returns those words too."""
    thought, texts = "", [content]
    if isinstance(content, str):
        thought = found[0] if (found := _THOUGHT.match(content)) else ""
        rest = content[len(thought) :]
        texts = _TAGGED.findall(rest) or [rest]
        thought += _TAGGED.sub("", rest).strip() if _TAGGED.search(rest) else ""
    calls = [call for text in texts for call in checked(list_of(text, f"the call in {what}"), what)]
    if not calls or not all(isinstance(call, dict) and ("name" in call or "function" in call) for call in calls):
        raise BadRecordError(f"{what} should be a call, as JSON with a name and arguments")
    return thought, list(map(_wrapped, calls))


def _wrapped(function: Any) -> Any:
    """A call or a tool's schema in OpenAI's present form, which templates expect."""
    is_bare = isinstance(function, dict) and "name" in function
    return {"type": "function", "function": function} if is_bare else function


def tools_of(value: object, what: str, *, wrap: bool) -> list[Any]:
    tools: list[Any] = checked(list_of(value, what), what)
    return list(map(_wrapped, tools)) if wrap else tools


def _call(call: object, what: str) -> object:
    """OpenAI's format has the arguments as a string of JSON, which most templates would put in quotes again."""
    match call:
        case {"function": dict(function)} if isinstance(call, dict):
            return {**call, "function": _call(function, what)}
        case {"arguments": str(text)} if isinstance(call, dict):
            with suppress(ValueError, RecursionError):
                if isinstance(arguments := json.loads(text), dict):
                    return {**call, "arguments": checked(arguments, what)}
    return call
