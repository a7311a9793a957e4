"""Every argument and every override takes effect, or is refused with a remedy."""

import dataclasses
from pathlib import Path

import pytest
import torch
import transformers
from hf_tasks import assert_same_weights, text, trained, trainer_for, weights
from torch.utils.data import DataLoader

import callback_trainer
from callback_trainer import ConfigError, hf
from callback_trainer.hf import arguments


def test_every_argument_of_the_installed_transformers_is_known():
    names = {field.name for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    assert names - arguments._HONOURED - arguments._REMEDIES.keys() == set()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"save_only_model": True, "ignore_data_skip": True}, "(?s)export_every.*ignore_data_skip"),
        ({"accelerator_config": {"split_batches": True}}, "accelerator_config: Remove it"),
        ({"debug": "underflow_overflow"}, "PrecisionChecker"),
        ({"average_tokens_across_devices": False}, "always count over all processes"),
        ({"fsdp": True, "fsdp_config": {"cpu_offload": True}}, "fsdp=True alone"),
        ({"hub_strategy": "checkpoint"}, "Mirror"),
        ({"train_sampling_strategy": "batch_rebalance"}, "group_by_length"),
        ({"lr_scheduler_type": "greedy", "eval_strategy": "epoch"}, "reduce_lr_on_plateau"),
        ({"load_best_model_at_end": True}, "Set eval_strategy"),
        ({"given": {"config": {"batch_size": 2}}}, "comes from `args`"),
        ({"given": {"config": {"optimizer_options": {"amsgrad": True}}}}, "made without it"),
        ({"given": {"model_init": lambda: None}}, "either `model` or `model_init`"),
        ({"given": {"eval_dataset": None}, "eval_strategy": "epoch"}, "needs an eval_dataset"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ConfigError, match=message):
        trainer_for(text, **settings)


def test_an_argument_of_a_later_transformers_is_refused_and_one_of_the_script_is_not():
    @dataclasses.dataclass
    class Later(transformers.TrainingArguments):
        new_trick: bool = False

    def build(**settings):
        return trainer_for(text, given={"args": Later("run", use_cpu=True, **settings)})

    assert build(new_trick=True).args.new_trick
    Later.__module__ = "transformers.training_args"
    assert not build().args.new_trick
    with pytest.raises(ConfigError, match="new_trick: callback_trainer does not know it"):
        build(new_trick=True)


def test_generation_needs_the_trainer_for_it():
    args = transformers.Seq2SeqTrainingArguments("run", predict_with_generate=True)
    with pytest.raises(ConfigError, match="predict_with_generate: Use Seq2SeqTrainer"):
        trainer_for(text, given={"args": args})


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"adam_epsilon": ...}, "learning_rate"), ({"learning_rate": 1}, "adam_epsilon")],
)
def test_an_optimizer_that_overrules_an_argument_is_refused(settings, name):
    model = text()[0]
    given = {"model": model, "optimizers": (torch.optim.AdamW(model.parameters(), 1), None)}
    with pytest.raises(ConfigError, match=name):
        trainer_for(text, given=given, **settings)


