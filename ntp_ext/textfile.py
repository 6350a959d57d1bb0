"""Reading a text file as people save it."""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

TOKEN_RULES = 2  # the version of the rules that turn files into tokens
MAX_BYTES = 1 << 30
BLOCK = 1 << 20  # bytes decoded at a time
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the decoder turns bad bytes into those surrogates
CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")  # all but white space, ^Z and escape


def read_text(path: Path) -> str:
    """Read a whole file of up to `MAX_BYTES`, as `decoded` does."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(path)
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise _too_large(path)
    return "".join(decoded(io.BytesIO(data), str(path)))


def decoded(file: IO[bytes], name: str) -> Iterator[str]:
    """Yield blocks of UTF-8, or UTF-16 or UTF-32 with a byte-order mark, with `\\n` line ends."""
    data = file.read(BLOCK)
    encoding = _encoding(data)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    line, held, is_first = 1, "", True
    while data or held or decoder.getstate()[0]:
        try:
            text = held + decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise _not_text(name, f"line {line} or later", encoding) from error
        # What the next block may go on with waits for it.
        ready = text.rstrip("\r\n\ufeff\x1a") if data else text.removesuffix("\x1a")
        held, ready = text[len(ready) :] if data else "", _tidy(ready)
        if is_first and ready:
            ready, is_first = ready.lstrip("\ufeff"), False
        if found := NOT_TEXT.search(ready):
            where = "line " + str(line + ready.count("\n", 0, found.start()))
            if found[0] != "\0":
                raise _not_text(name, where, encoding)
            raise ValueError(
                f"{name}, {where}: a NUL character, as in a binary file or in UTF-16 without a "
                "byte-order mark. Save it as UTF-8"
            )
        line += ready.count("\n")
        yield ready
        data = data and file.read(BLOCK)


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
    return ValueError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB")


def _not_text(name: str, where: str, encoding: str) -> ValueError:
    return ValueError(f"{name}, {where}: not {encoding.upper()} text. Save it as UTF-8")


def _tidy(text: str) -> str:
    """Unify line ends, and drop the byte-order marks of joined files."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")
