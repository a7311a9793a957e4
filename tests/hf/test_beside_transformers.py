"""The same script under transformers' Trainer and under ours."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hf_tasks import (
    TASKS,
    accuracy,
    answers,
    assert_same_weights,
    causal,
    masked,
    text,
    tokens,
    trained,
    trainer_for,
    translation,
    weights,
)

from callback_trainer import hf


def both(task, **settings):
    return [trainer_for(task, each, each.__name__, **settings) for each in (hf, transformers)]


def assert_same_arrays(ours, theirs):
    assert type(ours) is type(theirs)
    np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_weights_losses_and_predictions(task):
    ours, theirs = both(task, weight_decay=0.1, warmup_steps=2, logging_steps=1)
    before, result, expected = weights(ours), ours.train(), theirs.train()
    assert_same_weights(ours, theirs)
    assert (weights(ours) - before).abs().max() > 0.01
    assert (result.global_step, result.metrics.keys()) == (12, expected.metrics.keys())
    for key in ("train_loss", "epoch", "total_flos"):
        assert result.metrics[key] == pytest.approx(expected.metrics[key], rel=1e-4)
    for mine, other in zip(ours.state.log_history[:-1], theirs.state.log_history[:-1], strict=True):
        assert {key: mine[key] for key in other} == pytest.approx(other, rel=1e-3)
    output, expected = (each.predict(each.eval_dataset) for each in (ours, theirs))
    assert_same_arrays(output.predictions[0], expected.predictions[0])
    assert_same_arrays(output.predictions[-1], expected.predictions[-1])
    assert_same_arrays(output.label_ids, expected.label_ids)
    assert output.metrics.keys() == expected.metrics.keys()


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_accumulation_and_evaluation_equal_the_whole_batch(task):
    ours = trained(task, per_device_train_batch_size=3, gradient_accumulation_steps=3)
    sizes = {"per_device_train_batch_size": 9, "per_device_eval_batch_size": 22}
    whole = trained(task, transformers, "theirs", **sizes)
    assert_same_weights(ours, whole)
    metrics, expected = ours.evaluate(), whole.evaluate()
    assert metrics.keys() == expected.keys()
    assert metrics["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert ours.predict(ours.eval_dataset).metrics["test_loss"] == pytest.approx(
        metrics["eval_loss"]
    )


def test_examples_without_a_label_do_not_count_under_accumulation():
    def partly_labelled():
        model, data, collator = text()
        rows = [row | {"label": -100} if n % 5 in (1, 2) else row for n, row in enumerate(data)]
        return model, rows, collator

    ours = trained(partly_labelled, gradient_accumulation_steps=2)
    whole = trained(partly_labelled, transformers, "theirs", per_device_train_batch_size=8)
    assert_same_weights(ours, whole)


def test_the_defaults_are_transformers_own():
    unset = ["learning_rate", "adam_epsilon", "num_train_epochs", "per_device_train_batch_size"]
    ours, theirs = both(causal, **dict.fromkeys(unset, ...))
    before = weights(ours)
    assert ours.train().global_step == theirs.train().global_step == 9
    torch.testing.assert_close(weights(ours) - before, weights(theirs) - before, atol=1e-6, rtol=0)


_IS_RENAMED = hasattr(transformers.PreTrainedModel, "is_activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if _IS_RENAMED else "gradient_checkpointing"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (text, {"num_train_epochs": 1.4, "warmup_steps": 0.3, "lr_scheduler_type": "cosine"}),
        (text, {"max_steps": 8, "lr_scheduler_type": "constant", "max_grad_norm": 0}),
        (text, {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2}}),
        (text, {"optim": "sgd", "optim_args": "momentum=0.9", "dataloader_drop_last": True}),
        (text, {"adam_beta1": 0.5, "adam_beta2": 0.9, "label_smoothing_factor": 0.2}),
        (causal, {"optim": "adafactor", "label_smoothing_factor": 0.2}),
        (translation, {"label_smoothing_factor": 0.2, CHECKPOINTING: True}),
    ],
)
def test_other_arguments(task, settings):
    ours, theirs = both(task, **settings)
    assert ours.train().global_step == theirs.train().global_step
    assert_same_weights(ours, theirs)
    flag = f"is_{CHECKPOINTING}"
    assert getattr(ours.model, flag) == getattr(theirs.model, flag)


def test_intervals_events_metrics_and_the_best_model():
    def run(library):
        seen = []

        def method(name):
            return lambda self, args, state, control, **_: seen.append((name, state.global_step))

        names = ["on_log", "on_evaluate", "on_save", "on_predict", "on_train_end"]
        callback = type("Seen", (transformers.TrainerCallback,), {n: method(n) for n in names})
        given = {"compute_metrics": accuracy, "callbacks": [callback]}
        settings = {"eval_strategy": "steps", "save_strategy": "steps", "logging_steps": 0.25}
        best = {"load_best_model_at_end": True, "greater_is_better": True, "save_steps": 0.25}
        trainer = trained(text, library, library.__name__, given=given, **settings, **best)
        metrics = trainer.evaluate(metric_key_prefix="dev")
        trainer.predict(trainer.eval_dataset)
        return trainer, seen, metrics

    (ours, our_events, metrics), (theirs, their_events, expected) = run(hf), run(transformers)
    assert our_events == their_events
    assert_same_weights(ours, theirs)
    assert metrics.keys() == expected.keys() and metrics["dev_accuracy"] == expected["dev_accuracy"]
    for name in ("best_metric", "best_global_step", "max_steps", "epoch", "eval_steps"):
        assert getattr(ours.state, name) == pytest.approx(getattr(theirs.state, name), rel=1e-4)
    assert ours.state.best_model_checkpoint.endswith(f"checkpoint-{theirs.state.best_global_step}")
    assert ours.state.best_global_step < 12
    for mine, other in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert mine.keys() >= other.keys()


def test_what_compute_metrics_gets_of_several_sets():
    def run(library):
        seen = []

        def count(prediction):
            seen.append(prediction)
            return {"rows": len(prediction.label_ids)}

        given = {
            "compute_metrics": count,
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
        }
        trainer = trainer_for(tokens, library, given=given, include_for_metrics=["inputs", "loss"])
        data = trainer.eval_dataset
        return trainer.evaluate({"all": data, "few": data.select(range(5))}), seen[0]

    (metrics, ours), (expected, theirs) = run(hf), run(transformers)
    assert metrics.keys() - {"epoch"} == {k for k in expected if "prepar" not in k} - {"epoch"}
    assert (metrics["eval_all_rows"], metrics["eval_few_rows"]) == (22, 5)
    for name in ("predictions", "label_ids", "inputs", "losses"):
        assert_same_arrays(getattr(ours, name), getattr(theirs, name))


def test_generation():
    settings = {"predict_with_generate": True, "generation_max_length": 7}
    ours, theirs = both(translation, **settings)

    def texts(trainer, **options):
        output = trainer.predict(trainer.eval_dataset, **options)
        arrays = (np.where(each < 0, 0, each) for each in output[:2])
        return [
            trainer.processing_class.batch_decode(each, skip_special_tokens=True) for each in arrays
        ]

    ours.train(), theirs.train()
    assert texts(ours) == texts(theirs)
    beams = texts(ours, num_beams=2, max_length=4)
    assert beams == texts(theirs, num_beams=2, max_length=4) != texts(ours)
    ours.compute_metrics = lambda prediction: {"width": prediction.predictions.shape[1]}
    assert ours.evaluate(max_new_tokens=2)["eval_width"] == 3


def summed(outputs, labels, num_items_in_batch):
    logits = outputs.logits.flatten(0, 1)
    return F.cross_entropy(2 * logits, labels.flatten(), reduction="sum") / num_items_in_batch


def with_own_loss(library, kind):
    class Summing(library.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = summed(outputs, labels, num_items_in_batch)
            return (loss, outputs) if return_outputs else loss

    class Averaging(library.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **unused):
            outputs = model(**inputs)
            loss = F.cross_entropy(2 * outputs.logits.flatten(0, 1), inputs["labels"].flatten())
            return (loss, outputs) if return_outputs else loss

    if kind == "function":
        return {"given": {"compute_loss_func": summed}}
    return {"cls": Summing if kind == "sum" else Averaging}


@pytest.mark.parametrize("kind", ["sum", "mean", "function"])
def test_a_loss_of_the_scripts_equals_the_whole_batch(kind):
    ours = trained(masked, gradient_accumulation_steps=2, **with_own_loss(hf, kind))
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 22}
    whole = trained(masked, transformers, "theirs", **sizes, **with_own_loss(transformers, kind))
    assert_same_weights(ours, whole)
    assert ours.evaluate()["eval_loss"] == pytest.approx(whole.evaluate()["eval_loss"], rel=1e-4)


def test_a_subclass_that_scores_answers_after_its_own_pass():
    def run(library):
        class Answering(library.Trainer):
            def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
                score, self.compute_metrics = self.compute_metrics, None
                output = self.evaluation_loop(self.get_eval_dataloader(), "Evaluation")
                self.compute_metrics = score
                starts = output.predictions[0].argmax(-1)
                metrics = output.metrics | self.compute_metrics((starts, output.label_ids[0]))
                self.log(metrics)
                handler = self.callback_handler
                self.control = handler.on_evaluate(self.args, self.state, self.control, metrics)
                return metrics

        given = {
            "compute_metrics": lambda pair: {"eval_hits": int((pair[0] == pair[1]).sum())},
            "callbacks": [transformers.EarlyStoppingCallback(2, early_stopping_threshold=99)],
        }
        settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "hits"}
        trainer = trained(answers, library, library.__name__, Answering, given, **settings)
        trainer.evaluate()
        return [(r["step"], r["eval_hits"]) for r in trainer.state.log_history if "eval_hits" in r]

    assert run(hf) == run(transformers)
    assert len(run(transformers)) == 4


def test_model_init_and_an_optimizer_of_the_scripts():
    given = {"model": None, "model_init": lambda: text()[0]}
    assert_same_weights(
        *(trained(text, each, each.__name__, given=given) for each in (hf, transformers))
    )

    def with_optimizer(library):
        torch.manual_seed(1)
        model = text()[0]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
        given = {"model": model, "optimizers": (optimizer, None)}
        return trained(text, library, f"own-{library.__name__}", given=given, adam_epsilon=...)

    assert_same_weights(with_optimizer(hf), with_optimizer(transformers))