def test_a_later_change_of_the_arguments_is_refused():
    trainer = trainer_for(text)
    trainer.args.learning_rate = 1
    with pytest.raises(ConfigError, match="args.learning_rate was changed"):
        trainer.train()


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("training_step", lambda self, model, inputs: 0, "would never be called. Override compute"),
        ("_wrap_model", lambda self, model: model, "would never be called"),
        ("create_scheduler", lambda self, num_training_steps: None, "self.total_steps"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(name, method, message):
    with pytest.raises(ConfigError, match=message):
        trainer_for(text, cls=type("Own", (hf.Trainer,), {name: method}))


def test_overrides_that_were_written_for_transformers():
    def run(library):
        class Own(library.Trainer):
            def get_train_dataloader(self):
                rows = list(self.train_dataset.remove_columns("text"))[::-1]
                return DataLoader(rows, 5, collate_fn=self.data_collator)

            def create_optimizer(self, model=None):
                if self.optimizer is None:
                    self.optimizer = torch.optim.SGD(
                        self.model.parameters(), self.args.learning_rate
                    )

            def log(self, logs, start_time=None):
                logs["share"] = self.state.global_step / self.state.max_steps
                super().log(logs, start_time)

        return trained(text, library, library.__name__, Own, logging_steps=5)

    ours, theirs = run(hf), run(transformers)
    assert_same_weights(ours, theirs)
    assert ours.state.log_history[0]["share"] == theirs.state.log_history[0]["share"] == 0.5


def test_data_that_is_assigned_later_counts():
    whole = trained(text, num_train_epochs=1.5, eval_strategy="epoch", eval_delay=1.2)
    given = {"train_dataset": None, "data_collator": transformers.default_data_collator}
    late = trainer_for(text, folder="late", given=given, num_train_epochs=1.5)
    late.data_collator, late.train_dataset = whole.data_collator, whole.train_dataset
    assert late.train().global_step == 9 and torch.equal(weights(late), weights(whole))
    assert [record["step"] for record in whole.state.log_history if "eval_loss" in record] == [9]


def test_an_optimizer_and_a_scheduler_that_are_assigned_later_count():
    def run(library, has_scheduler):
        trainer = trainer_for(text, library, f"{library.__name__}-{has_scheduler}", max_steps=3)
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
        if has_scheduler:
            trainer.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.9)
        trainer.train_dataset = trainer.train_dataset.select(range(8))
        trainer.train()
        return trainer

    for has_scheduler in (False, True):
        assert_same_weights(run(hf, has_scheduler), run(transformers, has_scheduler))


def test_an_override_of_train_that_hides_the_checkpoint_is_refused():
    class Own(hf.Trainer):
        def train(self):
            return super().train("elsewhere")

    with pytest.raises(ConfigError, match="Give it to Own.train"):
        trained(text, cls=Own)


def test_it_is_one_of_our_trainers():
    events = []

    class Own(hf.Trainer):
        callbacks = [("post-loss", lambda trainer, loss: events.append(trainer.training))]

        def pre_step_callback(self, batch):
            return {**batch, "labels": torch.zeros_like(batch["labels"])}

    trainer = trained(text, cls=Own, given={"config": {"micro_batch_size": 2}}, max_steps=5)
    assert isinstance(trainer, callback_trainer.Trainer) and trainer.data_position == (0, 20)
    assert (trainer.predict(trainer.eval_dataset).predictions.argmax(-1) == 0).all()
    assert events == [True] * 10 + [False] * 11


@pytest.mark.parametrize(
    "setting", [{"data_seed": 1}, {"seed": 1}, {"neftune_noise_alpha": 5}, {"bf16": True}]
)
def test_arguments_that_change_the_result_do(setting):
    usual = {"train_sampling_strategy": "random", "max_steps": 2}
    plain, other = trained(text, **usual), trained(text, folder="other", **usual, **setting)
    assert not torch.equal(weights(plain), weights(other))


def test_reports_and_a_first_evaluation(capsys):
    settings = {"report_to": "tensorboard", "disable_tqdm": True, "logging_strategy": "no"}
    trainer = trainer_for(text, eval_on_start=True, max_steps=2, **settings)
    before = trainer_for(text, folder="plain").evaluate()["eval_loss"]
    assert trainer.train().training_loss > 0
    assert [record["step"] for record in trainer.state.log_history] == [0, 2, 2]
    assert trainer.state.log_history[0]["eval_loss"] == before
    assert "train_loss" in capsys.readouterr().out and list(Path("run").rglob("events.out.*"))
    assert isinstance(
        trainer.pop_callback(transformers.PrinterCallback), transformers.PrinterCallback
    )
    assert trainer.pop_callback(transformers.PrinterCallback) is None


def test_a_dataset_that_was_not_tokenized():
    data = text()[1].select_columns("text")
    with pytest.raises(ConfigError, match="takes none of the dataset's columns, which are text"):
        trainer_for(text, given={"train_dataset": data})
