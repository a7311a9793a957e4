"""Whole-set metrics, several sets, predictions, and ending with the best weights."""

import json
import random
from pathlib import Path

import pytest
import torch
import torchmetrics
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from support import (
    Linear,
    Weight,
    ask,
    at_step,
    config,
    floats,
    linear,
    net,
    points,
    regression,
    result,
    steps_in,
    weights,
)
from tiny_lm import PAIRS, causal_lm
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from callback_trainer import (
    EMA,
    CheckpointError,
    ConfigError,
    EarlyStopping,
    LoRA,
    Skip,
    TrainingError,
)


def with_methods(**methods):
    return type("Custom", (Linear,), methods)


def test_collected_values_come_whole_and_in_order_before_post_evaluate():
    seen = {}

    def eval_step(self, batch):
        self.collect(value=batch, text=[f"#{x:g}" for x in batch])
        self.collect(ragged=batch[:, None].repeat(1, len(batch)), array=batch.numpy())
        batch += 100
        return {"mean": batch.mean()}

    def compute_metrics(self, collected):
        seen.update(collected)
        return {"median": collected["value"].median()}

    cls = with_methods(eval_step=eval_step, compute_metrics=compute_metrics)
    note = "post-evaluate", lambda trainer, metrics: seen.update(result=dict(metrics))
    linear([1], note, cls=cls, eval_data=floats([4, 0, 9]), eval_batch_size=2).evaluate()
    assert seen["result"] == pytest.approx({"eval_mean": 100 + 13 / 3, "eval_median": 4})
    assert seen["value"].tolist() == seen["array"].tolist() == [4, 0, 9]
    assert seen["text"] == ["#4", "#0", "#9"]
    assert [row.tolist() for row in seen["ragged"]] == [[4, 4], [0, 0], [9]]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"eval_step": lambda self, batch: self.collect(x=batch)}, "Define compute_metrics"),
        ({"eval_step": lambda self, batch: self.collect(x=batch.mean())}, "one item per example"),
        ({"loss": lambda self, batch: self.collect(x=batch)}, r"call it in eval_step\(\)"),
        ({"eval_step": lambda self, batch: {"m": torchmetrics.MeanMetric()}}, "Make it once"),
    ],
)
def test_mistakes_in_collecting(methods, message):
    with pytest.raises(TrainingError, match=message):
        linear([1], cls=with_methods(**methods), eval_data=floats([1, 2])).train()


def test_metric_objects_are_computed_once_over_each_set_and_reset():
    area = torchmetrics.AUROC("binary")
    more = torchmetrics.MetricCollection({"top": torchmetrics.MaxMetric()})

    def eval_step(self, batch):
        area.update(*batch)
        more.update(batch[0])
        return {"auroc": area, "more": more}

    torch.manual_seed(0)
    sets = {name: (torch.rand(11), torch.arange(11) % 2) for name in ("a", "b")}
    data = {name: list(zip(*tensors, strict=True)) for name, tensors in sets.items()}
    trainer = linear([1], cls=with_methods(eval_step=eval_step), eval_data=data, eval_batch_size=3)
    expected = {f"eval_{name}_auroc": roc_auc_score(y, x) for name, (x, y) in sets.items()}
    expected |= {f"eval_{name}_top": x.max().item() for name, (x, _) in sets.items()}
    assert trainer.evaluate() == pytest.approx(expected) and area.update_count == 0


def test_a_metric_object_that_training_has_updated_is_refused():
    def loss(self, batch):
        self.mean.update(batch)
        return self.model(batch)

    def eval_step(self, batch):
        return {"loss": self.loss(batch), "mean": self.mean}

    trainer = linear([1], cls=with_methods(loss=loss, eval_step=eval_step), eval_data=floats([5]))
    trainer.mean = torchmetrics.MeanMetric()
    assert trainer.evaluate()["eval_mean"] == trainer.evaluate()["eval_mean"] == 5
    with pytest.raises(TrainingError, match="one object for training and another"):
        trainer.train()


def test_two_collections_need_names_of_their_own():
    def scores(prefix):
        low, high = (
            torchmetrics.MetricCollection({"top": torchmetrics.MaxMetric()}, prefix=each)
            for each in (None, prefix)
        )

        def eval_step(self, batch):
            low.update(batch)
            high.update(10 * batch)
            return {"low": low, "high": high}

        return linear([1], cls=with_methods(eval_step=eval_step)).evaluate(floats([2]))

    assert scores("high_") == {"eval_top": 2, "eval_high_top": 20}
    with pytest.raises(TrainingError, match="a prefix of its own"):
        scores(None)


