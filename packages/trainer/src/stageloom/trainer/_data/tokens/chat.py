"""Rendering a dialogue, and finding its answers in what the template wrote.

Each answer is learnt once, after exactly the text that the model would be prompted with. That takes no help from the
template: the conversation is rendered up to each answer, and then with it.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

from stageloom.trainer._data.records.messages import OWN_ROLE, PARTS, REASONING, is_learnt, said
from stageloom.trainer._data.records.record import BadRecordError, Message
from stageloom.trainer._data.records.shapes import Dialogue
from stageloom.trainer._data.records.values import MAX_MESSAGES
from stageloom.trainer._data.tokens.tokenizer import Arguments, Tokenizer

_MARKER = "\udbfe"
# Plain letters, which stay the same in a message that the template writes as JSON.
_PROBE = "stageloomprobe"


@dataclass
class RenderedChat:
    """One row as text."""

    #: A prompt and an answer, in turns.
    pieces: list[str]
    #: Whether the tokenizer's BOS is to be put before it.
    opens: bool
    #: Whether the end token is to be put after it.
    closes: bool
    #: The whole answers, if the pieces divide some of them.
    answers: list[str] | None = None


class Chat:
    """Renders a dialogue, and finds its answers in the text."""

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

    def render_endings(self, dialogue: Dialogue) -> list[list[RenderedChat]]:
        """For each ending, its rows. There are several if the template rewrites past answers, or cannot end one."""
        if dialogue.written and (dialogue.context is None or self._tokenizer.chat_template is None):
            prompt, *answers = self.guard(dialogue.written)
            return [[RenderedChat([prompt, each], True, not each.endswith(self._tokenizer.eos))] for each in answers]
        self.used_template = True
        context, endings, arguments = self.guard([dialogue.context, dialogue.endings, dialogue.arguments])
        if len(context) + max(map(len, endings)) > MAX_MESSAGES:
            raise BadRecordError(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages")
        history = dialogue.history if len(endings) == 1 else ()
        context = [each if at in history else {**each, PARTS: []} for at, each in enumerate(context)]
        return [self._conversation(context + ending, arguments) for ending in endings]

    def _conversation(self, given: list[Message], arguments: Arguments) -> list[RenderedChat]:
        given, template = self._without_unsupported_system(given), self._tokenizer.template_for(arguments)
        answers = [at for at in range(1, len(given)) if is_learnt(given[at])]
        if not answers:
            return []
        messages = [_for_template(each, template) for each in given]
        self._check_written(messages[: answers[-1] + 1], arguments, template)
        rows: list[list[str]] = []
        partly = []
        for index in answers:
            prompt, answer = self._turn(messages[:index], messages[index], arguments)
            _check_whole(messages[index], prompt, answer)
            self._append(rows, prompt, self._trimmed(self._without_opening(answer, prompt)))
            if PARTS in given[index]:
                partly.append((rows[-1], len(rows[-1]) - 1, given[index][PARTS]))
        # A reward model is later asked for its score at the last token that the template writes, whatever that is.
        if self._scored:
            whole = self._render(messages, arguments)
            prompt = commonprefix([rows[-1][0], whole])  # noqa: RUF071 (these are not paths)
            return [RenderedChat([prompt, whole[len(prompt) :]], False, False)]
        chats = [
            RenderedChat(row, False, not self._ends_with_special(row[-1]), row[1::2] if partly else None)
            for row in rows
        ]
        for row, at, parts in reversed(partly):
            row[at : at + 1] = _in_parts(row[at], parts)
        return chats

    def _check_written(self, messages: list[Message], arguments: Arguments, template: str) -> None:
        """Most templates pass over what they do not know, and the model would learn to do without it."""
        if "tool_calls" not in template and any(each.get("tool_calls") for each in messages):
            raise BadRecordError("tool calls need a chat template that writes them; set data.chat_template")
        if arguments.get("tools") and not self._writes_tools(messages, arguments):
            raise BadRecordError(
                "tools need a chat template that writes them; set data.chat_template, "
                "or leave them out with data.columns=tools:none"
            )
        probes = {
            at: f"{_PROBE}{at}x"
            for at, each in enumerate(messages)
            if each["role"] not in ("user", "assistant") and (each["content"] or each["role"] != "system")
        }
        if not probes or ([*probes] == [0] and messages[0]["role"] == "system" and self._writes_system):
            return
        marked = [{**each, "content": probes[at]} if at in probes else each for at, each in enumerate(messages)]
        whole = self._render(marked, arguments)
        for at, probe in probes.items():
            # A template may drop it later on, so long as the next answer sees it.
            until = next(then for then in range(at, len(marked)) if marked[then]["role"] == "assistant")
            if probe not in whole and probe not in self._render(marked[:until], arguments, to_answer=True):
                role = messages[at]["role"]
                raise BadRecordError(f"the chat template leaves out the {role} message; set data.chat_template")

    def _writes_tools(self, messages: list[Message], arguments: Arguments) -> bool:
        """Some templates look for them only in the system message."""
        written = self._render(messages, arguments)
        try:
            return written != self._render(messages, {**arguments, "tools": None})
        except BadRecordError:
            return True

    def _without_opening(self, answer: str, prompt: str) -> str:
        """Some templates, such as Llama 3's first, open the next answer whether or not they are asked to."""
        shared = len(commonprefix([answer[::-1], prompt[: -len(answer) - 1 : -1]]))  # noqa: RUF071 (these are not paths)
        start = len(answer) - shared
        if not self._tokenizer.special.search(answer, start):
            return answer
        return answer[: next(found.end() for found in self._tokenizer.special.finditer(answer) if found.end() >= start)]

    def _append(self, rows: list[list[str]], prompt: str, answer: str) -> None:
        """An answer that no special token ends is the last of its row, where it gets the EOS."""
        seen = "".join(rows[-1]) if rows and self._ends_with_special(rows[-1][-1]) else None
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

    def _turn(self, history: list[Message], answer: Message, arguments: Arguments) -> tuple[str, str]:
        prompt, whole = self._render(history, arguments, to_answer=True), self._render([*history, answer], arguments)
        if whole.startswith(prompt) and len(whole) > len(prompt):
            return prompt, whole[len(prompt) :]
        head, found, _ = self._render([*history, said("assistant", _MARKER)], arguments).partition(_MARKER)
        head = head if whole.startswith(head) else head.rstrip()  # A call may lack the space that opens words.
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

    def _render(self, messages: list[Message], arguments: Arguments, *, to_answer: bool = False) -> str:
        try:
            return self._tokenizer.render(messages, arguments, to_answer=to_answer)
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
            return _MARKER in self._render([said("system", _MARKER), said("user", "Hello")], {}, to_answer=True)
        except BadRecordError:
            return False


