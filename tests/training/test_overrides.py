"""However a stage is overridden, the result is a plain loop's, or the override is refused."""

import contextlib
import traceback

import pytest
import torch
from support import (
    Linear,
    ask,
    at_step,
    floats,
    linear,
    recorder,
    records,
    result,
    steps_in,
)

from callback_trainer import TrainingError

VALUES = [1, 2, 6, 3, 3, 9, 8]


def trained(cls, *callbacks, values=VALUES, **settings):
    trainer = linear(values, *callbacks, cls=cls, learning_rate=1, log_every=1, **settings)
    trainer.train()
    return trainer


class HalvesThroughSuper(Linear):
    def step(self, batch):
        super().step(batch[:1])
        return super().step(batch[1:])


class SinglesThroughSuper(Linear):
    def step(self, batch):
        for example in batch.split(1):
            super().step(example)


class PartsThenUpdate(SinglesThroughSuper):
    def step(self, batch):
        super().step(batch)
        self.optimizer_step()


class PartsOfParts(HalvesThroughSuper):
    def step(self, batch):
        return super().step(batch) if len(batch) < 3 else [self.step(x) for x in batch.split(2)]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    "cls", [HalvesThroughSuper, SinglesThroughSuper, PartsThenUpdate, PartsOfParts]
)
def test_a_batch_that_is_split_makes_one_update_on_its_mean(cls, accumulation):
    seen = []
    note = "post-loss", lambda trainer, loss, batch: trainer.record("value", batch.mean())
    trainer = trained(
        cls,
        note,
        *recorder(seen, "optimizer-step"),
        values=[1, 2, 6, 3, 3, 9, 8, 4],
        batch_size=3,
        gradient_accumulation_steps=accumulation,
    )
    means = [3, 5, 6] if accumulation == 1 else [4, 6]
    assert trainer.model.w.item() == pytest.approx(-sum(means))
    assert [record["value"] for record in trainer.state.log_history] == pytest.approx(means)
    assert (len(seen), trainer.state.samples_seen) == (len(means), 8)


def test_super_on_a_changed_batch_has_made_its_update_when_it_returns():
    seen = []

    class Doubling(Linear):
        def step(self, batch):
            super().step(2 * batch)
            seen.append((self.global_step, self.model.w.item()))

    trained(Doubling, values=[1, 2])
    assert seen == [(1, -2), (2, -6)]


def test_super_on_some_examples_weighs_those_and_says_when_the_update_comes(capsys):
    class Choosy(Linear):
        def step(self, batch):
            return super().step(batch[batch < 7])

    trainer = trained(Choosy, values=[1, 9, 4, 4], batch_size=2, gradient_accumulation_steps=2)
    assert trainer.model.w.item() == pytest.approx(-3)
    trained(Choosy, values=[1, 9], batch_size=2)
    assert "only a part of its batch" in capsys.readouterr().err


class TwoUpdates(Linear):
    def step(self, batch):
        for factor in (1, 10):
            self.backward(factor * self.loss(batch))
            self.optimizer_step()


class Echoes(Linear):
    def step(self, batch):
        super().step(batch)
        return super().step(10 * batch)


class BackwardAfterItsUpdate(Linear):
    def step(self, batch):
        super().step(batch)
        self.backward(10 * self.loss(batch))


@pytest.mark.parametrize("cls", [TwoUpdates, Echoes, BackwardAfterItsUpdate])
def test_a_step_may_make_several_updates_unless_it_accumulates(cls):
    trainer = trained(cls, values=[1, 2], save_every=3, output_dir="run")
    assert (trainer.global_step, trainer.model.w.item()) == (4, -33)
    assert (steps_in("run/checkpoints"), trainer.state.samples_seen) == ([4], 2)
    with pytest.raises(TrainingError, match="two updates.*active_optimizers"):
        trained(cls, gradient_accumulation_steps=2)
    with pytest.raises(TrainingError, match="Set max_steps"):
        trained(cls, scheduler="linear")


class BareThenUpdate(Linear):
    def step(self, batch):
        loss = self.loss(batch)
        loss.backward()
        self.optimizer_step()
        return loss


class WholeUpdateByHand(Linear):
    def step(self, batch):
        self.backward(self.loss(batch))
        self.optimizer.step()
        self.optimizer.zero_grad()


class ClearsFirst(Linear):
    def step(self, batch):
        self.optimizer.zero_grad()
        return super().step(batch)


class HalfBare(Linear):
    def step(self, batch):
        self.backward(self.loss(batch) / 2)
        (self.loss(batch) / 2).backward()


@pytest.mark.parametrize(
    ("cls", "remedy"),
    [
        (BareThenUpdate, r"self.backward\(loss\)"),
        (HalfBare, r"self.backward\(loss\)"),
        (WholeUpdateByHand, "zero_grad"),
        (ClearsFirst, "zero_grad"),
    ],
)
def test_habits_of_a_plain_loop_work_until_accumulation_would_make_them_wrong(cls, remedy):
    assert trained(cls, values=[1, 2]).model.w.item() == -3
    with pytest.raises(TrainingError, match=remedy):
        trained(cls, gradient_accumulation_steps=2)


