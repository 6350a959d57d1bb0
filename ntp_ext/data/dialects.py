"""ShareGPT, Alpaca, and prompts with completions, as the `messages` that they stand for."""

from __future__ import annotations

from typing import Any

from ntp_ext.data.messages import Message, parsed
from ntp_ext.data.rows import Row, is_empty

SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}


def messages_of(row: Row, kind: str) -> Any:
    """Give a row's conversation, to be checked as `messages` are."""
    if kind == "messages":
        return row[kind]
    messages = {"conversations": _sharegpt, "instruction": _alpaca, "prompt": _completion}[kind](
        row
    )
    if is_empty(row.get("system")):
        return messages
    system = _message("system", row, "system")
    return messages if messages[:1] == [system] else [system, *messages]


def _sharegpt(row: Row) -> list[Any]:
    turns = parsed(row["conversations"], "conversations")
    if not isinstance(turns, list):
        raise ValueError('"conversations" must be a list of objects with a "from" and a "value"')
    return list(map(_turn, turns))


def _turn(turn: Any) -> Any:
    if not isinstance(turn, dict) or not isinstance(speaker := turn.get("from"), str):
        return turn  # many files have roles and contents under this name
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if speaker == "function_call":  # LLaMA-Factory's
        calls = parsed(turn.get("value"), "value")
        calls = calls if isinstance(calls, list) else [calls]
        wrapped = [{"type": "function", "function": call} for call in calls]
        return rest | {"role": "assistant", "tool_calls": wrapped}
    return rest | {"role": SPEAKERS.get(speaker, speaker), "content": turn.get("value")}


def _alpaca(row: Row) -> list[Message]:
    history = [] if is_empty(row.get("history")) else parsed(row["history"], "history")
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise ValueError('"history" must be a list of pairs, each an instruction and its answer')
    roles = "user", "assistant"
    earlier = [{"role": r, "content": c} for p in history for r, c in zip(roles, p, strict=True)]
    parts = (_text(row, key) for key in ("instruction", "input") if not is_empty(row.get(key)))
    return [*earlier, {"role": "user", "content": "\n\n".join(parts)}, *_answer(row, "output")]


def _completion(row: Row) -> list[Any]:
    if not isinstance(row["prompt"], list):
        return [_message("user", row, "prompt"), *_answer(row, "completion")]
    # Only the completion is learnt, as in TRL.
    context = [each | {"weight": 0} if isinstance(each, dict) else each for each in row["prompt"]]
    return [*context, *_answer(row, "completion")]


def _answer(row: Row, key: str) -> list[Any]:
    """Give the answer, or none for a cell that was left empty."""
    if is_empty(row[key]):
        return []
    return row[key] if isinstance(row[key], list) else [_message("assistant", row, key)]


def _message(role: str, row: Row, key: str) -> Message:
    return {"role": role, "content": _text(row, key)}


def _text(row: Row, key: str) -> str:
    if not isinstance(text := row[key], str):
        raise ValueError(f'"{key}" must be a string, and is {str(text)[:40]}')
    return text
