"""Within an epoch no example comes twice or is left out, whatever changes before a resume."""

import random

import pytest
import torch
from reading import read, resumed, source_of
from support import (
    TESTS,
    Linear,
    Weight,
    ask,
    at_step,
    points,
    python,
    regression,
    torchrun,
    weights,
)
from torch.utils import data as td

from callback_trainer import CheckpointError, ConfigError


def generator():
    return torch.Generator().manual_seed(3)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: source_of(list(range(n)), batch_size=4),
        lambda n: source_of(torch.arange(n), batch_size=4, shuffle=False),
        lambda n: source_of(td.DataLoader(range(n), 4, shuffle=True)),
        lambda n: source_of(td.DataLoader(range(n), 4, shuffle=True, generator=generator())),
    ],
)
def test_appended_rows_join_the_epoch_also_over_further_resumes(make):
    first = make(30)
    seen = read(first, 2)
    second = resumed(first, make(37), changed=True)
    seen += read(second, 3)
    third = resumed(second, make(37))
    seen += read(third, 1)
    last = resumed(resumed(third, make(41), changed=True), make(41))
    assert sorted(seen + read(last)) == list(range(41))
    last.end_epoch()
    assert sorted(read(last, epoch=1)) == list(range(41))


@pytest.mark.parametrize("rows", [range(-2, 30), range(20), range(29, -1, -1)])
def test_another_change_waits_for_the_end_of_the_epoch(rows):
    first = source_of(list(range(30)))
    read(first, 1)
    with pytest.raises(CheckpointError, match="Finish the epoch"):
        resumed(first, source_of(list(rows)), changed=True)
    first.end_epoch()
    later = resumed(first, source_of(list(rows)), changed=True)
    assert sorted(read(later, epoch=1)) == sorted(rows)


class Unseeded:
    def __init__(self, batched):
        self.batched = batched

    def __len__(self):
        return 10 if self.batched else 30

    def __iter__(self):
        order = random.SystemRandom().sample(range(30), 30)
        return iter([order[n::10] for n in range(10)] if self.batched else order)


@pytest.mark.parametrize(
    "order", [{"sampler": Unseeded(False), "batch_size": 3}, {"batch_sampler": Unseeded(True)}]
)
def test_an_order_that_cannot_be_drawn_again_is_saved(order):
    seen = []
    note = "pre-step", lambda trainer, batch: seen.extend(batch.tolist())
    for stop in (3, 7, None):
        loader = td.DataLoader(torch.arange(30.0), **order)
        pause = at_step(stop, ask("pause"))
        regression(note, pause, cls=Linear, model=Weight(), data=loader, output_dir="run").train()
    assert sorted(seen) == list(range(30))


def test_another_order_within_an_epoch_is_refused():
    first = source_of(list(range(30)))
    read(first, 1)
    with pytest.raises(CheckpointError, match="another order"):
        read(resumed(first, source_of(list(range(30)), shuffle=False)))


class Noisy(td.Dataset):
    def __init__(self):
        self.data, self.generator = points(), generator()

    def __len__(self):
        return len(self.data)

    def set_epoch(self, epoch):
        torch.rand(1, generator=self.generator)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + torch.randn(4, generator=self.generator), y

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: td.Subset(data, range(20))])
@pytest.mark.parametrize("step", [3, 5])
def test_a_datasets_state_is_saved(wrap, step):
    def run(folder, *callbacks):
        settings = {"epochs": 2, "batch_size": 2, "gradient_accumulation_steps": 2}
        trainer = regression(*callbacks, data=wrap(Noisy()), output_dir=folder, **settings)
        trainer.train()
        return weights(trainer)

    run("run", at_step(step, ask("pause")))
    assert torch.equal(run("run"), run("whole"))


def test_the_saved_state_is_that_of_the_last_complete_update():
    whole, first = (source_of(Noisy(), batch_size=2) for _ in range(2))
    for source in (whole, first):
        source.open(0)
        source.next()
        source.commit(1)
    expected = whole.next()[0]
    first.next()
    for source in (resumed(first, source_of(Noisy(), batch_size=2)), first):
        source.open(0)
        assert torch.equal(source.next()[0], expected)


def test_a_state_that_workers_would_lose_is_refused():
    with pytest.raises(ConfigError, match="num_workers to 0"):
        regression(data=Noisy(), num_workers=1)


@pytest.mark.slow
def test_going_on_with_another_number_of_processes():
    python(*torchrun(2), TESTS / "data/on_processes.py")
