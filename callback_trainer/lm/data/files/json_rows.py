"""JSON Lines and JSON, one row at a time, so that neither is ever whole in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..cells import MAX_ROW_CHARACTERS, DataError, SpeltNumber, too_long
from .lines import read_pieces

_PIECE = 1 << 16
_MAX_ESCAPED = 7 * MAX_ROW_CHARACTERS  # JSON may spend six characters on one
_WRAPPER = re.compile(r'\{\s*"(data|rows|train|examples|records)"\s*:\s*(?=\[)')
_SPACE = re.compile(r"\s*")


class _Pairs(dict[str, Any]):
    """An object that remembers keys which it was given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


_DECODER = json.JSONDecoder(
    object_pairs_hook=_Pairs, parse_float=SpeltNumber, parse_constant=SpeltNumber
)


class _Cursor:
    """A place in a JSON file, of which only the text from there on is held."""

    def __init__(self, path: Path) -> None:
        self.path, self._pieces = path, read_pieces(path, _PIECE)
        self.text, self.at, self.line = "", 0, 1

    def read_more(self) -> bool:
        added, size = [], 0
        for _, piece in self._pieces:
            added.append(piece)
            size += len(piece)
            if size >= max(_PIECE, len(self.text) - self.at):
                break
        self.text, self.at = self.text[self.at :] + "".join(added), 0
        return bool(added)

    def move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while True:
            self.move_to(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def row(self) -> tuple[str, list[tuple[str, Any]]]:
        if self.peek() != "{":
            found = (
                repr(self.text[self.at : self.at + 30].partition("\n")[0])
                if self.peek()
                else "the end"
            )
            raise DataError(
                f'{self.where}: expected a row such as {{"text": "..."}}, but found {found}.'
            )
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise DataError(f"{self.where}: the row nests too deeply. Flatten it.") from None
            except ValueError as error:
                cause, position = getattr(error, "msg", str(error)), getattr(error, "pos", self.at)
                cut_short = cause.startswith("Unterminated") or position > len(self.text) - 12
                if cut_short and len(self.text) - self.at > _MAX_ESCAPED:
                    raise too_long(self.where) from None
                lines = self.text.count("\n", self.at, position)
                if not (cut_short and self.read_more()):
                    later = f" on line {self.line + lines}" if lines else ""
                    raise DataError(
                        f"{self.where}: the row is not valid JSON: "
                        f"{cause.removesuffix(' at')}{later}."
                    ) from None
            else:
                where = self.where
                self.move_to(end)
                return where, value.pairs


def read_json(path: Path) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    """Objects one after another, a list of them, or such a list under a key like `data`."""
    cursor = _Cursor(path)
    cursor.peek()
    if wrapper := _WRAPPER.match(cursor.text, cursor.at):
        cursor.move_to(wrapper.end())
    in_list = cursor.take("[")
    while not cursor.take("]") if in_list else cursor.peek():
        yield cursor.row()
        cursor.take(",")
    if (wrapper and not cursor.take("}")) or cursor.peek():
        raise DataError(f"{cursor.where}: more follows the list of rows. Keep only the list.")