def test_a_compute_metrics_that_is_never_called_is_refused():
    trainer = linear([1], cls=with_methods(compute_metrics=lambda self, collected: {"sum": 1}))
    with pytest.raises(TrainingError, match=r"never called.*self.collect\("):
        trainer.evaluate(floats([2, 3]))


def test_sets_have_names_and_any_data_can_be_scored():
    seen = []
    note = "pre-eval-step", lambda trainer: seen.append(trainer.state.eval_set)
    sets = {"near": floats([1]), "far": floats([8, 10])}
    trainer = linear([1], note, eval_data=sets, metric_for_best="far_loss")
    assert (trainer.train().best_metric, seen) == (9, ["near", "far", "far"])
    assert trainer.state.log_history[-1]["eval_near_loss"] == 1
    assert trainer.evaluate(floats([3])) == {"eval_loss": 3}
    assert trainer.evaluate({"test": iter(floats([5]))}) == {"eval_test_loss": 5}


@pytest.mark.parametrize("event", ["post-epoch", "post-step", "pre-evaluate", "post-evaluate"])
def test_only_the_loops_own_evaluations_count(event):
    def score_test_set(trainer):
        if trainer.training or trainer.control.serving == "evaluate":
            assert trainer.evaluate(floats([99]))["eval_loss"] >= 90

    improving = (
        "post-evaluate",
        lambda t, metrics: {"eval_loss": metrics["eval_loss"] - t.global_step},
    )
    trainer = Linear(
        config(epochs=4, metric_for_best="loss", learning_rate=1),
        model=Weight(),
        train_data=floats([1]),
        eval_data=floats([5]),
        scheduler=lambda optimizer: ReduceLROnPlateau(optimizer, patience=0),
        callbacks=[improving, (event, score_test_set), EarlyStopping(patience=1)],
    )
    state = trainer.train()
    assert (state.epoch, state.best_metric, trainer.optimizer.param_groups[0]["lr"]) == (4, 1, 1)


def test_early_stopping_says_so_if_no_evaluation_counts(capsys):
    own = "post-epoch", lambda trainer: trainer.evaluate() and None
    stopping = EarlyStopping(patience=1)
    linear([1], own, stopping, eval_data=floats([1]), eval_every=None, epochs=3).train()
    assert capsys.readouterr().err.count("Set trainer.control.should_evaluate") == 1


@pytest.mark.parametrize(
    "output",
    [
        lambda batch: batch.expand(3, -1),
        lambda batch: [batch, batch, batch],
        lambda batch: (batch, {"first": batch[:1]}),
    ],
)
def test_predictions_that_do_not_line_up_with_the_data_are_refused(output):
    trainer = linear([1], cls=with_methods(predict_step=lambda self, batch: output(batch)))
    with pytest.raises(TrainingError, match="for a batch of 2 examples.*on the first axis"):
        trainer.predict(torch.utils.data.DataLoader(floats(range(4)), 2))


@pytest.mark.parametrize("loader", [{"shuffle": True}, {"drop_last": True}])
def test_predictions_are_of_the_whole_dataset_in_its_order(loader):
    trainer = linear([1], cls=with_methods(predict_step=lambda self, batch: batch))
    data = torch.utils.data.DataLoader(floats(range(9)), 2, **loader)
    assert trainer.predict(data).tolist() == list(range(9))


def test_each_prediction_draws_anew_and_training_does_not_notice():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(())

    def draw(self, batch):
        return batch, torch.rand(len(batch))

    trainer = linear([1], cls=with_methods(predict_step=draw))
    before = torch.get_rng_state()
    drawn = torch.cat([torch.cat(trainer.predict(Noisy())) for _ in range(3)])
    assert len(drawn.unique()) == 24 and torch.equal(torch.get_rng_state(), before)


def test_predictions_are_in_order_from_the_averaged_model_in_eval_mode():
    trainer = regression(EMA(0.5), model=net(0.5), eval_batch_size=7, learning_rate=0.1)
    trainer.train()
    generator, predictions = torch.get_rng_state(), trainer.predict(points())
    assert trainer.model.training and torch.equal(generator, torch.get_rng_state())
    with trainer.get_callback(EMA).swapped_in(trainer):
        assert torch.allclose(predictions, trainer.model.eval()(points().tensors[0]), atol=1e-6)
    assert not predictions.requires_grad


