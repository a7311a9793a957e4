"""Other data has another fingerprint, and the same data in a new job has the same."""

import json
import random
import shutil
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data as td

from callback_trainer import TrainerConfig
from callback_trainer.data.fingerprint import difference, take_fingerprint
from callback_trainer.data.loaders import make_loader

X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))


def fingerprint(data, **settings):
    loader = make_loader(data, "train", TrainerConfig(**settings), 0, None, False)
    return json.loads(json.dumps(take_fingerprint(loader), allow_nan=False))


def targets(fold):
    y = X.sum(1)
    y[37] += fold
    return y


class Held(td.Dataset):
    def __init__(self, fold):
        self.columns = {"x": X.numpy(), "y": targets(fold).tolist()}
        self.generator, self.reads = np.random.default_rng(), []

    def __len__(self):
        return 64

    def __getitem__(self, index):
        raise AssertionError("no example may be fetched")


class Computed(Held):
    def __init__(self, fold, seed=None):
        self.fold, self.seed = fold, random.SystemRandom().random() if seed is None else seed


class Stated(Held):
    def __init__(self, fold):
        self.fingerprint, self.scratch = f"fold {fold}", torch.rand(64)


class Stream(td.IterableDataset):
    def __init__(self, fold):
        self.rows, self.order = targets(fold), np.random.default_rng().permutation(64)

    def __iter__(self):
        raise AssertionError("no example may be fetched")

    def state_dict(self):
        return {"order": self.order}


class Chosen(Held):
    def __init__(self, target, seed, batch_size=8):
        super().__init__(0)
        self.target, self.seed, self.batch_size = target, seed, batch_size


def enclosing(fold):
    y = targets(fold)

    class Enclosed(td.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return y[index]

    return Enclosed()


def generate(rows):
    yield from rows


def table(fold):
    return datasets.Dataset.from_dict({"x": X.tolist(), "y": targets(fold).tolist()})


def pairs():
    return td.TensorDataset(X, targets(0))


KINDS = {
    "tensor": targets,
    "bfloat16": lambda fold: targets(fold).bfloat16(),
    "tensors": lambda fold: td.TensorDataset(X, targets(fold)),
    "list": lambda fold: [{"x": x, "y": y} for x, y in zip(X, targets(fold), strict=True)],
    "texts": lambda fold: [f"a/b {n + fold * (n == 9)}" for n in range(64)],
    "held": Held,
    "computed": Computed,
    "stated": Stated,
    "chosen": lambda fold: Chosen("xy"[fold], random.SystemRandom().random()),
    "enclosed": enclosing,
    "objects": lambda fold: [SimpleNamespace(y=y) for y in targets(fold)],
    "images": lambda fold: [torch.full((3, 200, 200), fold + 0.5)] * 5000,
    "subset": lambda fold: td.Subset(pairs(), range(fold, 64, 2)),
    "concatenated": lambda fold: td.ConcatDataset([pairs(), Held(fold)]),
    "sampler": lambda fold: td.DataLoader(pairs(), 4, sampler=td.SubsetRandomSampler([fold, 5])),
    "indices": lambda fold: td.DataLoader(pairs(), 4, sampler=[fold, 5]),
    "datasets": table,
    "datasets selected": lambda fold: table(0).select(range(fold, 64, 2)),
    "datasets transformed": lambda fold: table(fold).with_transform(lambda rows: 1 / 0),
    "datasets stream": lambda fold: table(fold).to_iterable_dataset().shuffle(buffer_size=4),
    "stream": Stream,
    "generator": lambda fold: generate(targets(fold)),
    "iterator": lambda fold: iter(targets(fold).tolist()),
    "huge": lambda fold: torch.full((1, 1, 1), float(fold)).expand(10**9, 1000, 1000),
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_other_data_differs(kind):
    first, again, other = (fingerprint(KINDS[kind](fold)) for fold in (0, 0, 1))
    assert difference(first, again) is None
    assert difference(first, other) is not None


def test_the_difference_is_put_in_words():
    assert difference(fingerprint(X[:60]), fingerprint(X)) == "had 60 examples, and has 64"
    words = difference(fingerprint(Computed(0)), fingerprint(Computed(1)))
    assert words == "had data.fold = 0, and has 1"


def test_batching_rounding_and_the_container_do_not_count():
    first = fingerprint(X)
    assert difference(first, fingerprint(X, batch_size=3, num_workers=2, shuffle=False)) is None
    assert difference(first, fingerprint(torch.nextafter(X, X + 1))) is None
    assert difference(first, fingerprint(td.TensorDataset(X))) is None
    assert difference(first, fingerprint(td.TensorDataset(-X))) is not None


def test_a_setting_may_follow_the_batch_size():
    prints = [fingerprint(Chosen("x", 0, size), batch_size=size) for size in (4, 8)]
    assert difference(*prints) is None


def test_files_count_by_their_content_wherever_they_lie(tmp_path):
    (tmp_path / "old").mkdir()
    for n in range(4):
        (tmp_path / "old" / f"{n}.txt").write_text(str(n))
    first = fingerprint(sorted((tmp_path / "old").iterdir()))
    shutil.move(tmp_path / "old", tmp_path / "new")
    files = sorted((tmp_path / "new").iterdir())
    assert difference(first, fingerprint(files)) is None
    files[2].write_text("9")
    assert difference(first, fingerprint(files)) is not None


def test_shares_of_other_numbers_of_processes_are_not_compared():
    whole = fingerprint(X) | {"processes": 1, "sharded": False}
    halves = [fingerprint(x[::2]) | {"processes": 2, "sharded": True} for x in (X, -X)]
    assert difference(whole, halves[0]) is None
    assert difference(*halves) is not None


def test_an_iterator_keeps_its_examples():
    rows = generate([1, 2, 3])
    fingerprint(rows)
    assert list(rows) == [1, 2, 3]
