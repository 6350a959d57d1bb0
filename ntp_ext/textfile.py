"""Reading a text file as people save it."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path

TOKEN_RULES = 2  # the version of the rules that turn files into tokens
MAX_BYTES = 1 << 30
CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")  # all but white space, ^Z and escape


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte-order mark, and make each line end `\\n`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(path)
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise _too_large(path)
    encoding = _encoding(data)
    try:
        text = _tidy(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _tidy(data[: error.start].decode(encoding)).count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: not {encoding.upper()} text. Save it as uncompressed UTF-8"
        ) from error
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise ValueError(
            f"{path}, line {line}: a NUL character, as in a binary file or in UTF-16 without a "
            "byte-order mark. Save it as UTF-8"
        )
    return text


def looks_like_text(head: bytes) -> bool:
    """Tell whether a file is text from its first bytes, which may end inside a character."""
    try:
        return not CONTROL.search(codecs.getincrementaldecoder(_encoding(head))().decode(head))
    except UnicodeDecodeError:
        return False


def _encoding(data: bytes) -> str:
    """Go by the byte-order mark alone. A guess from NUL bytes would take tokens for text."""
    return name if (name := json.detect_encoding(data)) in ("utf-16", "utf-32") else "utf-8"


def _too_large(path: Path) -> ValueError:
    return ValueError(
        f"{path} is over the limit of {MAX_BYTES >> 30} GiB for text and JSON Lines. "
        "Tokenize it into a token file, which has no limit"
    )


def _tidy(text: str) -> str:
    """Unify line ends, and drop DOS's final ^Z and the byte-order marks of joined files."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
