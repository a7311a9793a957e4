"""Order, workers and batches."""

import collections
import dataclasses

import pytest
import torch
from accelerate.data_loader import DataLoaderShard
from support import Augmented, Linear, Weight, config, floats, linear, points, regression, weights
from torch.utils import data
from tqdm import tqdm

from callback_trainer import ConfigError
from callback_trainer.data.batches import Mover
from callback_trainer.data.loaders import in_order
from callback_trainer.distributed.launch import choose_device


def batches_seen(dataset, **settings):
    seen = []
    linear(
        dataset, ("pre-step", lambda trainer, batch: seen.append(batch.tolist())), **settings
    ).train()
    return seen


def test_shuffling_depends_on_seed_and_epoch_and_covers_each_example_once():
    def order(seed):
        return batches_seen(range(12), shuffle=True, batch_size=12, epochs=2, seed=seed)

    first, second = order(1)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert order(1) == [first, second] != order(2)


class Backwards(data.DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    "loader",
    [
        data.DataLoader(floats(range(5)), 2, drop_last=True),
        data.DataLoader(floats(range(5)), 2, sampler=[4, 4, 0]),
        data.DataLoader(floats(range(5)), batch_sampler=[[3], [0, 1, 4]]),
        data.DataLoader(torch.arange(6.0).view(3, 2), None),
        data.DataLoader(torch.arange(6.0).view(3, 2), None, num_workers=1),
        data.DataLoader(floats(range(5)), 2, num_workers=2, persistent_workers=True),
        Backwards(floats(range(5)), 2),
    ],
)
def test_a_ready_loaders_batches_hold(loader):
    seen = []
    note = "pre-step", lambda trainer, batch: seen.append(batch.tolist())
    Linear(config(epochs=2), model=Weight(), train_data=loader, callbacks=[note]).train()
    assert seen == [batch.tolist() for batch in loader] * 2


def test_fetching_with_one_index_gives_the_loaders_batches():
    subset = data.Subset(data.Subset(points(), range(3, 20)), [5, 1, 9, 9, 0])
    fast, slow = regression(data=subset, batch_size=2), regression(data=list(subset), batch_size=2)
    fast.train()
    slow.train()
    assert torch.equal(weights(fast), weights(slow))


def test_the_number_of_workers_does_not_change_augmentation():
    def run(workers):
        trainer = regression(data=Augmented(40), batch_size=2, epochs=2, num_workers=workers)
        trainer.train()
        return weights(trainer)

    assert torch.equal(run(0), run(2))


def test_augmentation_differs_between_batches_and_epochs():
    class Noise:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.rand(())

    assert len({batch[0] for batch in batches_seen(Noise(), epochs=2)}) == 24


@dataclasses.dataclass(frozen=True)
class Pair:
    left: torch.Tensor
    note: str


def test_nested_batches_move_whole_and_keep_their_types():
    point = collections.namedtuple("Point", "x")
    tensor = torch.ones(2)
    batch = collections.OrderedDict(a=[tensor, (point(tensor),)], b=Pair(tensor, "text"), c=None)
    moved = Mover(torch.device("meta")).move(batch)
    assert type(moved) is collections.OrderedDict and batch["a"][0] is tensor
    assert moved["a"][0].is_meta and moved["a"][1][0].x.is_meta and moved["b"].left.is_meta
    assert (moved["b"].note, moved["c"]) == ("text", None)


def test_the_hosts_copy_serves_until_the_tensor_is_changed():
    mover, labels = Mover(torch.device("meta")), torch.ones(2)
    moved = mover.move({"labels": labels})["labels"]
    assert mover.on_host(moved) is labels
    with torch.inference_mode():
        assert mover.on_host(unversioned := torch.ones(2)) is unversioned
        assert Mover(torch.device("meta")).move(labels).is_meta
    with pytest.raises(NotImplementedError, match="meta"):  # now it has to be read back
        mover.on_host(moved.add_(1))


