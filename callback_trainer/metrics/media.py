"""What can be logged besides numbers: images, histograms, texts and tables."""

import csv
import io
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.credentials import redact
from ..config.imports import import_extra
from ..distributed.dtensor import is_sharded
from ..errors import TrainingError

Cell = str | int | float | None
_CHANNELS = (1, 3, 4)
_FORMULA_STARTS = ("=", "+", "-", "@", "'")


class Media(ABC):
    """A logged value that goes into a file of its own, and not into metrics.jsonl."""

    suffix: ClassVar[str]

    @abstractmethod
    def encode(self) -> bytes:
        """The content of its file in the run folder."""


class Image(Media):
    """A picture to log: a tensor, an array, a Pillow image or a matplotlib figure.

    A tensor or an array has one, three or four channels, first or last, or none. A batch of
    pictures becomes a grid. Values run from 0 to 1, or to 255 for `uint8`. Any others are scaled
    so that they run from black to white.
    """

    suffix = ".png"

    def __init__(self, picture: Any) -> None:
        pillow = import_extra("PIL.Image", "plot")
        if hasattr(picture, "savefig"):
            drawn = io.BytesIO()
            picture.savefig(drawn, format="png")
            picture = pillow.open(drawn)
        if isinstance(picture, pillow.Image):
            picture = np.array(picture.convert("RGBA")).transpose(2, 0, 1)
        grid = _grid(_as_bytes(_as_batch(_on_host(picture, "An Image"))))
        self.pixels: Any = grid.permute(1, 2, 0).contiguous().numpy()
        """An array of `uint8`, by row, column and channel (RGB or RGBA)."""

    def encode(self) -> bytes:
        file = io.BytesIO()
        import_extra("PIL.Image", "plot").fromarray(self.pixels).save(file, format="png")
        return file.getvalue()


class Histogram(Media):
    """The distribution of a tensor's, an array's or a list's values, to log in `bins` bins."""

    suffix = ".json"

    def __init__(self, values: Any, bins: int = 64) -> None:
        every = _on_host(values, "A Histogram").flatten().double()
        finite = every[every.isfinite()]
        counts, edges = torch.histogram(finite, bins)
        self.counts: list[int] = counts.long().tolist()
        self.edges: list[float] = edges.tolist()
        """One more than there are counts."""
        self.sum, self.sum_of_squares = float(finite.sum()), float(finite.square().sum())
        self.not_finite = len(every) - len(finite)
        """How many values are NaN or infinite, and so in no bin."""

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()


class Text(Media):
    """A text to log. It is shown as it is, and never as Markdown or HTML."""

    suffix = ".txt"

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TrainingError(f"Text takes a string, not a {type(text).__name__}. Use a Table.")
        self.text = _storable(text)

    def encode(self) -> bytes:
        return self.text.encode()


class Table(Media):
    """Rows to log: dicts, or sequences with the names of their `columns`.

    In its CSV file, a text that a spreadsheet would take for a formula starts with an apostrophe.
    """

    suffix = ".csv"

    def __init__(self, rows: Iterable[Any], columns: Sequence[Any] | None = None) -> None:
        rows = list(rows)
        if columns is None:
            if not all(isinstance(row, Mapping) for row in rows):
                raise TrainingError("A Table needs dicts as rows, or columns=[...] to name them.")
            columns = list(dict.fromkeys(name for row in rows for name in row))
        self.columns = [_storable(str(name)) for name in columns]
        self.rows = [_cells(row, columns) for row in rows]

    def encode(self) -> bytes:
        file = io.StringIO()
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_no_formula, self.columns))
        writer.writerows(map(_no_formula, row) for row in self.rows)
        return file.getvalue().encode()


def split_media(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Media]]:
    """The values that belong in a log record, and the media."""
    media = {name: value for name, value in values.items() if isinstance(value, Media)}
    return {name: value for name, value in values.items() if name not in media}, media


def _on_host(values: Any, what: str) -> Tensor:
    if not isinstance(values, Tensor):
        return torch.from_numpy(np.array(values))
    if is_sharded(values):  # gathering it here would hang unless all processes log it
        raise TrainingError(
            f"{what} needs a whole tensor, and this one is sharded. Pass tensor.full_tensor(), "
            "which all processes must call."
        )
    return values.detach().to_dense().to("cpu", copy=True)


def _as_batch(pictures: Tensor) -> Tensor:
    """By picture, channel, row and column."""
    if 2 <= pictures.dim() <= 4 and pictures.numel():
        batch = pictures.reshape((1,) * (4 - pictures.dim()) + pictures.shape)
        if batch.shape[1] in _CHANNELS:
            return batch
        if batch.shape[3] in _CHANNELS:
            return batch.permute(0, 3, 1, 2)
    raise TrainingError(
        f"An Image cannot be made of shape {tuple(pictures.shape)}. Give it (height, width), "
        "(channels, height, width) or (pictures, channels, height, width), with 1, 3 or 4 channels."
    )


def _as_bytes(batch: Tensor) -> Tensor:
    if batch.dtype == torch.uint8:
        return batch
    batch = batch.double()
    finite = batch[batch.isfinite()]
    if len(finite) and (finite.min() < 0 or finite.max() > 1):
        batch = (batch - finite.min()) / (finite.max() - finite.min())
    return (batch.nan_to_num(0, 1, 0) * 255).round().to(torch.uint8)


def _grid(batch: Tensor) -> Tensor:
    """One picture in colour, with the batch's in rows."""
    batch = batch.expand(-1, max(3, batch.shape[1]), -1, -1)
    per_row = math.ceil(math.sqrt(len(batch)))
    rows = [torch.cat(list(row), dim=2) for row in batch.split(per_row)]
    rows[-1] = F.pad(rows[-1], (0, rows[0].shape[2] - rows[-1].shape[2]))
    return torch.cat(rows, dim=1)


def _storable(text: str) -> str:
    """Without secrets, and without the lone surrogates that no file can hold."""
    return redact(text).encode(errors="backslashreplace").decode()


def _cells(row: Any, columns: Sequence[Any]) -> list[Cell]:
    values: Any = [row.get(name) for name in columns] if isinstance(row, Mapping) else row
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    plain = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if len(plain) != len(columns):
        raise TrainingError(f"A Table of {len(columns)} columns has a row of {len(plain)} cells.")
    if any(isinstance(value, Media) for value in plain):
        raise TrainingError("A Table holds numbers and strings. Log other media under own names.")
    return [v if isinstance(v, int | float | None) else _storable(str(v)) for v in plain]


def _no_formula(cell: Cell) -> Cell:
    """An apostrophe gets another too, so that removing the first always gives the text back."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_risky else cell
