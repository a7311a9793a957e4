"""Reading data as the loop does, without a trainer."""

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

from callback_trainer import TrainerConfig
from callback_trainer.data.loaders import make_loader
from callback_trainer.data.source import END
from callback_trainer.data.splits import Splits
from callback_trainer.distributed.comm import Ranks


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, dtype=torch.float64).item()
    return float(generator.random())


def noise_for(rows, generator):
    """A `collate_fn`, kept where a spawned worker can import it."""
    return torch.tensor([draw(generator) for _ in rows], dtype=torch.float64)


class Draws(Dataset):
    """Each of its twelve examples is the next number of its own generator."""

    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return draw(self.generator)


def source_of(data, **settings):
    loader = make_loader(data, "train", TrainerConfig(**settings), 0, None, False)
    return Splits(0, "auto", Ranks(), pytest.fail).source_for(loader, "train")


def read(source, batches=1000, epoch=0):
    source.open(epoch)
    seen = []
    while len(seen) < batches and (batch := source.next()) is not END:
        source.commit(1)
        seen.append(batch.tolist())
    return [value for batch in seen for value in batch]


def resumed(earlier, source, changed=False):
    source.load_state_dict(earlier.state_dict())
    if changed:
        source.continue_after_change(earlier.fingerprint())
    return source