def test_stepping_the_optimizer_without_clearing_would_apply_the_gradients_twice():
    class Eager(Linear):
        def step(self, batch):
            self.backward(self.loss(batch))
            self.optimizer.step()

    with pytest.raises(TrainingError, match=r"self.optimizer_step\(\)"):
        trained(Eager)


def extra_backward(trainer):
    trainer.backward(trainer.model(torch.ones(1)))


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("pre-step", "before the batch's weight is known"),
        ("post-optimizer-step", "would be lost"),
        ("post-log", "left the window open"),
        ("post-evaluate", "in an evaluation"),
    ],
)
def test_a_backward_that_belongs_to_no_update_is_refused(event, message):
    with pytest.raises(TrainingError, match=message):
        trained(Linear, (event, extra_backward), eval_data=floats([1]), eval_every=1)


@pytest.mark.parametrize(
    "event", ["post-optimizer-step", "post-step", "post-log", "post-evaluate", "pre-epoch"]
)
def test_gradients_made_between_updates_are_refused_unless_they_are_cleared(event):
    saliency = event, lambda trainer: trainer.model(torch.full((1,), 100.0)).backward()
    clear = event, lambda trainer: trainer.model.zero_grad()
    settings = {"values": [1, 2], "eval_data": floats([1]), "eval_every": 1}
    with pytest.raises(TrainingError, match="made gradients between updates"):
        trained(Linear, saliency, **settings)
    assert trained(Linear, saliency, clear, **settings).model.w.item() == -3


def test_a_step_can_clear_its_gradients_and_start_again_with_smaller_parts():
    class Retrying(Linear):
        def step(self, batch):
            super().step(batch[:2])
            self.optimizer.zero_grad()
            for part in batch.split(1):
                loss = super().step(part)
            return loss

    assert trained(Retrying, values=[1, 2, 3, 10], batch_size=4).model.w.item() == -4


@pytest.mark.parametrize("steps_it", [False, True])
def test_a_parameter_outside_the_model_is_refused_unless_the_program_steps_it(steps_it):
    scale = torch.nn.Parameter(torch.ones(()))
    own = torch.optim.SGD([scale], 0.1)
    scaled = "post-loss", lambda trainer, loss: loss * scale
    if steps_it:
        trained(
            Linear, scaled, ("post-step", lambda t: own.step() or own.zero_grad()), values=[1, 1]
        )
        assert scale.item() == pytest.approx(1.1)
    else:
        with pytest.raises(TrainingError, match=r"No optimizer has a parameter of shape \(\) outs"):
            trained(Linear, scaled, values=[1])


def test_the_lines_before_the_base_train_come_before_the_resume_however_it_is_reached():
    class Initialising(Linear):
        def train(self):
            self.model.w.data.fill_(100.0)
            return self.fit()

        def fit(self):
            return super().train()

    for steps in (2, 5):
        trainer = trained(Initialising, values=[1], max_steps=steps, output_dir="run", save_every=1)
    assert trainer.model.w.item() == 95


def test_an_epoch_may_call_backward_and_the_update_itself():
    class ByHand(Linear):
        def epoch(self):
            for batch in self.iter_batches():
                for share in (0.25, 0.75):
                    self.backward(share * self.loss(batch))
                self.optimizer_step()

    trainer = trained(ByHand, batch_size=3)
    assert (trainer.model.w.item(), trainer.state.samples_seen) == (-16, 7)


def test_an_epoch_that_swallows_an_error_goes_on_with_the_next_batch():
    class Forgiving(Linear):
        def epoch(self):
            for batch in self.iter_batches():
                try:
                    self.step(batch)
                except ZeroDivisionError:
                    self.report("one batch less")

    fail = "pre-loss", lambda trainer, batch: None if batch != 2 else 1 / 0
    assert trained(Forgiving, fail, values=[1, 2, 4]).model.w.item() == -5


def test_a_step_may_drive_the_optimizer_if_optimizer_step_does_nothing():
    class Driving(Linear):
        def step(self, batch):
            self.backward(self.loss(batch))
            self.optimizer.step()

        def optimizer_step(self):
            pass

    class DrivingTwice(Driving):
        def optimizer_step(self):
            Linear.optimizer_step(self)

    assert trained(Driving, values=[1, 2]).model.w.item() == -3
    with pytest.raises(TrainingError, match="apply the gradients again"):
        trained(DrivingTwice)


def test_a_window_may_begin_with_a_loss_that_reaches_no_weight():
    def dummy(trainer, result, batch):
        return torch.zeros((), requires_grad=True) if batch == 1 else result

    trainer = trained(Linear, ("post-loss", dummy), values=[1, 6], gradient_accumulation_steps=2)
    assert trainer.model.w.item() == -3