def test_predictions_keep_their_structure_and_a_batch_can_be_skipped():
    def predict_step(self, batch):
        return {"twice": 2 * batch, "both": (batch, [str(int(x)) for x in batch])}

    def choose(trainer, batch):
        if batch[0] == 2:
            raise Skip

    cls = with_methods(predict_step=predict_step)
    found = linear([1], ("pre-predict-step", choose), cls=cls, batch_size=2).predict(
        floats(range(5))
    )
    assert (found["twice"].tolist(), found["both"][1]) == ([0, 2, 8], ["0", "1", "4"])


def test_predicting_draws_a_bar_on_a_terminal(monkeypatch, capsys):
    trainer = regression(progress=True)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    trainer.predict(points())
    assert "0/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "greater"),
    [
        *[(name, True) for name in ("auroc", "eval_accuracy", "dev_f1", "mAP")],
        *[(name, False) for name in ("eval_loss", "eval_dev_loss", "wer", "RMSE")],
        *[(name, None) for name in ("score", "neg_log_loss", "kl_reward", "test_loss")],
    ],
)
def test_only_a_whole_well_known_name_has_a_direction(name, greater):
    trainer = linear([1], eval_data={"dev": floats([1])}, metric_for_best=name)
    if greater is None:
        with pytest.raises(ConfigError, match=f"higher or a lower {name}.*greater_is_better"):
            trainer.train()
        assert trainer.global_step == 0
    else:
        assert trainer.metric_criterion().greater is greater


def scored(name, *scores):
    return "post-evaluate", lambda trainer, metrics: {
        f"eval_{name}": scores[trainer.global_step - 1]
    }


def test_one_direction_serves_the_best_early_stopping_and_plateaus():
    trainer = Linear(
        config(epochs=9, metric_for_best="auroc", learning_rate=1, log_every=1, output_dir="run"),
        model=Weight(),
        train_data=floats([1]),
        eval_data=floats([1]),
        scheduler=lambda optimizer: ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
        callbacks=[scored("auroc", 0.5, 0.7, 0.9, 0.8, 0.6), EarlyStopping(patience=2)],
    )
    state = trainer.train()
    assert (state.best_metric, state.epoch) == (0.9, 5)
    assert [record["learning_rate"] for record in state.log_history] == [1, 1, 1, 1, 0.5]
    assert "higher auroc is better" in Path("run/train.log").read_text()


def test_a_plateau_that_contradicts_the_metric_is_refused():
    with pytest.raises(ConfigError, match="mode='max'"):
        Linear(
            config(),
            model=Weight(),
            train_data=floats([1]),
            eval_data=floats([1]),
            scheduler=lambda optimizer: ReduceLROnPlateau(optimizer, "max"),
        ).train()


class NearMinusThree(Linear):
    def eval_step(self, batch):
        return {"loss": (self.model.w + 3).abs()}


def ending_with_the_best(*callbacks, **settings):
    settings |= {"eval_every": 1, "metric_for_best": "loss", "load_best_at_end": True}
    settings |= {"learning_rate": 1, "output_dir": "run", "save_at_end": True, "keep_last": 1}
    return linear([2] * 4, *callbacks, cls=NearMinusThree, eval_data=floats([1]), **settings)


@pytest.mark.parametrize("async_save", [False, True])
def test_the_run_ends_with_the_average_that_was_scored_and_exports_it(async_save):
    # The weights are -2, -4, -6 and -8, and their average -1, -2.5, -4.25 and -6.125.
    for callbacks in ([at_step(3, ask("pause"))], [], []):
        trainer = ending_with_the_best(EMA(0.5), *callbacks, async_save=async_save)
        trainer.train()
        assert trainer.model.w.item() == (-6 if callbacks else -2.5)
    assert trainer.evaluate() == {"eval_loss": 0.5} and trainer.state.best_step == 2
    assert (steps_in("run/exports"), result("run")["status"]) == ([4], "finished")
    assert load_file("run/exports/step-4/model.safetensors")["w"] == -2.5
    assert result("run")["latest_export"]["metrics"] == {"eval_loss": 0.5}


def test_the_best_checkpoint_gives_the_average_that_was_scored():
    settings = {"eval_every": 1, "metric_for_best": "loss", "learning_rate": 1}
    trainer = linear([2] * 4, EMA(0.5), cls=NearMinusThree, eval_data=floats([1]), **settings)
    trainer.load_weights(trainer.train().best_checkpoint)
    assert (trainer.model.w.item(), trainer.evaluate()) == (-2.5, {"eval_loss": 0.5})


