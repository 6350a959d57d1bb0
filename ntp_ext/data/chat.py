"""Samples from a conversation, with only the assistant's tokens as labels.

An answer is what the chat template adds after its own generation prompt. That is what the model
has to write when it is served, and finding it needs no `{% generation %}` marks in the template.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

from ntp_ext.data.messages import (
    KEYS,
    Message,
    Span,
    is_learnt,
    learnt_spans,
    parsed,
    read_messages,
)
from ntp_ext.data.rows import Row, is_empty
from ntp_ext.layers.loss import IGNORED

# A template that wrote today's date would give other tokens tomorrow, and the run could not resume.
DATE = datetime(2024, 7, 26)
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
OPENING_TAG = re.compile(r"\s*(<[^<>]+>)\s*")
# A template that does not know these leaves them out without a word.
ROW_EXTRAS = ("tools", "documents")
ANSWER_EXTRAS = {
    "tool calls": {"tool_calls", "function_call"},
    "reasoning": {"reasoning_content", "reasoning", "thinking"},
}


class Chats:
    """Turns the conversations of one file into samples.

    Attributes:
        ignored: The keys of messages that neither the template nor this has read.
        is_spliced: Whether an answer had to be put after a prompt that the template then drops.
    """

    def __init__(self, tokenizer: Any, rules: int) -> None:
        self.ignored: set[str] = set()
        self.is_spliced = False
        self._tokenizer = tokenizer
        self._rules = rules
        self._last_tokens: set[int] = set()

    def samples(self, row: Row) -> list[tuple[list[int], list[int]]]:
        """Return tokens and labels, as several samples if the template rewrites earlier turns."""
        messages = read_messages(row["messages"], switches=self._rules > 1)
        template = self._template(row)
        keys = {key for message in messages for key in message} - KEYS
        self.ignored |= {k for k in keys if not re.search(rf"\b{re.escape(k)}\b", template.source)}
        if self._rules > 1 and any(map(is_learnt, messages)):
            messages = template.ending_once(messages)
        transcripts = list(template.transcripts(messages))
        self.is_spliced |= template.is_spliced
        return [self._labelled(*transcript) for transcript in transcripts]

    def turn_ends(self) -> frozenset[int]:
        """Return the special tokens with which the template has ended answers so far."""
        added = self._tokenizer.added_tokens_decoder if self._last_tokens else {}
        return frozenset(self._last_tokens & added.keys())

    def _template(self, row: Row) -> _Template:
        tokenizer = self._tokenizer
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                '"messages" need a tokenizer with a chat template, and the model has none. Use its '
                "instruction-tuned version, or put a chat_template.jinja in its folder"
            )
        if not tokenizer.is_fast:
            raise ValueError('"messages" need a tokenizer.json, to tell the tokens of each answer')
        row = {key: value for key, value in row.items() if not is_empty(value)}
        variables = parsed(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(variables, dict):
            raise ValueError('"chat_template_kwargs" must be an object')
        extras = {key: value for key in ROW_EXTRAS if (value := parsed(row.get(key), key))}
        source = tokenizer.get_chat_template(tools=extras.get("tools"))
        source = TODAY.sub(lambda call: repr(DATE.strftime(call[2])), source)
        return _Template(tokenizer, source, variables | extras)

    def _labelled(
        self, text: str, spans: list[Span], ends: list[int]
    ) -> tuple[list[int], list[int]]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the text has half of a surrogate pair") from None
        # The template writes the special tokens itself.
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = np.array(encoded["input_ids"])
        starts, stops = np.reshape(encoded["offset_mapping"], (-1, 2)).T
        for end in ends:
            self._last_tokens.update(ids[(starts < end) & (end <= stops)].tolist())
        learnt = np.any([(stops > start) & (starts < stop) for start, stop in spans], axis=0)
        return ids.tolist(), np.where(learnt, ids, IGNORED).tolist()


@dataclass
class _Template:
    tokenizer: Any
    source: str
    variables: dict[str, Any]
    is_spliced: bool = False

    def transcripts(self, messages: list[Message]) -> Iterator[tuple[str, list[Span], list[int]]]:
        """Yield texts, the spans that are learnt in them, and where their answers end.

        Each answer follows the very prompt that it would get.
        """
        text, checked = "", 0
        spans: list[Span] = []
        ends: list[int] = []
        for number, message in enumerate(messages, 1):
            if not is_learnt(message):
                continue
            prompt, answered = self._exchange(messages[:number])
            self._check_nothing_is_lost(messages[:number], checked, answered)
            if spans and not prompt.startswith(text):  # as when Qwen3 drops earlier reasoning
                yield text, spans, ends
                spans, ends = [], []
            text = prompt + self._up_to_end(answered[len(prompt) :], message)
            for index in range(checked, number - 1):
                if learnt_spans(messages[index]):
                    spans += self._place(messages[:number], index, answered)[1]
            if learnt_spans(message):
                (start, stop), chosen = self._place(messages[:number], number - 1, answered)
                spans += [(len(prompt), start), *chosen, (stop, len(text))]
            else:
                spans.append((len(prompt), len(text)))
            spans, checked = [(start, stop) for start, stop in spans if start < stop], number
            content = message["content"].strip()
            if "tool_calls" not in message and not (content and text.rstrip().endswith(content)):
                ends.append(len(text.rstrip()))
        if spans:
            yield text, spans, ends

    def ending_once(self, messages: list[Message]) -> list[Message]:
        """Take the end token off each content that the template would give a second one."""
        end = self.tokenizer.eos_token
        tidy = [
            message | {"content": content.removesuffix(end)}
            if end and (content := message["content"].rstrip()).endswith(end)
            else message
            for message in messages
        ]
        is_doubled = tidy != messages and re.search(
            rf"({re.escape(end)})\s*\1", self._render(messages)
        )
        return tidy if is_doubled else messages

    def _exchange(self, messages: list[Message]) -> tuple[str, str]:
        """Give the prompt for the last message, and that prompt with the answer after it."""
        *before, last = messages
        prompt, answered = self._render(before, prompting=True), self._render(messages)
        if answered.startswith(prompt):
            return prompt, answered
        # As DeepSeek-R1's, which prompts with <think>, and shows no reasoning once it is answered.
        head, found, tail = self._render([*before, last | {"content": "\0"}]).partition("\0")
        if not (found and answered.startswith(head) and answered.endswith(tail)):
            raise ValueError(_mismatch(len(messages), prompt, answered))
        answer, content = answered[len(head) : len(answered) - len(tail)], last["content"].strip()
        if content.endswith(answer.strip()) and content not in answer:
            answer = content
        if (tag := OPENING_TAG.match(answer)) and prompt.rstrip().endswith(tag[1]):
            answer = answer[tag.end() :]
        self.is_spliced = True
        return prompt, prompt + answer + tail

    def _place(self, messages: list[Message], index: int, text: str) -> tuple[Span, list[Span]]:
        """Find a message's content in `text`, and the learnt spans of it."""
        content = messages[index]["content"]
        marked = [*messages[:index], messages[index] | {"content": "\0"}, *messages[index + 1 :]]
        start = self._exchange(marked)[1].find("\0")
        for kept in content, content.strip():
            if start >= 0 and text.startswith(kept, start):
                shift, stop = start - content.index(kept), start + len(kept)
                spans = learnt_spans(messages[index]) or []
                return (start, stop), [
                    (max(a + shift, start), min(b + shift, stop)) for a, b in spans
                ]
        raise ValueError(
            f"cannot tell which part of message {index + 1} to learn, as the chat template "
            'rewrites it. Use rows of "input_ids" and "labels"'
        )

    def _up_to_end(self, answer: str, message: Message) -> str:
        """Cut an answer after its end token, as the model stops there and writes no separator."""
        end = self.tokenizer.eos_token
        if end and answer.count(end) > message["content"].count(end):
            return answer[: answer.rindex(end) + len(end)]
        return answer

    def _check_nothing_is_lost(self, messages: list[Message], first: int, text: str) -> None:
        """Refuse a template that leaves out a part of the messages."""
        # Templates reformat what they keep, so a part is lost if changing it changes nothing.
        for key in ROW_EXTRAS:
            if not first and key in self.variables:
                without = replace(self, variables=self.variables | {key: None})
                without._must_differ(messages, text, f'"{key}"')
        for index, message in enumerate(messages[first:], first):
            for name, changed in _changes(message, text):
                part = f"the {name} of message {index + 1} ({message['role']})"
                self._must_differ([*messages[:index], changed, *messages[index + 1 :]], text, part)

    def _must_differ(self, messages: list[Message], text: str, part: str) -> None:
        same = False
        with suppress(ValueError):  # a template that fails without the part does read it
            same = self._exchange(messages)[1] == text
        if same:
            raise ValueError(
                f"the chat template leaves out {part}. Remove that, or use another template"
            )

    def _render(self, messages: list[Message], prompting: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, chat_template=self.source, add_generation_prompt=prompting,
                tokenize=False, **self.variables,
            )  # fmt: skip
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(
                f"the chat template fails on the first {len(messages)} messages: {error}"
            ) from error
        return text


def _changes(message: Message, text: str) -> Iterator[tuple[str, Message]]:
    """Yield each part of `message` that is not plainly in `text`, and a copy with it changed."""
    content = message["content"]
    if content.strip() not in text:
        yield "content", message | {"content": content + "."}
        if is_learnt(message) and "</think>" in content:
            yield "reasoning", message | {"content": content.replace("</think>", ".</think>")}
    for name, keys in ANSWER_EXTRAS.items():
        if is_learnt(message) and keys & message.keys():
            yield name, {key: value for key, value in message.items() if key not in keys}


def _mismatch(number: int, prompt: str, answered: str) -> str:
    pairs = enumerate(zip(prompt, answered, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), len(answered))
    return (
        f"cannot tell where message {number} begins: the chat template prompts for it with "
        f"{prompt[at : at + 40]!r}, but has {answered[at : at + 40]!r} there once it is answered. "
        'Use another template, or rows of "input_ids" and "labels"'
    )
