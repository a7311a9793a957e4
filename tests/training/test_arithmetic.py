"""The trainer's numbers, against plain PyTorch and against arithmetic by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    Augmented,
    Linear,
    Regression,
    Weight,
    config,
    floats,
    linear,
    net,
    points,
    regression,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader

from callback_trainer import Skip, TrainingError, training_only


def plain_loop(model, optimizer, batches, scheduler=None, clip=None):
    for x, y in batches:
        F.mse_loss(model(x), y).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return weights(model)


def in_order(size, epochs=1, count=20):
    return list(zip(*(t.split(size) for t in points(count).tensors), strict=True)) * epochs


@pytest.mark.parametrize(
    ("chosen", "make"),
    [
        ({"optimizer": "sgd"}, torch.optim.SGD),
        ({"optimizer": "rmsprop"}, torch.optim.RMSprop),
        ({"optimizer": "adagrad"}, torch.optim.Adagrad),
        ({"optimizer": "adafactor"}, torch.optim.Adafactor),
        ({"fused_optimizer": False}, torch.optim.AdamW),
        ({}, lambda *args, **kwargs: torch.optim.AdamW(*args, **kwargs, fused=True)),
    ],
)
def test_weights_equal_a_plain_loops_bit_for_bit(chosen, make):
    common = {"epochs": 3, "batch_size": 6, "shuffle": False, "max_grad_norm": 0.5, "log_every": 1}
    trainer = regression(
        model=net(0.3),
        eval_data=Augmented(),
        learning_rate=0.02,
        weight_decay=0.1,
        **common,
        **chosen,
    )
    trainer.train()
    model = net(0.3)
    torch.manual_seed(0)
    optimizer = make(model.parameters(), lr=0.02, weight_decay=0.1)
    assert torch.equal(weights(trainer), plain_loop(model, optimizer, in_order(6, 3), clip=0.5))


def test_a_ready_loader_optimizer_and_scheduler_give_the_plain_loops_bits():
    def parts():
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        loader = DataLoader(points(), 6, shuffle=True, generator=torch.Generator().manual_seed(5))
        return model, optimizer, loader, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    model, optimizer, loader, scheduler = parts()
    Regression(
        config(epochs=3), model=model, train_data=loader, optimizer=optimizer, scheduler=scheduler
    )()
    other, optimizer, loader, scheduler = parts()
    batches = (batch for _ in range(3) for batch in loader)
    assert torch.equal(weights(model), plain_loop(other, optimizer, batches, scheduler))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=5))
def test_uneven_micro_batches_equal_one_joined_batch(sizes):
    rows = [part.tolist() for part in torch.arange(sum(sizes)).split(sizes)]
    trainer = regression(
        data=DataLoader(points(sum(sizes)), batch_sampler=rows),
        gradient_accumulation_steps=len(sizes),
        optimizer="sgd",
        learning_rate=0.1,
        max_grad_norm=0.3,
        epochs=3,
    )
    trainer.train()
    model = net()
    joined = in_order(sum(sizes), 3, sum(sizes))
    expected = plain_loop(model, torch.optim.SGD(model.parameters(), lr=0.1), joined, clip=0.3)
    assert torch.allclose(weights(trainer), expected, atol=1e-6, rtol=0)


def test_a_shuffled_update_sees_the_same_examples_however_it_is_split():
    trainers = [
        regression(
            batch_size=size, gradient_accumulation_steps=6 // size, epochs=2, optimizer="sgd"
        )
        for size in (6, 3, 1)
    ]
    results = [trainer.train().global_step and weights(trainer) for trainer in trainers]
    assert all(torch.allclose(results[0], other, atol=1e-6, rtol=0) for other in results[1:])


def test_backward_gets_the_loss_as_callbacks_left_it():
    class Identity(Linear):
        def loss(self, batch):
            return batch.sum() + 0 * self.model(batch)

    seen = []
    linear(
        [3, 3],
        ("pre-loss", lambda trainer, batch: batch * 2),
        ("post-loss", lambda trainer, loss: loss + 1),
        ("pre-backward", lambda trainer, loss: seen.append(loss.item())),
        cls=Identity,
        gradient_accumulation_steps=2,
    ).train()
    assert seen == [7, 7]


def test_zeroed_gradients_leave_the_weights():
    trainer = linear([1, 2])
    trainer.add_callback("pre-optimizer-step", lambda t: t.optimizer.zero_grad(set_to_none=False))
    assert (trainer.train().global_step, trainer.model.w.item()) == (2, 0)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_penalty_is_added_once_and_as_strongly_under_accumulation(accumulation):
    class Overriding(Linear):
        def loss(self, batch):
            return super().loss(batch)

        def post_loss_callback(self, loss):
            return loss + 2 * self.model.w.sum()

    trainer = linear(
        [1] * 4,
        cls=Overriding,
        batch_size=4 // accumulation,
        gradient_accumulation_steps=accumulation,
    )
    trainer.train()
    assert trainer.model.w.item() == pytest.approx(-0.3)


def test_a_callback_that_forgets_to_return_changes_nothing():
    trainer = linear([2], ("pre-step", lambda t, batch: None), ("post-loss", lambda t, loss: None))
    trainer.train()
    assert trainer.model.w.item() == pytest.approx(-0.2)


class Tokens(Linear):
    """A row's loss is the mean of its tokens' values; NaN stands for padding."""

    def loss(self, batch):
        tokens = batch[~batch.isnan()]
        return tokens.mean() + (self.model.w * tokens).sum() / len(tokens)

    def batch_weight(self, batch):
        return (~batch.isnan()).sum()


def rows(*values):
    return DataLoader(torch.tensor(values), batch_size=1)


def test_micro_batches_are_weighted_by_tokens_also_in_the_log():
    data = rows([4, math.nan, math.nan], [0.0, 0, 0])
    note = "pre-step", lambda trainer, batch: trainer.record("first", batch[0, 0])
    trainer = linear(data, note, cls=Tokens, gradient_accumulation_steps=2)
    (record,) = trainer.train().log_history
    assert (record["loss"], record["first"]) == (1, 1)
    assert trainer.model.w.item() == pytest.approx(-0.1)


def test_the_weight_is_taken_after_pre_step():
    keep_first = "pre-step", lambda trainer, batch: batch[:1] if batch[0] == 4 else batch
    trainer = linear([4, 9, 9, 0, 0, 0], keep_first, batch_size=3, gradient_accumulation_steps=2)
    trainer.train()
    assert trainer.model.w.item() == pytest.approx(-0.1)


def test_a_batch_of_no_weight_adds_nothing_and_a_window_of_none_is_skipped():
    nothing = [math.nan, math.nan]
    trainer = linear(
        rows(nothing, [2.0, 2], nothing, nothing), cls=Tokens, gradient_accumulation_steps=2
    )
    state = trainer.train()
    assert (state.global_step, state.skipped_updates, state.log_history[0]["loss"]) == (1, 1, 2)
    assert trainer.model.w.item() == pytest.approx(-0.2)


def test_a_list_of_examples_counts_its_length():
    class Listed(Linear):
        def loss(self, batch):
            return self.model(torch.stack(batch))

    data = DataLoader([torch.full((5,), value) for value in (0.0, 0, 0, 4)], 3, collate_fn=list)
    trainer = linear(data, cls=Listed, batch_size=3, gradient_accumulation_steps=2)
    trainer.train()
    assert trainer.model.w.item() == pytest.approx(-0.1)


@pytest.mark.parametrize("data", [floats([1] * 5), iter(floats([1] * 5))])
def test_a_short_last_window_has_full_strength(data):
    trainer = linear(data, gradient_accumulation_steps=4)
    assert trainer.train().global_step == 2
    assert trainer.model.w.item() == pytest.approx(-0.2)


def test_an_fp16_overflow_skips_its_window_and_the_scheduler():
    fired = []
    count = "pre-optimizer-step", lambda trainer: fired.append(trainer.model.w.grad.item())
    trainer = linear([1, 1, math.inf, 1, 1], count, mixed_precision="fp16", log_every=None)
    state = trainer.train()
    assert (state.global_step, trainer.scheduler.last_epoch, state.skipped_updates) == (4, 4, 1)
    assert fired == [1, 1, 1, 1]
    assert trainer.model.w.item() == pytest.approx(-0.4)


def test_large_and_uneven_token_counts_do_not_overflow_fp16():
    class Heavy(Regression):
        counts = iter([1, 200_000, 50_000, 90_000] * 5)

        def batch_weight(self, batch):
            return next(self.counts)

        def loss(self, batch):
            return 0.01 * super().loss(batch)

    trainer = regression(
        cls=Heavy, mixed_precision="fp16", batch_size=1, gradient_accumulation_steps=4
    )
    assert (trainer.train().global_step, trainer.state.skipped_updates) == (5, 0)


def test_a_loss_that_no_fp16_scale_helps_is_an_error():
    with pytest.raises(TrainingError, match="not finite at any"):
        linear([math.nan] * 50, mixed_precision="fp16").train()


def test_trainers_of_different_precision_follow_each_other():
    def run(precision):
        dtypes, model = set(), net()
        model[0].register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
        trainer = regression(model=model, eval_data=points(), mixed_precision=precision)
        trainer.train()
        assert model(torch.zeros(4)).dtype == torch.float32
        return dtypes - {torch.float32}, weights(trainer)

    before, bf16, fp16, after = map(run, ["no", "bf16", "fp16", "no"])
    assert [before[0], bf16[0], fp16[0], after[0]] == [
        set(),
        {torch.bfloat16},
        {torch.float16},
        set(),
    ]
    assert torch.equal(before[1], after[1])


def test_bf16_equals_a_plain_autocast_loop():
    trainer = regression(mixed_precision="bf16", optimizer="sgd", learning_rate=0.1, shuffle=False)
    trainer.train()
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in in_order(8):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(weights(trainer), weights(model))


def test_pre_optimizer_step_sees_final_gradients_and_post_the_new_step():
    seen = []
    trainer = linear(
        [2, 6],
        ("pre-optimizer-step", lambda t: seen.append((t.global_step, t.model.w.grad.item()))),
        ("post-optimizer-step", lambda t: seen.append((t.global_step, t.model.w.item()))),
        gradient_accumulation_steps=2,
        max_grad_norm=3,
    )
    assert trainer.train().grad_norm == 4
    assert seen == [(0, pytest.approx(3)), (1, pytest.approx(-0.3))]


@pytest.mark.parametrize("size", [1, 4, 5])
@pytest.mark.parametrize(
    "kind", [list, lambda values: DataLoader(values, 2), lambda v: dict.fromkeys(v).keys()]
)
def test_evaluation_counts_each_example_once(size, kind):
    trainer = linear([1], eval_data=kind(floats(range(9))), batch_size=size)
    assert trainer.evaluate() == trainer.evaluate() == {"eval_loss": 4.0}


def test_values_recorded_in_evaluation_stay_out_of_the_training_log():
    def note(trainer, loss):
        trainer.record("mode", 1 if trainer.training else 5)

    trainer = regression(
        ("post-loss", note), eval_data=points(), eval_every=1, log_every=2, max_steps=2
    )
    record = trainer.train().log_history[-1]
    assert (record["mode"], record["eval_mode"]) == (1, 5)


def test_evaluating_logging_saving_and_sampling_never_change_training():
    def meddle(trainer):
        trainer.model.eval()
        Augmented()[0]

    def run(*callbacks, **intervals):
        model = nn.Sequential(net(0.3), nn.BatchNorm1d(1), nn.Dropout(0.5))
        model[1].eval()
        trainer = regression(
            *callbacks, model=model, data=Augmented(), eval_data=Augmented(), epochs=2, **intervals
        )
        trainer.train()
        assert [module.training for module in model] == [True, False, True]
        return weights(trainer)

    stages = ("log", "evaluate", "save", "export", "commit")
    meddlers = [(f"{kind}-{stage}", meddle) for stage in stages for kind in ("pre", "post")]
    busy = run(*meddlers, log_every=1, eval_every=1, save_every=1, export_every=1)
    assert torch.equal(busy, run(log_every=None, eval_every=None))


def test_a_model_that_arrives_in_eval_mode_trains_but_for_what_a_callback_freezes():
    seen = []
    regression(
        ("post-create-model", lambda trainer, model: model[0].eval() and None),
        ("pre-step", lambda trainer: seen.append([m.training for m in trainer.model])),
        model=net().eval(),
        max_steps=1,
    ).train()
    assert seen == [[False, True, True, True]]


def test_no_value_is_read_back_between_logs(monkeypatch):
    reads = []
    for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)

        def spy(tensor, *args, original=original, **kwargs):
            reads.extend([trainer.global_step] * tensor.is_floating_point())
            return original(tensor, *args, **kwargs)

        monkeypatch.setattr(torch.Tensor, name, spy)
    note = "post-loss", training_only(lambda t, loss: t.record("copy", loss))
    settings = {"batch_size": 1, "gradient_accumulation_steps": 2, "max_grad_norm": 1}
    trainer = regression(note, log_every=5, **settings)
    trainer.train()
    assert set(reads) == {5, 10}


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0, 0.5, 1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4]),
    ],
)
def test_schedules(scheduler, expected):
    trainer = linear(
        [1] * 3, scheduler=scheduler, learning_rate=1, warmup_steps=2, epochs=2, log_every=1
    )
    assert [r["learning_rate"] for r in trainer.train().log_history] == pytest.approx(expected)
    assert trainer.model.w.item() == pytest.approx(-sum(expected))


def test_a_plateau_scheduler_follows_evaluations():
    trainer = Linear(
        config(batch_size=1, eval_every=1, log_every=1, learning_rate=1),
        model=Weight(),
        train_data=floats([1] * 4),
        eval_data=floats([1]),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0
        ),
    )
    assert [r["learning_rate"] for r in trainer.train().log_history] == [1, 1, 0.5, 0.25]


def test_a_non_finite_loss_shows_in_the_log_even_if_its_update_is_skipped():
    def guard(trainer):
        if not trainer.model.w.grad.isfinite():
            raise Skip

    trainer = linear([1, math.nan, 1], ("pre-optimizer-step", guard))
    assert math.isnan(trainer.train().log_history[-1]["loss"])
    assert trainer.model.w.item() == pytest.approx(-0.2)


def test_long_stretches_between_logs_keep_every_loss():
    class Value(Linear):
        def loss(self, batch):
            return batch.sum() + 0 * self.model(batch)

    assert linear(range(601), cls=Value, log_every="epoch").train().log_history[0]["loss"] == 300
