"""The files of logged media, in `media/step-N/` of the run folder."""

import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from ..checkpoint.errors import writing
from ..checkpoint.folders import set_aside
from .media import Media

MEDIA = "media"
_LONGEST_NAME = 150


def media_path(name: str, media: Media, step: int) -> PurePosixPath:
    """Within the run folder. No name leads out of it, and no two share a file."""
    stem = quote(name, safe="", errors="backslashreplace")
    if len(stem) > _LONGEST_NAME:
        stem = f"{stem[:_LONGEST_NAME]}-{zlib.crc32(stem.encode()):08x}"
    return PurePosixPath(MEDIA, f"step-{step}", stem + media.suffix)


def write_media(run: Path, media: Mapping[str, Media], step: int) -> None:
    for name, each in media.items():
        path = run / media_path(str(name), each, step)
        partial = path.with_name(f".{path.name}.partial")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(each.encode())
            os.replace(partial, path)


def set_aside_later_media(run: Path, step: int, say: Callable[[str], None]) -> None:
    """They belong to a history that the run has left."""
    steps = {path: path.name.removeprefix("step-") for path in (run / MEDIA).glob("step-*")}
    later = [path for path, number in steps.items() if number.isdecimal() and int(number) > step]
    moved = [set_aside(run, path) for path in later]
    if moved:
        say(f"The media of steps after {step} are now in {moved[0].parent}.")
