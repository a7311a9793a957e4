"""Loaders as transformers makes them: its default collator, and only the model's columns."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler
from transformers.trainer_pt_utils import get_length_grouped_indices
from transformers.trainer_utils import RemoveColumnsCollator

from ..config.errors import ConfigError
from ..data.digest import is_instance
from ..data.iteration import Shuffled
from ..randomness import derive_seed

Draw = Callable[..., Iterable[Any]]


def default_collator(processing_class: Any) -> Any:
    pads = (transformers.PreTrainedTokenizerBase, transformers.SequenceFeatureExtractor)
    if isinstance(processing_class, pads):
        return transformers.DataCollatorWithPadding(processing_class)
    return transformers.default_data_collator


def columns_of(model: nn.Module, label_names: list[str]) -> list[str]:
    """Those that the model takes, and those that a collator turns into its labels."""
    return [*inspect.signature(model.forward).parameters, "label", "label_ids", *label_names]


def loader_of(
    dataset: Any, collator: Any, columns: list[str], args: Any, is_training: bool
) -> DataLoader[Any]:
    """For the whole job: the loop gives each process its share of the batches."""
    sampler = _training_order(dataset, args) if is_training else None
    if args.remove_unused_columns and is_instance(dataset, "datasets", "Dataset"):
        dataset = _with_only(columns, dataset)
    elif args.remove_unused_columns:
        collator = RemoveColumnsCollator(collator, columns)
    return DataLoader(
        dataset,
        args.train_batch_size if is_training else args.per_device_eval_batch_size,
        sampler=sampler,
        collate_fn=collator,
        drop_last=is_training and args.dataloader_drop_last,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
    )


def _with_only(columns: list[str], dataset: Any) -> Any:
    unused = [name for name in dataset.column_names if name not in columns]
    if unused == dataset.column_names:
        raise ConfigError(
            f"The model takes none of the dataset's columns, which are {', '.join(unused)}. "
            "Tokenize the dataset, or set remove_unused_columns=False if the collator reads them."
        )
    return dataset.remove_columns(unused) if unused else dataset


def _training_order(dataset: Any, args: Any) -> Any:
    strategy = args.train_sampling_strategy
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        if strategy == "group_by_length":
            raise ConfigError(
                "A stream cannot be grouped by length. Unset train_sampling_strategy."
            )
        return None
    if strategy == "sequential":
        return None
    if strategy == "random" and args.data_seed is None:
        return Shuffled(dataset, args.seed)
    draw: Draw = functools.partial(torch.randperm, len(dataset), device="cpu")
    if strategy == "group_by_length":
        lengths = _lengths(dataset, args.length_column_name)
        window = args.train_batch_size * args.gradient_accumulation_steps
        draw = functools.partial(get_length_grouped_indices, lengths, window)
    return SeededOrder(draw, len(dataset), args.seed if args.data_seed is None else args.data_seed)


def _lengths(dataset: Any, column: str) -> list[int]:
    if column in getattr(dataset, "column_names", ()):
        return list(dataset[column])
    inputs = (
        name for name in ("input_ids", "input_values", "input_features") if name in dataset[0]
    )
    if (name := next(inputs, None)) is None:
        raise ConfigError(f"To group by length, give the dataset a column named {column!r}.")
    return [len(dataset[index][name]) for index in range(len(dataset))]


class SeededOrder(Sampler[int]):
    """An order that `draw(generator=...)` makes anew for each epoch, from a seed of its own."""

    def __init__(self, draw: Draw, size: int, seed: int) -> None:
        self._draw, self._size, self._seed, self._epoch = draw, size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "order", self._epoch))
        return map(int, self._draw(generator=generator))

    def __len__(self) -> int:
        return self._size
