"""`Mix` and `Zip`, and epochs that are limited to some batches."""

import itertools
import random

import pytest
import torch
from reading import Stream, read, resumed, source_of
from support import Linear, Weight, ask, at_step, config, floats, linear
from torch.utils.data import DataLoader, Dataset, IterableDataset

from callback_trainer import CheckpointError, ConfigError, Mix, Zip
from callback_trainer.data.source import END

A, B = list(range(6)), list(range(100, 103))


class Noisy(Dataset):
    loads = 0

    def __init__(self, start, count):
        self.start, self.count = start, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        Noisy.loads += 1
        return self.start + index + random.random() / 2


class NoisyStream(IterableDataset):
    def __iter__(self):
        return (200 + number + random.random() / 2 for number in range(5))


def batches(source, count=1000, epoch=0):
    source.open(epoch)
    seen = []
    while len(seen) < count and (batch := source.next()) is not END:
        source.commit(1)
        parts = batch if isinstance(batch, list | tuple) else [batch]
        seen.append((source.batch_samples, *(part.tolist() for part in parts)))
    return seen


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weights": (0.2, 0.1)}, [0, 100, 1, 2, 101, 3, 4, 102, 5]),
        ({"weights": (1, 0.25)}, [0, 100, 1, 2, 3, 4, 101, 5, 0, 1, 2, 102, 3, 4, 5]),
        ({"weights": (4, 1), "until": "shortest"}, [0, 100, 1, 2, 3, 4, 101, 5]),
    ],
)
def test_parts_take_turns_by_weight_until_the_epoch_ends(kind, options, expected):
    found = read(source_of(Mix(kind(A), B, **options), batch_size=4, shuffle=False))
    # Parts that are due together may come in either order.
    assert found[:7] == expected[:7] and sorted(found) == sorted(expected)


def test_no_example_of_a_part_comes_again_before_all_have_come():
    source = source_of(Mix(range(40), range(100, 110)))
    epochs = [read(source), (source.end_epoch(), read(source, epoch=1))[1]]
    assert epochs[0] != epochs[1] and source.batches_per_epoch() == 10
    for seen in epochs:
        passes = [seen[1::2][start : start + 10] for start in range(0, 40, 10)]
        assert sorted(seen[::2]) == list(range(40)) and passes[0] != passes[1]
        assert all(sorted(each) == list(range(100, 110)) for each in passes)


def test_zipped_datasets_of_one_length_stay_aligned():
    ((count, left, right),) = batches(source_of(Zip(A, [-a for a in A])))
    assert count == 6 and left == [-value for value in right] != A


@pytest.mark.parametrize("kind", [list, Stream])
def test_loaders_keep_their_batches_and_the_first_counts_the_examples(kind):
    def parts():  # the first puts the examples on its second axis
        return DataLoader(kind(A), 4, collate_fn=lambda v: torch.tensor([v])), DataLoader(B, 1)

    both = [(4, [A[:4]], [100]), (2, [A[4:]], [101]), (4, [A[:4]], [102])]
    assert batches(source_of(Zip(*parts()))) == both
    assert batches(source_of(Zip(*parts(), until="shortest"))) == both[:2]
    mixed = [(4, [A[:4]]), (1, [100]), (1, [101]), (2, [A[4:]]), (1, [102])]
    assert batches(source_of(Mix(*parts(), weights=(2, 3)))) == mixed


def shuffled(data, size, **options):
    return DataLoader(data, size, shuffle=True, **options)


COMBINATIONS = {
    "datasets": lambda cls: cls(Noisy(0, 17), Noisy(100, 5)),
    "a stream": lambda cls: cls(Noisy(0, 17), NoisyStream()),
    "loaders": lambda cls: cls(
        shuffled(Noisy(0, 17), 3), shuffled(Noisy(100, 5), 2, generator=torch.Generator())
    ),
    "a loader of a stream": lambda cls: cls(
        shuffled(Noisy(0, 17), 3), DataLoader(NoisyStream(), 2)
    ),
}


@pytest.mark.parametrize("cls", [Mix, Zip])
@pytest.mark.parametrize("kind", COMBINATIONS)
def test_a_resume_at_any_batch_goes_on_exactly_and_loads_nothing_again(kind, cls):
    def in_second_epoch():
        source = make()
        batches(source)
        source.end_epoch()
        return source

    def make():
        return source_of(COMBINATIONS[kind](cls), **{} if "loader" in kind else {"batch_size": 3})

    whole = batches(in_second_epoch(), epoch=1)
    for stop in range(1, len(whole)):
        first = in_second_epoch()
        Noisy.loads = 0
        seen = batches(first, stop, epoch=1)
        assert seen + batches(resumed(first, make()), epoch=1) == whole
        values = [value for _, *parts in whole for part in parts for value in part]
        extra = 3 if "stream" in kind else 0  # a zip finds a stream's end after reading the others
        assert 0 <= Noisy.loads - sum(value < 200 for value in values) <= extra


