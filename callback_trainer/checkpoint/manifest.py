"""`manifest.json`: a saved folder's kind, step, format version and checksums."""

import contextlib
import errno
import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..config.run_files import refuse_url
from .errors import CheckpointError, DamagedCheckpoint

FORMAT = "callback_trainer"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
_NO_FSYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)
"""What network and FUSE mounts answer when they cannot flush a folder, or anything."""


@dataclass(frozen=True)
class Manifest:
    """What a saved folder is. `finite` is `None` where nobody has judged, as in version 1."""

    kind: str
    step: int
    metrics: dict[str, float]
    files: dict[str, dict[str, int]]
    finite: bool | None = None

    def write(self, folder: Path) -> None:
        content = asdict(self)
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "crc32": _own_crc(content)}
        (folder / MANIFEST).write_text(json.dumps(header | content, indent=1), encoding="utf-8")
        sync(folder / MANIFEST)


def _own_crc(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST
    if not folder.is_dir():
        refuse_url(folder)
        raise CheckpointError(f"{folder} is no checkpoint: there is no such folder.")
    try:
        return parse_manifest(file.read_bytes(), str(file))
    except FileNotFoundError:
        raise DamagedCheckpoint(
            f"{folder} is no checkpoint: it has no {MANIFEST}. A checkpoint is a folder such as "
            "RUN/checkpoints/step-100."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from error


def parse_manifest(data: bytes, file: str) -> Manifest:
    try:
        content = json.loads(data)
        name, version = content.pop("format"), content.pop("format_version")
        is_known = name == FORMAT and 1 <= version <= FORMAT_VERSION
        is_newer = name == FORMAT and version > FORMAT_VERSION
        if is_known and content.pop("crc32") == _own_crc(content):
            return Manifest(**content)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        is_newer = False
    if is_newer:
        raise CheckpointError(
            f"{file} has format version {version}, which is newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade callback_trainer."
        )
    raise DamagedCheckpoint(f"{file} is damaged.")


def verify(folder: Path) -> Manifest:
    """Check every byte of a saved folder."""
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        file = folder / name
        if not file.is_file():
            raise DamagedCheckpoint(f"{file} is missing.")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise DamagedCheckpoint(f"{file} has {size} bytes, not {expected['bytes']}.")
        try:
            if _crc(file) != expected["crc32"]:
                raise DamagedCheckpoint(f"{file} is damaged: its checksum is wrong.")
        except OSError as error:
            raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from error
    return manifest


def seal(files: list[Path], folder: Path) -> dict[str, dict[str, int]]:
    """Make files durable, and checksum them while the disk works."""
    with ThreadPoolExecutor(1) as pool:
        checksums = pool.map(_crc, files)
        for file in files:
            # safetensors makes its files private. Some mounts have no modes to change.
            with contextlib.suppress(OSError):
                file.chmod(folder.stat().st_mode & 0o666)
            sync(file)
        return {
            file.relative_to(folder).as_posix(): {"bytes": file.stat().st_size, "crc32": checksum}
            for file, checksum in zip(files, checksums, strict=True)
        }


def sync(path: Path) -> None:
    """Make a file or a folder's entries durable, as far as the file system can."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_FSYNC:
            raise
    finally:
        os.close(descriptor)


def _crc(file: Path) -> int:
    checksum, buffer = 0, memoryview(bytearray(1 << 20))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            checksum = zlib.crc32(buffer[:count], checksum)
    return checksum
