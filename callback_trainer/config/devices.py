"""The spellings of `device`."""

import re
from typing import NamedTuple


class DeviceChoice(NamedTuple):
    """A kind of device, and the GPUs that were listed for it."""

    kind: str
    indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}:{','.join(map(str, self.indices))}" if self.indices else self.kind


def parse_device(value: object) -> DeviceChoice:
    if isinstance(value, list | tuple):  # [0, 1] or [cuda:0, cuda:1]
        value = "cuda:" + ",".join(re.sub(r"(?i)^(cuda|gpu):", "", str(item)) for item in value)
    text = str(value).lower().replace(" ", "")
    if text in ("auto", "cpu", "mps"):
        return DeviceChoice(text)
    match = re.fullmatch(r"(?:cuda|gpu)(?::(\d+(?:,\d+)*))?", text)
    if not match:
        raise ValueError(f"{value!r} is no device. Use auto, cpu, mps, cuda, cuda:1 or gpu:0,1.")
    indices = tuple(map(int, match[1].split(","))) if match[1] else ()
    if len(set(indices)) < len(indices):
        raise ValueError(f"{value!r} lists a device twice. Each process needs its own.")
    return DeviceChoice("cuda", indices)