def test_workers_do_not_change_the_batches():
    def zipped(workers):
        return Zip(shuffled(Noisy(0, 7), 3, num_workers=workers), shuffled(Noisy(100, 3), 2))

    assert batches(source_of(zipped(1))) == batches(source_of(zipped(0)))


def steps(data, *callbacks, **settings):
    seen = []
    note = ("pre-step", lambda trainer, batch: seen.append(batch.tolist()))
    trainer = linear(data, note, *callbacks, **settings)
    trainer.train()
    return seen, trainer


@pytest.mark.parametrize("kind", [list, Stream])
def test_a_run_on_a_mix_resumes_and_is_told_from_another(kind):
    def run(folder, *callbacks, weights=(3, 1), second=B):
        mix = Mix(floats(A), kind(floats(second)), weights=weights)
        settings = {"shuffle": True, "epochs": 2, "gradient_accumulation_steps": 2}
        return steps(mix, *callbacks, output_dir=folder, batch_size=2, **settings)[0]

    begun = run("run", at_step(4, ask("pause")))
    with pytest.raises(CheckpointError, match="was a Mix of 0.75 to 0.25.* is a Mix of 0.5 to 0.5"):
        run("run", weights=(1, 1))
    with pytest.raises(CheckpointError, match=r"other examples \(in part 2"):
        run("run", second=[7, 8, 9])
    assert begun + run("run") == run("whole")


def test_another_order_or_another_part_is_refused_within_an_epoch():
    first = source_of(Mix(A, B), batch_size=2)
    read(first, 1)
    with pytest.raises(CheckpointError, match="another order"):
        read(resumed(first, source_of(Mix(A, B), shuffle=False)))
    with pytest.raises(CheckpointError, match="Finish the epoch"):
        resumed(first, source_of(Mix([*A, 6], B)), changed=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix([A, B]), "two parts or more"),
        (lambda: Mix(A, B, weights=(1, 0)), "weight above 0"),
        (lambda: Zip(A, DataLoader(B)), "both loaders"),
        (lambda: source_of(Zip(A, [])), "Part 2 of the Zip gives nothing"),
        (lambda: source_of(DataLoader(Mix(A, B))), "cannot go into a DataLoader"),
        (lambda: source_of(Zip(DataLoader(A), DataLoader(B)), batch_size=2), "batch_size is set"),
        (lambda: source_of(zip(DataLoader(A), DataLoader(B), strict=False)), r"Zip\(a, b\) or Mix"),
        (lambda: batches(source_of(Zip(A, iter(B)))), "Part 2 of the Zip has to begin again"),
        (lambda: linear(A).predict(Mix(A, B)), "this Mix chooses or orders"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


class Endless(IterableDataset):
    def __iter__(self):
        return map(float, itertools.count())


@pytest.mark.parametrize("data", [floats(range(20)), Endless()])
def test_a_limit_ends_each_epoch_and_the_schedule_and_a_resume_follow_it(data):
    settings = {"limit_train_batches": 3, "gradient_accumulation_steps": 2, "epochs": 2}
    settings |= {"scheduler": "linear", "output_dir": "run"}
    begun, _ = steps(data, at_step(1, ask("pause")), **settings)
    rest, trainer = steps(data, **settings)
    assert begun + rest == [[0], [1], [2]] * 2 and trainer.global_step == 4
    rates, gradients = torch.tensor([0.1, 0.075, 0.05, 0.025]), torch.tensor([0.5, 2, 0.5, 2])
    assert trainer.model.w.item() == pytest.approx(-(rates @ gradients).item())


def test_a_limit_cuts_each_evaluation_set_but_no_prediction():
    class Echo(Linear):
        def predict_step(self, batch):
            return batch

    sets = {"list": floats(range(10)), "stream": Endless()}
    trainer = Echo(config(batch_size=2, limit_eval_batches=2), model=Weight(), eval_data=sets)
    for _ in range(2):
        assert trainer.evaluate() == {"eval_list_loss": 1.5, "eval_stream_loss": 1.5}
    assert len(trainer.predict(floats(range(10)))) == 10
