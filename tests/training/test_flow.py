"""What fires when: stages, intervals, control flags and Skip."""

import gc
import weakref

import pytest
import torch
from support import (
    Linear,
    Regression,
    ask,
    at_step,
    floats,
    linear,
    points,
    recorder,
    records,
    regression,
    result,
    steps_in,
)

from callback_trainer import (
    CallbackError,
    Skip,
    TrainingError,
    UserError,
    every,
    main_process_only,
    training_only,
)

SERVED = ("log", "evaluate", "export", "save", "snapshot")


def skip(trainer):
    raise Skip


def served(*callbacks, data=range(10), **settings):
    seen = []
    trainer = linear(data, *recorder(seen, *SERVED), *callbacks, eval_data=floats([1]), **settings)
    trainer.train()
    return seen


def test_every_stage_fires_in_order():
    seen = []

    class Watched(Regression):
        pass

    stages = [stage.name for stage in regression()._callback_plan.stages]
    Watched.callbacks += [(f"pre-{s}", lambda t, s=s: seen.append(s)) for s in stages]
    regression(
        cls=Watched, eval_data=points(2), max_steps=1, save_at_end=True, export_every=1
    ).train()
    assert " ".join(seen) == (
        "init create-model create-data create-dataloader create-data create-dataloader "
        "create-optimizer create-scheduler train epoch step loss backward optimizer-step "
        "log evaluate eval-step loss export commit save commit"
    )


def test_what_is_due_is_served_after_post_step_once_and_in_order():
    seen = []
    intervals = dict.fromkeys(["log_every", "eval_every", "export_every", "save_every"], 2)
    linear(
        range(2),
        *recorder(seen, "step", *SERVED),
        eval_data=floats([1]),
        snapshot_every=1,
        **intervals,
    ).train()
    assert seen == [("step", 1), ("snapshot", 1), *((s, 2) for s in ("step", *SERVED[:4]))]


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("count", [8, 10])
def test_the_last_update_is_served_too_and_once(kind, count):
    seen = served(
        data=kind(floats(range(count))),
        eval_every=4,
        save_every=4,
        save_at_end=True,
        log_every=None,
    )
    assert seen == [(s, step) for step in sorted({4, 8, count}) for s in ("evaluate", "save")]


def test_a_stream_that_ends_between_intervals_is_served_in_order():
    seen = served(data=iter(floats(range(3))), export_every=9, save_at_end=True)
    assert seen == [("log", 3), ("evaluate", 3), ("export", 3), ("save", 3)]


def test_epoch_intervals_first_step_and_delay():
    seen = served(
        data=range(3),
        epochs=3,
        log_every=None,
        log_first_step=True,
        eval_delay=4,
        save_every="epoch",
    )
    assert seen == [
        ("log", 1),
        ("save", 3),
        ("evaluate", 6),
        ("save", 6),
        ("evaluate", 9),
        ("save", 9),
    ]


@pytest.mark.parametrize(
    ("limits", "steps", "epochs"),
    [
        ({}, 4, 1),
        ({"max_steps": 9}, 9, 2),
        ({"max_steps": 9, "epochs": 2}, 8, 2),
        ({"max_steps": 2, "epochs": 2}, 2, 0),
    ],
)
def test_the_first_limit_ends_the_run(limits, steps, epochs):
    trainer = linear(range(4), **limits)
    assert trainer.total_steps == steps
    state = trainer()
    assert (state.global_step, state.epoch, state.samples_seen) == (steps, epochs, steps)


@pytest.mark.parametrize("flag", ["log", "evaluate", "export", "save"])
def test_a_flag_is_served_once_after_its_update(flag):
    request = at_step(2, ask(flag), "pre-step")
    assert served(request, log_every=None, eval_every=None) == [(flag, 3)]


def test_what_evaluate_and_save_callbacks_ask_for_comes_before_the_next_update():
    seen = served(
        ("post-evaluate", ask("save")),
        ("post-save", ask("log")),
        ("post-save", ask("evaluate")),
        ("post-log", ask("stop")),
        eval_every=3,
        log_every=None,
    )
    assert seen == [("evaluate", 3), ("save", 3), ("log", 3)]


def test_stop_serves_a_last_update_and_pause_only_saves():
    assert served(at_step(3, ask("stop")), save_at_end=True) == [
        ("log", 3),
        ("evaluate", 3),
        ("save", 3),
    ]
    assert served(at_step(3, ask("pause")), output_dir="run") == [("save", 3)]
    assert result("run")["status"] == "stopped"


def test_a_pause_within_an_epoch_leaves_post_epoch_to_the_resumed_run():
    seen = []
    trainer = linear(range(4), at_step(2, ask("pause")), *recorder(seen, "epoch"))
    assert [trainer.train().global_step for _ in range(2)] == [2, 4]
    assert seen == [("epoch", 4)]