def test_the_best_weights_do_not_replace_those_of_the_last_checkpoint():
    trainer = ending_with_the_best()
    trainer.train()
    with pytest.raises(CheckpointError, match=r"Call export\(\)"):
        trainer.save()
    trainer.load_weights("run/checkpoints/step-4")
    assert trainer.model.w.item() == -8


def test_training_on_after_the_best_goes_on_from_the_last_update():
    seen = []
    trainer = ending_with_the_best(
        ("pre-step", lambda trainer: seen.append(trainer.model.w.item()))
    )
    trainer.train()
    trainer.config.epochs = 2
    trainer.train()
    assert (seen, trainer.model.w.item()) == ([0, -2, -4, -6, -8, -10, -12, -14], -2)
    with pytest.raises(ConfigError, match="needs metric_for_best"):
        linear([1], load_best_at_end=True)


@pytest.mark.parametrize("stage", ["save", "export"])
def test_load_weights_takes_nothing_else(stage):
    def model(seed):
        made = net(seed=seed)
        made.register_buffer("edges", (seed * torch.eye(2)).to_sparse())
        return made

    trained, fresh = regression(model=model(1)), regression(model=model(2), optimizer="sgd")
    trained.train()
    folder = getattr(trained, stage)()
    fresh.load_weights(str(folder))
    assert torch.equal(fresh.model[0].weight, trained.model[0].weight)
    assert torch.equal(fresh.model.edges.to_dense(), torch.eye(2))
    assert (fresh.global_step, fresh.train().global_step) == (0, 3)
    with pytest.raises(CheckpointError, match="another model"):
        regression(model=nn.Linear(4, 1)).load_weights(folder)
    with pytest.raises(CheckpointError, match="There is no"):
        fresh.load_weights("nowhere")


@pytest.mark.parametrize("callbacks", [[], [LoRA]])
def test_load_weights_reads_a_language_models_export(tiny, callbacks):
    trained = causal_lm(tiny, PAIRS, *callbacks, max_steps=2, learning_rate=0.01)
    trained.train()
    fresh = causal_lm(tiny, PAIRS, *callbacks)
    assert not torch.equal(weights(fresh), weights(trained))
    fresh.load_weights(trained.export())
    assert torch.equal(weights(fresh), weights(trained))


def test_a_new_trainer_scores_the_checkpoint_that_resume_names():
    trained = regression(eval_data=points(), output_dir="run", save_at_end=True)
    trained.train()
    scorer = regression(eval_data=points(), resume="run/checkpoints/step-3")
    assert scorer.evaluate() == trained.evaluate()
    assert scorer.global_step == 3


def test_no_seed_leaves_the_generators_alone_and_the_run_still_resumes():
    def order(torch_seed, *callbacks, **settings):
        seen, model = [], Weight()
        torch.manual_seed(torch_seed)
        before = torch.get_rng_state(), random.getstate()
        trainer = Linear(
            config(seed=None, batch_size=2, **settings),
            model=model,
            train_data=floats(range(12)),
            callbacks=[("pre-step", lambda t, batch: seen.extend(batch.tolist())), *callbacks],
        )
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
        trainer.train()
        return seen

    assert order(1) == order(1) != order(2)
    begun = order(1, at_step(2, ask("pause")), output_dir="run")
    assert begun + order(2, output_dir="run") == order(1)


def test_ending_with_the_best_is_refused_without_one():
    settings = {"metric_for_best": "loss", "load_best_at_end": True}
    with pytest.raises(TrainingError, match="no best checkpoint"):
        linear([1], eval_data=floats([float("nan")]), **settings).train()
    with pytest.raises(ConfigError, match="eval_every is off"):
        linear([1], eval_data=floats([1]), eval_every=None, **settings).train()


def test_a_last_export_that_failed_is_made_by_the_next_start():
    def fail(trainer):
        raise OSError

    def job(*callbacks, epochs):
        settings = {"metric_for_best": "loss", "load_best_at_end": True, "output_dir": "run"}
        return linear([1], *callbacks, eval_data=floats([1]), epochs=epochs, **settings)

    job(epochs=1).train()
    with pytest.raises(OSError):
        job(("pre-export", fail), epochs=3).train()
    job(epochs=3).train()
    assert json.loads(Path("run/train_result.json").read_text())["latest_export"]["step"] == 3
