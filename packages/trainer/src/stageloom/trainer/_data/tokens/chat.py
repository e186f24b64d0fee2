"""Rendering a dialogue, and finding its answers in what the template wrote.

Each answer is learnt once, after exactly the text that the model would be prompted with. That takes no help from the
template: the conversation is rendered up to each answer, and then with it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stageloom.trainer._data.records.messages import MAX_MESSAGES, is_learnt, said
from stageloom.trainer._data.records.record import BadRecordError
from stageloom.trainer._data.records.shapes import Dialogue
from stageloom.trainer._data.tokens.tokenizer import Message, Tokenizer

_MARKER = "\udbfe"
# Plain letters, which stay the same in a message that the template writes as JSON.
_PROBE = "stageloomprobe"


@dataclass
class Draft:
    """One row as text."""

    #: A prompt and an answer, in turns.
    pieces: list[str]
    #: Whether the tokenizer's BOS is to be put before it.
    opens: bool
    #: Whether the end token is to be put after it.
    closes: bool


class Chat:
    def __init__(self, tokenizer: Tokenizer, *, parse_specials: bool, scored: bool) -> None:
        self._tokenizer = tokenizer
        self._parse_specials, self._scored = parse_specials, scored
        #: How many strings have held a special token's string.
        self.guarded = 0
        self.used_template = False

    def guard(self, value: Any) -> Any:
        """The user's value, with any special token's string made ordinary text."""
        if isinstance(value, dict):
            return {self.guard(key): self.guard(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.guard(each) for each in value]
        if not isinstance(value, str) or self._parse_specials:
            return value
        text = self._tokenizer.as_text(value)
        self.guarded += len(text) > len(value)
        return text

    def drafts(self, dialogue: Dialogue) -> list[list[Draft]]:
        """For each ending, its rows. There are several if the template rewrites an answer once it is in the past."""
        if dialogue.written and (dialogue.context is None or self._tokenizer.chat_template is None):
            prompt, *answers = self.guard(dialogue.written)
            return [[Draft([prompt, each], True, not each.endswith(self._tokenizer.eos))] for each in answers]
        self.used_template = True
        context, endings, tools = self.guard([dialogue.context, dialogue.endings, dialogue.tools])
        if len(context) + max(map(len, endings)) > MAX_MESSAGES:
            raise BadRecordError(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages")
        return [self._conversation(context + ending, len(ending), tools or None) for ending in endings]

    def _conversation(self, messages: list[Message], learnt: int, tools: list[Any] | None) -> list[Draft]:
        messages = self._without_unsupported_system(messages)
        answers = [at for at in range(max(len(messages) - learnt, 1), len(messages)) if is_learnt(messages[at])]
        if answers:
            self._check_written(messages[: answers[-1] + 1], tools)
        rows: list[list[str]] = []
        for index in answers:
            prompt, answer = self._turn(messages[:index], messages[index], tools)
            _check_whole(messages[index], prompt + answer)
            self._append(rows, prompt, answer if self._scored and index == answers[-1] else self._trimmed(answer))
        # A reward model is later asked for its score at the last token that the template writes, whatever that is.
        if self._scored:
            return [Draft(row, False, False) for row in rows[-1:]]
        return [Draft(row, False, not self._ends_with_special(row[-1])) for row in rows]

    def _check_written(self, messages: list[Message], tools: list[Any] | None) -> None:
        """Most templates pass over what they do not know, and the model would learn to do without it."""
        template = self._tokenizer.chat_template or ""
        if "tool_calls" not in template and any(each.get("tool_calls") for each in messages):
            raise BadRecordError("tool calls need a chat template that writes them; set data.chat_template")
        if tools and "tools" not in template:
            raise BadRecordError(
                "tools need a chat template that writes them; set data.chat_template, "
                "or leave them out with data.columns=tools:none"
            )
        for role in ("tool", "system"):
            if any(each["role"] == role for each in messages[1:]):
                marked = [{**each, "content": _PROBE} if each["role"] == role else each for each in messages[1:]]
                if _PROBE not in self._render([messages[0], *marked], tools):
                    raise BadRecordError(f"the chat template leaves out the {role} message; set data.chat_template")

    def _append(self, rows: list[list[str]], prompt: str, answer: str) -> None:
        seen = "".join(rows[-1]) if rows else None
        if seen is not None and not prompt.startswith(seen):
            # Some templates end the whole conversation with an EOS, after the token that ends a turn.
            shorter = self._trimmed(rows[-1][-1].removesuffix(self._tokenizer.eos))
            seen = "".join(rows[-1][:-1]) + shorter
            if prompt.startswith(seen) and self._ends_with_special(shorter):
                rows[-1][-1] = shorter
            else:
                seen = None
        if seen is None:
            rows.append([prompt, answer])
        else:
            rows[-1] += [prompt[len(seen) :], answer]

    def _turn(self, history: list[Message], answer: Message, tools: list[Any] | None) -> tuple[str, str]:
        prompt, whole = self._render(history, tools, to_answer=True), self._render([*history, answer], tools)
        if whole.startswith(prompt) and len(whole) > len(prompt):
            return prompt, whole[len(prompt) :]
        head, found, _ = self._render([*history, said("assistant", _MARKER)], tools).partition(_MARKER)
        if not found or not whole.startswith(head):
            raise BadRecordError("the answer cannot be found in what the chat template wrote; set data.chat_template")
        # The prompt for generating opens the answer with something that a finished answer lacks, such as <think>.
        if prompt.startswith(head.rstrip()) or head.startswith(prompt.rstrip()):
            return head, whole[len(head) :]
        # The template moves something, such as the system message, once the answer is there.
        return prompt, whole[len(head if prompt[-1:].isspace() else head.rstrip()) :]

    def _trimmed(self, answer: str) -> str:
        """Generation stops at the token that ends the turn, so the line end after it is not part of the answer."""
        return answer.rstrip() if self._ends_with_special(answer.rstrip()) else answer

    def _ends_with_special(self, text: str) -> bool:
        return text.endswith(self._tokenizer.specials)

    def _render(self, messages: list[Message], tools: list[Any] | None, *, to_answer: bool = False) -> str:
        try:
            return self._tokenizer.render(messages, tools, to_answer=to_answer)
        # A template is a program, and raises what it likes.
        except Exception as error:
            raise BadRecordError(f"the chat template refuses the record: {str(error).rstrip('.')}") from None

    def _without_unsupported_system(self, messages: list[Message]) -> list[Message]:
        if [each["role"] for each in messages[:2]] != ["system", "user"] or self._writes_system:
            return messages
        system, user, *rest = messages
        return [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest]

    @cached_property
    def _writes_system(self) -> bool:
        try:
            return _MARKER in self._render([said("system", _MARKER), said("user", "Hello")], None, to_answer=True)
        except BadRecordError:
            return False


def _check_whole(answer: Message, written: str) -> None:
    """Some templates drop the reasoning even from the last answer. White space is theirs to change."""
    words = answer["content"]
    if words not in written and not answer.get("tool_calls") and "".join(words.split()) not in "".join(written.split()):
        raise BadRecordError(
            "the chat template leaves out part of the answer, such as its reasoning; "
            "set data.chat_template to one that writes all of it"
        )
