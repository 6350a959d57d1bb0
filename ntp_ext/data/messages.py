"""A row's chat `messages`, checked and put in the form that chat templates expect."""

from __future__ import annotations

import json
from itertools import accumulate, compress, pairwise
from typing import Any

from ntp_ext.data.rows import is_empty

Message = dict[str, Any]
Span = tuple[int, int]

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Whether a message or a part of its content is learnt, as OpenAI and axolotl spell it.
SWITCHES = ("weight", "train", "training")
DETAILS = ("train_detail", "training_detail")  # axolotl's spans of characters
SPANS = "learnt spans"
KEYS = {"role", "content", "tool_calls", *SWITCHES, *DETAILS, SPANS}
MAX_MESSAGES = 1000  # the conversation is rendered anew for each answer


def read_messages(value: object, switches: bool) -> list[Message]:
    """Check a conversation. Without `switches`, only an answer's "weight" says what is learnt."""
    value = parsed(value, "messages")
    if not isinstance(value, list):
        raise ValueError('"messages" must be a list of objects with a "role" and a "content"')
    if len(value) > MAX_MESSAGES:
        raise ValueError(f"{len(value):,} messages are over the limit of {MAX_MESSAGES:,}")
    messages = []
    for number, message in enumerate(value, 1):
        try:
            checked = _message(message)
            messages.append(checked | _choice(message, checked) if switches else checked)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    if messages and is_learnt(messages[0]):
        raise ValueError('message 1 answers nothing. Put a prompt before it, or set "weight": 0')
    return messages


def is_learnt(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def learnt_spans(message: Message) -> list[Span] | None:
    """Return the learnt spans of a content. None means all of an answer, or none of a prompt."""
    return message.get(SPANS)


def parsed(value: object, key: str) -> Any:
    """Decode `value` if it is a string of JSON, as tables and OpenAI's API nest values."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f'"{key}" is a string that does not hold JSON') from None


def _message(value: object) -> Message:
    if not isinstance(value, dict) or "role" not in value:
        raise ValueError('expected an object with a "role" and a "content"')
    # A table gives every message every key, and a template may only ask whether a key is there.
    message = {key: item for key, item in value.items() if item not in (None, [], "")}
    # Many templates write out any role, so a misspelt assistant would just not be learnt.
    if value["role"] not in ROLES:
        raise ValueError(f"the role {value['role']!r} is not one of {', '.join(ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError('"weight" must be 0 or 1')
    if "tool_calls" in message:
        message["tool_calls"] = _calls(parsed(message["tool_calls"], "tool_calls"))
    elif value.get("content") is None:
        raise ValueError(f'no "content" and no "tool_calls", only {list(message)}')
    return message | {"content": _text(message.get("content", ""))}


def _choice(given: Message, message: Message) -> Message:
    """Put the many ways to say what is learnt into a "weight" and "learnt spans"."""
    content, is_answer = message["content"], message["role"] == "assistant"
    # Tables give every message a weight, which OpenAI's format reads on answers alone.
    whole = _switch(given if is_answer else given | {"weight": None}, default=is_answer)
    spans = [(0, len(content))] * whole
    if details := next((given[key] for key in DETAILS if not is_empty(given.get(key))), None):
        spans = _detailed(parsed(details, DETAILS[0])) if _switch(given, default=True) else []
    elif isinstance(parts := given.get("content"), list) and parts:
        ends = pairwise(accumulate((len(part["text"]) for part in parts), initial=0))
        chosen = [_switch(part, default=whole) for part in parts]
        if chosen != [whole] * len(parts):
            spans = list(compress(ends, chosen))
    if not spans or (is_answer and spans == [(0, len(content))]):
        return {"weight": 0} if is_answer and not spans else {}
    return {SPANS: spans, "weight": 1}


def _switch(owner: Message, default: bool) -> bool:
    given = {key: owner[key] for key in SWITCHES if not is_empty(owner.get(key))}
    for key, value in given.items():
        if value not in (0, 1):
            raise ValueError(f'"{key}" must be true, false, 0 or 1')
    return all(given.values()) if given else default


def _detailed(details: Any) -> list[Span]:
    try:
        return [
            (int(each["begin_offset"]), int(each["end_offset"]) + 1)
            for each in details
            if each["train"]
        ]
    except (TypeError, KeyError, ValueError, OverflowError):
        raise ValueError(
            f'"{DETAILS[0]}" must be a list, each with "begin_offset", "end_offset" and "train"'
        ) from None


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise ValueError('"content" must be a string, or a list of parts that all have a "text"')


def _calls(calls: object) -> list[dict[str, Any]]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise ValueError('"tool_calls" must be a list of objects')
    for call in calls:
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError('a tool call has no "name"')
        # A template would quote a string of JSON a second time.
        function["arguments"] = parsed(function.get("arguments") or {}, "arguments")
    return calls