@pytest.mark.parametrize("clears", [True, False])
def test_a_callback_may_make_gradients_for_itself_under_fp16_if_it_clears_them(clears):
    def attack(trainer, batch):
        trainer.model(batch).backward()
        if clears:
            trainer.model.zero_grad()

    refusal = pytest.raises(TrainingError, match="without self.backward")
    with contextlib.nullcontext() if clears else refusal:
        trainer = trained(Linear, ("pre-step", attack), values=[0.25], mixed_precision="fp16")
        assert trainer.model.w.item() == -0.25


class Retrying(Linear):
    """The backward pass of a 2 fails once, after it has reached the weight."""

    def step(self, batch):
        if batch.item() == 2:
            failing = self.model.w.register_post_accumulate_grad_hook(lambda _: 1 / 0)
            with failing, pytest.raises(ZeroDivisionError):
                super().step(batch)
        return super().step(batch)


def test_a_failed_backward_pass_can_be_retried_unless_it_spoilt_earlier_gradients():
    settings = {"gradient_accumulation_steps": 2}
    assert trained(Retrying, values=[2, 6], **settings).model.w.item() == -4
    with pytest.raises(TrainingError, match="failed half way"):
        trained(Retrying, values=[6, 2], **settings)


def test_a_step_by_hand_leaves_nothing_in_the_way():
    trainer = linear([1], gradient_accumulation_steps=2)
    saved = trainer.save()
    trainer.step(torch.ones(1))
    trainer.model(torch.ones(1)).backward()
    trainer.load(saved)
    assert trainer.model.w.grad is None


class While(Linear):
    def train(self):
        while self.state.epoch < self.config.epochs:
            self.epoch()
        return self.state


class Counted(Linear):
    def train(self):
        for _ in range(self.config.epochs):
            self.epoch()
        return self.state


class FromWhereItIs(Linear):
    def train(self):
        self.resume()
        for epoch in range(self.state.epoch, self.config.epochs):
            assert epoch == self.state.epoch or self.global_step == 3  # paused
            self.epoch()
        return self.state


class WithoutEpoch(Linear):
    def train(self):
        for _ in range(self.config.epochs):
            for batch in self.iter_batches():
                self.step(batch)
        return self.state


@pytest.mark.parametrize("cls", [While, Counted, FromWhereItIs, WithoutEpoch])
def test_an_override_of_train_logs_saves_pauses_and_resumes(cls):
    def run(*callbacks):
        seen = []
        settings = {"epochs": 3, "output_dir": "run", "save_at_end": True}
        trainer = trained(cls, *callbacks, *recorder(seen, "step"), values=[1, 2], **settings)
        return len(seen), trainer.model.w.item(), result("run")["status"]

    assert run(at_step(3, ask("pause"))) == (3, -4, "stopped")
    assert [run(), run()] == [(3, -9, "finished"), (0, -9, "finished")]
    assert [record["step"] for record in records("run")] == [1, 2, 3, 4, 5, 6]
    assert steps_in("run/checkpoints") == [3, 6]


def test_an_override_of_train_that_returns_early_is_saved():
    class Once(Linear):
        def train(self):
            self.epoch()

    trained(Once, values=[1, 2], epochs=5, output_dir="run", save_at_end=True)
    assert (steps_in("run/checkpoints"), result("run")["status"]) == ([2], "stopped")


def test_an_override_of_train_is_told_of_the_limit_and_keeps_the_result_of_its_own_batches():
    class Twice(Linear):
        def train(self):
            self.epoch()
            self.epoch()

    class Apart(Linear):
        def train(self):
            for batch in self.train_dataloader:
                self.step(batch)

    with pytest.raises(TrainingError, match="Set epochs or max_steps"):
        trained(Twice)
    for _ in range(2):
        apart = trained(Apart, values=[1, 2, 6], gradient_accumulation_steps=2, output_dir="run")
        assert apart.model.w.item() == -7.5
    assert steps_in("run/exports") == [records("run")[-1]["step"]] == [2]


def test_lines_before_super_come_before_the_resume_and_it_can_be_called_twice():
    class InPhases(Linear):
        def train(self):
            self.total = 0
            super().train()
            self.config.epochs += 1
            return super().train()

        def pre_step_callback(self, batch):
            self.total += batch.item()

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    settings = {"values": [1, 2], "output_dir": "run", "save_at_end": True}
    assert trained(InPhases, epochs=1, **settings).total == 6
    assert trained(InPhases, epochs=2, **settings).total == 9


def test_a_mistake_in_the_loss_shows_the_stages_and_little_else():
    class Wrong(Linear):
        def loss(self, batch):
            return 1 / 0

    trainer = linear([1], ("pre-step", lambda trainer: None), cls=Wrong)
    with pytest.raises(ZeroDivisionError) as caught:
        trainer.train()
    names = [entry.name for entry in traceback.extract_tb(caught.tb)]
    assert names[-4:] == ["train", "epoch", "step", "loss"] and len(names) <= 8
