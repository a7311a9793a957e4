"""Folders of data, and data sets on the Hub, as `datasets` divides them into splits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....config.imports import import_extra
from ...config import DatasetSplit
from ..cells import DataError
from .readers import is_readable

_NOT_DATA = ("readme.md", "license.md", "license.txt", "dataset_info.json", "dataset_infos.json")


def open_split(source: DatasetSplit | Path, default_split: str | None, streaming: bool) -> Any:
    """A list of files if we can read them, or else a `datasets.Dataset`, or a stream of one.

    `datasets` guesses the type of each column, and so would make the number 731 of the text 00731.
    A folder of several splits gives `default_split`, unless `source` names one.
    """
    datasets = import_extra("datasets", "hf")
    wanted = source if isinstance(source, DatasetSplit) else DatasetSplit(dataset=str(source))
    split = default_split if isinstance(source, Path) else source.split
    name = wanted.dataset
    if streaming and "[" in (split or ""):
        raise DataError(
            f"A stream has no slice such as {split}. Name a whole split, and set max_steps."
        )
    try:
        if any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            return _choose(saved if isinstance(saved, dict) else {"train": saved}, split, name)
        if Path(name).is_dir():
            builder = datasets.load_dataset_builder(name, wanted.subset)
            splits = {str(key): files for key, files in builder.config.data_files.items()}
            if all(is_readable(Path(file)) for files in splits.values() for file in files):
                _refuse_stray_files(Path(name), splits)
                return list(map(Path, _choose(splits, split, name)))
        if isinstance(source, Path):
            return _choose(datasets.load_dataset(name, streaming=streaming), split, name)
        return datasets.load_dataset(
            name, wanted.subset, split=split, revision=wanted.revision, streaming=streaming
        )
    except DataError:
        raise
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise DataError(f"Cannot load the data set {name}: {cause}") from error


def _choose(splits: Mapping[str, Any], split: str | None, name: str) -> Any:
    if split is None and len(splits) == 1:
        (split,) = splits
    if split is None or split not in splits:
        raise DataError(
            f"{name} has the splits {', '.join(splits)}. Choose one, as in "
            f"{{dataset: {name}, split: {list(splits)[-1]}}}."
        )
    return splits[split]


def _refuse_stray_files(folder: Path, splits: Mapping[str, list[str]]) -> None:
    """`datasets` passes over files of a second kind, and those whose names fit no split."""
    card = folder / "README.md"
    if card.is_file() and b"data_files:" in card.read_bytes():
        return  # the folder says which files are meant
    taken = {Path(file).resolve() for files in splits.values() for file in files}
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
        is_data = is_readable(file) and not is_hidden and file.name.lower() not in _NOT_DATA
        if is_data and file.resolve() not in taken:
            raise DataError(
                f"{file} belongs to none of the splits of {folder} ({', '.join(splits)}). Name the "
                "files to read, in a list or with a glob."
            )