def test_a_list_of_gpus_is_dealt_out_by_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert choose_device("cuda:1") == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_device("cuda:2,3", 2) == torch.device("cuda", 3)
    assert choose_device("cuda", 2) == torch.device("cuda", 1)
    with pytest.raises(ValueError, match="1 GPUs for 2 processes"):
        choose_device("cuda:1", 2)


def test_a_batch_sampler_may_fill_one_list_again_and_again():
    class Frugal:
        def __len__(self):
            return 2

        def __iter__(self):
            batch = []
            for start in (0, 2):
                batch[:] = [start, start + 1]
                yield batch

    seen = []
    note = "pre-step", lambda trainer, batch: seen.append(batch.tolist())
    loader = data.DataLoader(floats(range(4)), batch_sampler=Frugal())
    Linear(config(), model=Weight(), train_data=loader, callbacks=[note]).train()
    assert seen == [[0, 1], [2, 3]]


@pytest.mark.parametrize("kind", [list, iter])
def test_drop_last_is_for_training_alone(kind):
    values = kind(floats(range(5)))
    assert batches_seen(values, batch_size=2, drop_last=True) == [[0, 1], [2, 3]]
    trainer = linear([1, 1], eval_data=floats(range(5)), batch_size=2, drop_last=True)
    assert trainer.evaluate() == {"eval_loss": 2}


class Late(data.Dataset):
    """It draws only from its twentieth example on."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.rand(()) if index >= 20 else torch.zeros(())


@pytest.mark.slow
def test_augmentation_that_starts_late_does_not_depend_on_workers():
    assert batches_seen(Late()) == batches_seen(Late(), num_workers=1)


class Chained(data.IterableDataset):
    def __init__(self, loader):
        self.loaders = [loader]

    def __iter__(self):
        yield from self.loaders[0]


@pytest.mark.parametrize(
    "wrap",
    [
        iter,
        Chained,
        lambda loader: tqdm(loader, disable=True),
        lambda loader: (batch for batch in loader),
        lambda loader: map(torch.stack, zip(loader, loader, strict=True)),
    ],
)
def test_ready_batches_are_not_batched_again(wrap):
    loader = data.DataLoader(floats(range(5)), 2)
    with pytest.raises(ConfigError, match=r"DataLoader\(data, batch_size=None\)"):
        regression(data=wrap(loader))
    seen, ready = [], data.DataLoader(wrap(loader), batch_size=None)
    note = "pre-step", lambda trainer, batch: seen.append(batch.tolist())
    regression(note, cls=Linear, model=Weight(), data=ready).train()
    assert seen == [batch.tolist() for batch in wrap(loader)]


def test_a_loader_that_accelerate_has_prepared_is_refused():
    with pytest.raises(ConfigError, match="before prepare"):
        regression(data=DataLoaderShard(points(), batch_size=4))


@pytest.mark.parametrize(
    "loader",
    [
        data.DataLoader(range(5), 2),
        data.DataLoader(range(5), 2, shuffle=True, drop_last=True),
        data.DataLoader(range(5), 2, sampler=[4, 3, 2, 1, 0]),
        data.DataLoader(range(5), 2, sampler=data.DistributedSampler(range(5), 2, 0)),
        data.DataLoader(range(5), batch_sampler=[[0, 1], [2, 3], [4]]),
        data.DataLoader(Chained(range(5)), 2, drop_last=True),
    ],
)
def test_a_loader_is_put_in_order(loader):
    assert [batch.tolist() for batch in in_order(loader)] == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize(
    "loader",
    [
        data.DataLoader(range(5), 2, sampler=data.SubsetRandomSampler([1, 3])),
        data.DataLoader(range(5), batch_sampler=[[3, 4], [0, 1, 2]]),
        Backwards(range(5), 2, shuffle=True),
    ],
)
def test_a_loader_that_cannot_be_put_in_order_is_refused(loader):
    with pytest.raises(ConfigError, match="Pass the dataset"):
        in_order(loader)


@pytest.mark.slow
def test_workers_that_each_give_the_whole_stream_are_refused():
    with pytest.raises(ConfigError, match="get_worker_info"):
        batches_seen(Chained(floats(range(6))), num_workers=2)