def test_an_evaluation_is_in_the_result_file_before_the_next_update():
    seen = []
    read = at_step(2, lambda trainer: seen.append(result("run")["metrics"]), "pre-step")
    linear(range(3), read, eval_data=floats([7]), eval_every=2, output_dir="run").train()
    assert seen == [{"step": 2, "eval_loss": 7}]


def test_flags_set_before_the_first_update_and_after_an_epoch():
    quiet = {"log_every": None, "eval_every": None, "epochs": 2}
    assert served(("pre-train", ask("evaluate")), **quiet) == [("evaluate", 0)]
    assert served(("post-epoch", ask("save")), **quiet) == [("save", 10), ("save", 20)]
    assert linear(range(3), ("pre-epoch", ask("stop"))).train().global_step == 0
    assert linear(range(3), ("post-epoch", ask("stop")), epochs=5).train().global_step == 3


def test_end_epoch_goes_on_with_the_next():
    seen = []
    note = "pre-step", lambda trainer, batch: seen.append(batch.item())
    linear(range(4), note, at_step(2, ask("end_epoch")), epochs=2).train()
    assert seen == [0, 1, 0, 1, 2, 3]


def test_a_misspelt_flag_is_an_error():
    with pytest.raises(UserError, match="'should_evaluate'"):
        linear([1]).control.should_eval = True


@pytest.mark.parametrize("dropped", [2, 6])
def test_a_skipped_micro_batch_is_dropped_and_its_window_closes(dropped):
    def drop(trainer, batch):
        if batch == dropped:
            raise Skip

    trainer = linear([2, 6, 10, 10], ("pre-step", drop), gradient_accumulation_steps=2)
    assert trainer.train().global_step == 2
    assert trainer.model.w.item() == pytest.approx(-0.1 * (8 - dropped + 10))


def test_a_skipped_update_clears_gradients_and_leaves_step_and_scheduler():
    def drop(trainer):
        if trainer.model.w.grad == 5:
            raise Skip

    seen = []
    trainer = linear([1, 5, 1], ("pre-optimizer-step", drop), *recorder(seen, "log"), log_every=1)
    state = trainer.train()
    assert (state.global_step, state.skipped_updates, trainer.scheduler.last_epoch) == (2, 1, 2)
    assert seen == [("log", 1), ("log", 2)]
    assert trainer.model.w.item() == pytest.approx(-0.2)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("pre-backward", "backward cannot be skipped"),
        ("pre-loss", r"Skip\(result\)"),
        ("pre-create-model", "no model"),
        ("pre-create-optimizer", "must give an optimizer"),
        ("pre-create-dataloader", "must give a DataLoader"),
        ("pre-step", "made no update"),
        ("pre-optimizer-step", "made no update"),
        ("pre-epoch", "skipped epoch"),
    ],
)
def test_skips_that_leave_nothing_to_go_on_with_are_errors(event, message):
    with pytest.raises(UserError, match=message):
        linear([1, 2], (event, skip), max_steps=5).train()


def test_a_skipped_evaluation_or_log_leaves_no_record_unless_it_brings_a_result():
    def answer(trainer):
        raise Skip({"eval_loss": 7.0})

    assert (
        linear([1], ("pre-evaluate", skip), ("pre-log", skip), eval_data=floats([1]))
        .train()
        .log_history
        == []
    )
    assert (
        linear([1], ("pre-evaluate", answer), eval_data=floats([1]))
        .train()
        .log_history[0]["eval_loss"]
        == 7
    )


def test_eval_batches_can_be_rewritten_or_skipped():
    def choose(trainer, batch):
        if batch[0] == 0:
            raise Skip
        return batch[:1] if batch[0] == 2 else None

    trainer = linear(
        [1], ("pre-eval-step", choose), eval_data=floats([0, 0, 2, 9, 5, 5]), batch_size=2
    )
    assert trainer.evaluate() == {"eval_loss": 4}


class LeavesOutTheUpdate(Linear):
    def step(self, batch):
        self.backward(self.loss(batch))


class AlwaysUpdates(Linear):
    def step(self, batch):
        self.backward(loss=self.loss(batch))
        self.optimizer_step()


class SplitsItsBatch(Linear):
    def step(self, batch):
        return super().step(batch) if len(batch) == 1 else [self.step(x) for x in batch.split(1)]


class TwoBackwards(Linear):
    def step(self, batch):
        for share in (0.25, 0.75):
            self.backward(share * self.loss(batch))


class OwnBackward(Linear):
    def backward(self, loss):
        loss.backward()


class ChainedBackward(Linear):
    def backward(self, loss):
        super().backward(loss)


class OwnUpdate(Linear):
    def optimizer_step(self):
        self.optimizer.step()


class OwnEpoch(Linear):
    def epoch(self):
        for batch in self.iter_batches():
            self.step(batch=batch)


