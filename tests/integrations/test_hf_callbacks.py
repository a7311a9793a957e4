"""transformers' callbacks on our trainer, beside transformers' own Trainer."""

from pathlib import Path

import pytest
import torch
import transformers
from support import Linear, ask, at_step, floats, linear, steps_in, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_lm import PAIRS, causal_lm
from transformers import DefaultFlowCallback, EarlyStoppingCallback, TrainerCallback
from transformers.integrations import TensorBoardCallback

EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]


def recording():
    seen = []

    def method(name):
        def note(self, args, state, control, **parts):
            assert parts.keys() >= {
                "model",
                "processing_class",
                "optimizer",
                "lr_scheduler",
                "train_dataloader",
            }
            seen.append((name, state.global_step, round(state.epoch, 6)))

        return note

    return type("Recording", (TrainerCallback,), {name: method(name) for name in EVENTS})(), seen


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("every", [2, "epoch"])
def test_losses_and_events_match_transformers_trainer(tiny, every):
    shared = {
        "max_steps": 30,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "warmup_steps": 3,
        "max_grad_norm": 1.0,
    }
    callback, our_events = recording()
    intervals = {"log_every": 1 if every == 2 else every, "eval_every": every, "save_every": every}
    ours = causal_lm(
        tiny,
        PAIRS[:22],
        callback,
        eval_share=0.1,
        eval_split="random",  # exactly two rows
        batch_size=4,
        shuffle=False,
        scheduler="linear",
        **shared,
        **intervals,
    )
    ours.train()

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, dataset):
            return torch.utils.data.SequentialSampler(dataset)

    strategy = "steps" if every == 2 else every
    arguments = transformers.TrainingArguments(
        "theirs",
        per_device_train_batch_size=4,
        **dict.fromkeys(["logging_strategy", "eval_strategy", "save_strategy"], strategy),
        logging_steps=1,
        eval_steps=2,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        **shared,
    )
    callback, their_events = recording()
    theirs = InOrder(
        transformers.AutoModelForCausalLM.from_pretrained(tiny),
        arguments,
        ours.train_dataloader.collate_fn,
        ours.train_dataloader.dataset,
        ours.eval_dataloader.dataset,
        callbacks=[callback],
    )
    theirs.train()
    # Over several updates, their logged loss is a plain mean, and ours is weighted by tokens.
    for key in ("loss" if every == 2 else "eval_loss", "learning_rate"):
        found = [
            [r[key] for r in trainer.state.log_history if key in r] for trainer in (ours, theirs)
        ]
        assert len(found[0]) == (30 if every == 2 else 10)
        assert found[0] == pytest.approx(found[1], abs=1e-4)
    assert our_events == their_events


def test_early_stopping_counts_across_a_resume():
    def job(*callbacks):
        scores = (
            "post-evaluate",
            lambda t, _: {"eval_loss": [5, 4, 6, 6, 6, 6, 6][t.global_step - 1]},
        )
        settings = {"eval_every": 1, "metric_for_best": "loss", "output_dir": "run"}
        return linear(
            range(7),
            scores,
            EarlyStoppingCallback(3),
            *callbacks,
            eval_data=floats([1]),
            **settings,
        )

    assert job(at_step(4, ask("pause"))).train().global_step == 4
    assert job().train().global_step == 5


def test_tensorboard_callback():
    settings = {"output_dir": "run", "log_every": 1}
    trainer = linear([1, 1], eval_data=floats([3]), **settings)
    trainer.add_callback(TensorBoardCallback)
    trainer.train()
    (file,) = Path("run").rglob("events.out.*")
    events = EventAccumulator(str(file)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/loss")] == [
        (1, 0),
        (2, pytest.approx(-0.1)),
    ]
    assert [(e.step, e.value) for e in events.Scalars("eval/loss")] == [(2, 3)]


class OlderFlow(DefaultFlowCallback):
    def __init__(self):
        self.samples = []

    def on_step_end(self, args, state, control, **kwargs):
        if args.evaluation_strategy == "steps" and state.global_step % args.eval_steps == 0:
            control.should_evaluate = True
        if state.global_step % (args.logging_steps * 2) == 0:
            control.should_save = True
            model = kwargs["model"].eval()
            self.samples.append(
                model.generate(
                    torch.tensor([[5]]), do_sample=True, max_new_tokens=3, pad_token_id=256
                )
            )
        if state.global_step >= state.max_steps:
            control.should_training_stop = True
        return control

    def on_epoch_end(self, args, state, control, **kwargs):
        kwargs["model"].save_pretrained(Path(args.output_dir, f"epoch-{round(state.epoch)}"))
        return super().on_epoch_end(args, state, control, **kwargs)


def test_an_older_flow_callback_steers_and_its_sampling_leaves_training_alone(tmp_path):
    from tiny_lm import make_model

    model = make_model(tmp_path / "with-dropout", dropout=0.2)
    settings = {"eval_share": 0.25, "batch_size": 6, "epochs": 2, "log_every": 1, "eval_every": 3}
    flow = OlderFlow()
    steered = causal_lm(model, PAIRS, flow, output_dir="run", **settings)
    steered.train()
    plain = causal_lm(model, PAIRS, **settings)
    plain.train()
    assert (steps_in("run/checkpoints"), len(flow.samples)) == ([2, 4, 6], 3)
    assert sorted(path.parent.name for path in Path("run").glob("epoch-*/model.safetensors")) == [
        "epoch-1",
        "epoch-2",
    ]
    assert torch.equal(weights(steered), weights(plain))


def test_flags_can_be_cleared_too_and_callbacks_share_one_control():
    seen = []

    class Steering(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save &= state.global_step != 2
            control.should_epoch_stop = state.global_step == 3
            control.should_training_stop = state.global_step == 5

    class Watching(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            seen.append(control.should_save)

    class Listed(Linear):
        callbacks = [Steering]

    trainer = linear(range(9), Watching(), cls=Listed, epochs=3, save_every=2, output_dir="run")
    state = trainer.train()
    assert (state.global_step, state.epoch, steps_in("run/checkpoints")) == (5, 1, [4])
    assert seen == [False, False, False, True, False]
    assert isinstance(trainer.get_callback(Steering), Steering)