def _for_template(message: Message, template: str) -> Message:
    """Without our own keys, and with the names that this template has for a role and for reasoning."""
    plain = {key: value for key, value in message.items() if key not in (PARTS, OWN_ROLE)}
    if (role := message.get(OWN_ROLE)) in ("developer", "ipython") and _reads(template, role):
        plain["role"] = role
    given = next((key for key in REASONING if plain.get(key)), None)
    if given and not _reads(template, given) and (read := next((k for k in REASONING if _reads(template, k)), None)):
        plain[read] = plain.pop(given)
    return plain


def _reads(template: str, key: str) -> bool:
    return any(f"{before}{key}{after}" in template for before, after in ("''", '""', ". ", ".)", ".|", ".}", ".\n"))


def _check_whole(answer: Message, prompt: str, written: str) -> None:
    """Some templates drop the reasoning even from the last answer, or all but one call. White space is theirs."""
    calls = [each.get("function", each) for each in answer.get("tool_calls") or () if isinstance(each, dict)]
    names = Counter(str(each["name"]) for each in calls if isinstance(each, dict) and "name" in each)
    if any(written.count(name) < count for name, count in names.items()):
        raise BadRecordError("the chat template leaves out one of the answer's tool calls; set data.chat_template")
    for words in (answer["content"], *(answer[key] for key in REASONING if isinstance(answer.get(key), str))):
        if words not in written and "".join(words.split()) not in "".join((prompt[-len(words) :] + written).split()):
            raise BadRecordError(
                "the chat template leaves out part of the answer, such as its reasoning or the words beside a tool "
                "call; set data.chat_template to one that writes all of it"
            )


def _in_parts(answer: str, parts: list[list[Any]]) -> list[str]:
    """What is learnt and what is not, in turns. All that the template writes around the content is learnt."""
    content = "".join(text for text, _ in parts)
    if (found := answer.rfind(content.strip())) < 0:
        raise BadRecordError("the chat template rewrites an answer of which only parts are to be learnt")
    marks = [learnt for text, learnt in parts for _ in text][len(content) - len(content.lstrip()) :]
    marks = [True] * found + marks[: len(content.strip())] + [True] * (len(answer) - found - len(content.strip()))
    runs = groupby(zip(answer, marks, strict=True), key=lambda pair: pair[1])
    pieces = ["".join(letter for letter, _ in run) for _, run in runs]
    return ([] if marks[0] else [""]) + pieces + ([] if marks[-1] else [""])