@pytest.mark.parametrize(
    "cls",
    [
        LeavesOutTheUpdate,
        AlwaysUpdates,
        SplitsItsBatch,
        TwoBackwards,
        OwnBackward,
        ChainedBackward,
        OwnUpdate,
        OwnEpoch,
    ],
)
def test_overrides_keep_the_arithmetic(cls):
    trainer = linear(
        [1, 2, 6, 3, 3, 3, 8], cls=cls, batch_size=2, gradient_accumulation_steps=2, log_every=1
    )
    state = trainer.train()
    assert state.global_step == 2
    assert trainer.model.w.item() == pytest.approx(-0.3 - 1.4 / 3)
    assert state.log_history[1]["loss"] == pytest.approx(-0.3 * 14 / 3)


def test_a_bare_loss_backward_works_unless_it_needs_scaling():
    class Bare(Linear):
        def step(self, batch):
            self.loss(batch).backward()

    trainer = linear([1, 2], cls=Bare)
    trainer.train()
    assert trainer.model.w.item() == pytest.approx(-0.3)
    with pytest.raises(TrainingError, match=r"self.backward\(loss\)"):
        linear([1, 2], cls=Bare, gradient_accumulation_steps=2).train()


def test_an_epoch_override_may_leave_early_but_must_use_batches():
    class Brief(Linear):
        def epoch(self):
            self.step(next(self.iter_batches()))

    class Bypassing(Linear):
        def epoch(self):
            for batch in self.train_dataloader:
                self.step(batch)

    state = linear([1, 2, 3], cls=Brief, epochs=2, gradient_accumulation_steps=2).train()
    assert (state.global_step, state.epoch) == (2, 2)
    with pytest.raises(TrainingError, match=r"self.iter_batches\(\)"):
        linear([1], cls=Bypassing).train()


def test_steps_can_be_taken_by_hand():
    trainer = linear([0], gradient_accumulation_steps=2)
    loss = trainer.step(torch.tensor([1.0, 1, 1]))
    assert (loss.requires_grad, trainer.global_step) == (False, 0)
    trainer.step(torch.tensor([5.0]))
    assert (trainer.global_step, trainer.model.w.item()) == (1, pytest.approx(-0.2))


def test_every_covers_all_events_of_its_updates():
    seen = []
    events = ["pre-step", "post-step", "post-optimizer-step", "post-log", "pre-epoch"]

    def note(event):
        return every(steps=2)(lambda trainer: seen.append((event, trainer.global_step)))

    entries = [(event, note(event)) for event in events]
    linear(range(6), *entries, gradient_accumulation_steps=2, log_every=1).train()
    assert seen == [
        *[("pre-step", 1), ("post-step", 1), ("pre-step", 1)],
        *[("post-optimizer-step", 2), ("post-step", 2), ("post-log", 2)],
    ]
    with pytest.raises(CallbackError, match="positive count"):
        every(lambda trainer: None)


def test_decorators_stack_on_objects_and_around_callbacks():
    seen = []

    class Watcher:
        @main_process_only
        @training_only
        @every(steps=2)
        def around_loss_callback(self, trainer, batch):
            yield
            seen.append(len(batch[0]))

    regression(Watcher(), eval_data=points(3), eval_every=1, batch_size=6).train()
    assert seen == [6, 2]


def test_a_pre_log_callback_rewrites_the_record_and_a_step_is_one_line():
    extend = "pre-log", lambda trainer, metrics: {**metrics, "note": "=a\tb", "t": torch.tensor(2)}
    trainer = linear(
        range(4), extend, eval_data=floats([3]), log_every=2, eval_every=1, output_dir="run"
    )
    trainer.train()
    lines = records("run")
    assert lines == trainer.state.log_history
    assert [(r["step"], r["eval_loss"], r.get("note"), r.get("t")) for r in lines[:2]] == [
        (1, 3, None, None),
        (2, 3, "=a\tb", 2),
    ]
    assert lines[1].keys() >= {"loss", "learning_rate", "samples_per_second", "peak_memory_mb"}


def test_train_can_be_called_again():
    trainer = linear(
        range(5), at_step(2, ask("stop")), output_dir="run", save_at_end=True, log_every=1
    )
    assert [trainer.train().global_step for _ in range(3)] == [2, 5, 5]
    assert trainer.model.w.item() == pytest.approx(-1)
    assert ([r["step"] for r in records("run")], steps_in("run/checkpoints")) == (
        [1, 2, 3, 4, 5],
        [2, 5],
    )


def test_a_trained_trainer_is_freed_by_reference_counting():
    regression(save_at_end=True).train()  # lazy imports hold frames of their own
    gc.collect()
    gc.disable()
    try:
        trainer = regression(
            eval_data=points(), save_at_end=True, async_save=True, scheduler="cosine"
        )
        trainer.train()
        references = [weakref.ref(part) for part in (trainer, trainer.model, trainer.optimizer)]
        del trainer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
