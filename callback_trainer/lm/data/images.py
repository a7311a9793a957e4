"""The images of a row, from its columns or from the parts of its turns."""

import base64
import binascii
import functools
import hashlib
import io
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...config.imports import import_extra
from .cells import DataError, as_json, as_plain, is_blank

IMAGE_MARK = "<image>"
"""Where an image stands in the text of a turn."""
_COLUMNS = ("images", "image", "image_paths", "image_path", "image_url")
_CHATS = ("messages", "conversations", "prompt", "completion")
_PART_TYPES = ("image", "image_url", "input_image")
_PART_SOURCES = ("image", "path", "url", "image_url")


class RowImage:
    """An image that is not decoded: the path of its file, or the content of one."""

    def __init__(self, source: Path | bytes, where: str) -> None:
        self.source, self.where = source, where

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of its content, wherever that is kept."""
        return _digest(self.read())

    def read(self) -> bytes:
        try:
            return self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        except (OSError, ValueError) as error:
            raise self._unreadable(getattr(error, "strerror", None) or error) from None

    def load(self) -> Any:
        """As an upright PIL image in RGB."""
        content, pillow = self.read(), import_extra("PIL.Image", "hf")
        if _digest(content) != self.fingerprint:
            raise DataError(
                f"{self.where}: {self.source!s} has changed since the run began. Bring it back."
            )
        try:
            return _upright(pillow.open(io.BytesIO(content)))
        except pillow.UnidentifiedImageError:
            raise self._unreadable("it is in no known format") from None
        except Exception as error:  # decoders raise whatever they like
            raise self._unreadable(error) from None

    def _unreadable(self, cause: object) -> DataError:
        name = f"the image {self.source}" if isinstance(self.source, Path) else "an image"
        return DataError(f"{self.where}: cannot read {name}: {cause}. Mend it, or remove the row.")

    def __str__(self) -> str:
        """What it adds to the words of its row, by which `eval_share` tells rows apart."""
        return self.fingerprint

    def __repr__(self) -> str:
        source = f"{len(self.source):,} bytes" if isinstance(self.source, bytes) else self.source
        return f"RowImage({source})"


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def _upright(image: Any) -> Any:
    return import_extra("PIL.ImageOps", "hf").exif_transpose(image).convert("RGB")


def take_images(
    cells: dict[str, Any], ignored: Collection[str], where: str, folder: Path
) -> list[RowImage]:
    """Take the images out of `cells`. One that was part of a turn leaves `IMAGE_MARK` there."""
    in_turns: list[Any] = []
    for name in _CHATS:
        if name in cells and name not in ignored:
            cells[name] = _with_marks(cells[name], name, in_turns, where)
    filled = [name for name in _COLUMNS if name not in ignored and not is_blank(cells.get(name))]
    if filled and in_turns:
        raise DataError(
            f"{where}: there are images both in the turns and in `{filled[0]}`. Keep one of the "
            f"two, or set `ignore_columns: [{filled[0]}]`."
        )
    return as_images(cells.pop(filled[0]) if filled else in_turns, where, folder)


def _with_marks(chat: Any, column: str, found: list[Any], where: str) -> Any:
    turns = as_plain(chat)
    if isinstance(chat, str) and column in ("messages", "conversations") and not is_blank(chat):
        turns = as_json(chat, f"{where}: `{column}` must be a list of turns")
    if not isinstance(turns, list):
        return chat

    def marked(turn: Any) -> Any:
        parts = as_plain(turn.get("content")) if isinstance(turn, Mapping) else None
        if not isinstance(parts, list):
            return turn
        return {**turn, "content": [_part_with_mark(part, found, where) for part in parts]}

    return list(map(marked, turns))


def _part_with_mark(part: Any, found: list[Any], where: str) -> Any:
    if not isinstance(part, Mapping) or part.get("type") not in _PART_TYPES:
        return part
    given = {key: value for key, value in part.items() if not is_blank(value)}
    found += [given[key] for key in _PART_SOURCES if key in given][:1]
    # An `index` of 0 is a filler in many data sets. Any other might ask for another order.
    others = given.keys() - {"type", "detail", *_PART_SOURCES}
    if unread := sorted(key for key in others if (key, given[key]) != ("index", 0)):
        raise DataError(
            f"{where}: an image has `{unread[0]}`, which would not be followed. Remove it. Images "
            "fill their places in order, and the processor decides their size."
        )
    return {"type": "text", "text": IMAGE_MARK}


def as_images(value: Any, where: str, folder: Path = Path()) -> list[RowImage]:
    """From one image or a list of them. Paths are relative to `folder`."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):  # a list in a table's cell
        value = as_json(value, f"{where}: the images must be a list of paths")
    if is_blank(value):
        return []
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return [_as_image(item, where, folder) for item in (value if is_list else [value])]


def _as_image(value: Any, where: str, folder: Path) -> RowImage:
    if isinstance(value, RowImage):
        return value
    if isinstance(value, Mapping):  # as `datasets` and OpenAI spell it
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return RowImage(value, where)
    if isinstance(value, str | Path):
        return RowImage(_named(str(value), where, folder), where)
    if isinstance(value, import_extra("PIL.Image", "hf").Image):
        file = io.BytesIO()
        try:
            _upright(value).save(file, "PPM")  # unlike a compressed format, the same bytes anywhere
        except OSError as error:
            raise DataError(f"{where}: cannot read an image: {error}. Remove the row.") from None
        return RowImage(file.getvalue(), where)
    raise DataError(f"{where}: an image is a path, bytes or a PIL image, not {value!r:.60}.")


def _named(name: str, where: str, folder: Path) -> Path | bytes:
    if name.startswith("data:"):
        try:
            return base64.b64decode(name.partition(",")[2])
        except (binascii.Error, ValueError):
            raise DataError(f"{where}: the image {name:.40}... is not valid base64.") from None
    name = name.removeprefix("file://")
    if "://" in name:
        raise DataError(f"{where}: images are not fetched from URLs. Download it, and give a path.")
    return (folder / Path(name).expanduser()).absolute()
