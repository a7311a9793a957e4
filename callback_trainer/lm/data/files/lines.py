"""Reading a text file in bounded pieces, in whichever Unicode encoding it was saved."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..cells import MAX_ROW_CHARACTERS, DataError, too_long

# Bytes that did not decode, and the line break of UTF-16 that was read in the wrong byte order.
_NOT_TEXT = re.compile("[\udc80-\udcff\u0a00]")


def read_pieces(path: Path, size: int) -> Iterator[tuple[int, str]]:
    """Lines with their numbers, ending in `\\n` whatever the file has; longer ones in pieces."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    number, at_start = 1, True
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        while True:
            try:
                piece = file.readline(size)
            except UnicodeDecodeError:
                piece = "\udc80"
            if not piece:
                return
            if "\x00" in piece:
                raise DataError(
                    f"{path}, line {number}: there is a NUL character. Remove it, or save the "
                    "file as UTF-8."
                )
            if _NOT_TEXT.search(piece):
                raise DataError(
                    f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
                )
            # Files that were joined have a byte-order mark where each began.
            yield number, piece.removeprefix("\ufeff") if at_start else piece
            at_start = piece.endswith("\n")
            number += at_start


def read_lines(path: Path) -> Iterator[str]:
    for number, line in read_pieces(path, MAX_ROW_CHARACTERS + 2):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise too_long(f"{path}, line {number}")
        yield line
