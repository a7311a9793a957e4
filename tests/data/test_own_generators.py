"""A generator that the data holds goes on after a resume, and does not repeat itself in workers."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from reading import Draws, draw, noise_for, read, resumed, source_of
from support import ask, at_step, linear
from torch.utils import data as td

from callback_trainer import Mix
from callback_trainer.data.own_generators import generators_in


def of_torch(seed):
    return torch.Generator().manual_seed(seed)


KINDS = [of_torch, np.random.default_rng, np.random.RandomState, random.Random]


def numbers(generator, count):
    return [draw(generator) for _ in range(count)]


def seen_in(data, *callbacks, **settings):
    """The examples that a run of three epochs in the folder `run` goes through."""
    seen = []
    note = "pre-step", lambda trainer, batch: seen.extend(batch.tolist())
    defaults = {"output_dir": "run", "epochs": 3, "batch_size": 2, "gradient_accumulation_steps": 2}
    linear(data, note, *callbacks, **defaults | settings).train()
    return seen


def seen_with_a_pause(make, step, *callbacks, **settings):
    first = seen_in(make(), at_step(step, ask("pause")), *callbacks, **settings)
    assert len(first) == 4 * step
    return first + seen_in(make(), *callbacks, **settings)


def two_epochs(source):
    first = read(source)
    source.end_epoch()
    return first + read(source, epoch=1)


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_draws_the_numbers_of_a_plain_loop(kind, step):
    assert seen_with_a_pause(lambda: Draws(kind(5)), step) == numbers(kind(5), 36)


class Reseeding(Draws):
    def set_epoch(self, epoch):
        self.generator = random.Random(epoch)


@pytest.mark.parametrize("step", [3, 4])
def test_a_generator_that_each_epoch_replaces_goes_on_too(step):
    def reseed(trainer):
        trainer.train_dataloader.dataset.generator.seed(trainer.state.epoch)

    expected = [number for epoch in range(3) for number in numbers(random.Random(epoch), 12)]
    assert seen_with_a_pause(lambda: Reseeding(None), step) == expected
    by_callback = seen_with_a_pause(
        lambda: Draws(random.Random()), step, ("pre-epoch", reseed), output_dir="other"
    )
    assert by_callback == expected


def test_batches_that_were_read_and_not_trained_on_are_drawn_again():
    first = source_of(Draws(random.Random(5)), batch_size=2)
    seen = read(first, 1)
    first.next()
    later = resumed(first, source_of(Draws(random.Random()), batch_size=2))
    assert seen + read(later) == numbers(random.Random(5), 12)


class Indexed(Draws):
    def __getitem__(self, index):
        return index + draw(self.generator)


class Shuffling(td.Sampler):
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(torch.randperm(12, generator=self.generator).tolist())


@pytest.mark.parametrize("step", [3, 4, 7])
@pytest.mark.parametrize("sampler", [functools.partial(td.RandomSampler, range(12)), Shuffling])
def test_the_sampler_may_share_the_datasets_generator(sampler, step):
    def make():
        shared = of_torch(5)
        return td.DataLoader(Indexed(shared), 2, sampler=sampler(generator=shared))

    whole = seen_in(make(), output_dir="whole", shuffle=True)
    assert seen_with_a_pause(make, step, shuffle=True) == whole


def test_changed_data_begins_with_its_own_seed():
    seen_in(td.Subset(Draws(random.Random(5)), range(12)), epochs=1, save_at_end=True)
    other = td.Subset(Draws(random.Random(6)), range(8))
    assert seen_in(other, epochs=2, allow_changes=["train_data"]) == numbers(random.Random(6), 8)


@pytest.mark.parametrize("kind", KINDS)
def test_workers_draw_no_number_twice_however_many_they_are(kind):
    def seen(workers, seed=5):
        return two_epochs(source_of(Draws(kind(seed)), batch_size=2, num_workers=workers))

    with_two = seen(2)
    assert len(set(with_two)) == 24 and with_two == seen(1)
    assert not set(with_two) & set(seen(1, seed=6))


def test_a_run_with_workers_resumes_with_an_unseeded_generator():
    whole = source_of(Draws(np.random.default_rng()), batch_size=2, num_workers=2)
    read(whole, 2)
    later = resumed(whole, source_of(Draws(np.random.default_rng()), batch_size=2, num_workers=1))
    assert read(later) == read(whole)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_generator_of_a_collate_fn_is_treated_alike(context):
    def source(**workers):
        collate = functools.partial(noise_for, generator=random.Random(5))
        return source_of(td.DataLoader(range(12), 2, collate_fn=collate, **workers))

    first = source()
    assert read(first, 2) + read(resumed(first, source())) == numbers(random.Random(5), 12)
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    assert len(set(two_epochs(source(**workers)))) == 24


def test_the_parts_of_a_mix_have_their_own():
    def mix(**settings):
        parts = (Draws(random.Random(seed)) for seed in (5, 6))
        return source_of(Mix(*parts), batch_size=2, **settings)

    first = mix()
    seen = read(first, 3) + read(resumed(first, mix()))
    assert sorted(seen) == sorted(numbers(random.Random(5), 12) + numbers(random.Random(6), 12))
    assert len(set(read(mix(num_workers=2)))) == 24


def test_workers_agree_on_a_later_pass_whose_sampler_shares_the_datasets_generator():
    shared = of_torch(5)
    short = td.DataLoader(Indexed(shared), 2, shuffle=True, generator=shared, num_workers=2)
    long = td.DataLoader(torch.arange(100.0, 136.0), 2, num_workers=2)
    mix = Mix(short, long, weights=[2, 1])  # in even turns, one worker would read all of a part
    rows = [int(value) for value in read(source_of(mix)) if value < 100]
    assert [sorted(rows[start : start + 12]) for start in (0, 12, 24)] == [list(range(12))] * 3


class Reshuffled(td.IterableDataset):
    def __init__(self, seed):
        self.generator = random.Random(seed)

    def __iter__(self):
        return iter(self.generator.sample(range(12), 12))


@pytest.mark.parametrize("step", [3, 4, 7])
def test_a_stream_that_shuffles_itself_is_read_again_in_the_same_order(step):
    plain = Reshuffled(5)
    assert seen_with_a_pause(lambda: Reshuffled(5), step) == [*plain, *plain, *plain]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unseeded_stream_repeats_and_skips_no_example(workers):
    seen = seen_with_a_pause(lambda: Reshuffled(None), 4, num_workers=workers)
    assert [sorted(seen[start : start + 12]) for start in (0, 12, 24)] == [list(range(12))] * 3


def test_a_stream_keeps_its_order_for_a_trainer_that_goes_on_from_memory():
    source = source_of(Reshuffled(5), batch_size=2)
    seen = read(source, 2)
    source.close()
    assert seen + read(source) == list(Reshuffled(5))


def test_generators_are_found_in_transforms_and_wrapped_datasets():
    generators = [random.Random() for _ in range(41)]
    data = td.Subset(td.ConcatDataset([Draws(each) for each in generators[1:]]), [0])
    data.transform = SimpleNamespace(steps=[{"flip": SimpleNamespace(rng=generators[0])}], of=data)
    assert set(generators_in(data).values()) == set(generators)


def test_the_global_generators_and_the_rest_of_a_trainer_are_left_alone():
    trainer = linear(Draws(random.Random()))
    trainer.rng = random.Random()
    held = [random, np.random, random.choice, torch.default_generator, np.random.mtrand._rand]
    data = SimpleNamespace(held=held, system=random.SystemRandom(), collate=trainer.loss)
    assert list(generators_in(data).values()) == [trainer.rng]
