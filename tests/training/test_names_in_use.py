"""A subclass can change any key's default, and cannot take the trainer's names for other uses."""

import pytest
import torch
from support import Linear, Weight, floats, linear

from callback_trainer import CallbackError, EarlyStopping, TrainerConfig


@pytest.mark.parametrize("name", ["step", "predict", "compute_metrics", "load_weights"])
def test_hiding_a_stage_is_refused(name):
    with pytest.raises(CallbackError, match=f"hides the wrapped method {name}"):
        linear([1], cls=type("Hiding", (Linear,), {name: None}))


@pytest.mark.parametrize("name", ["data_rank", "data_size", "model_is_sharded", "active"])
def test_what_describes_the_run_cannot_be_assigned(name):
    with pytest.raises(AttributeError):
        setattr(linear([1]), name, 1)


def test_everyday_attributes_stay_the_subclasss_own():
    class Own(Linear):
        def post_init_callback(self):
            self.criterion, self.resume, self.seed, self.summary = torch.nn.MSELoss(), True, 1, {}

        def train(self):
            self.step(torch.ones(1))
            return super().train()

    trainer = linear([1], EarlyStopping(patience=1), cls=Own, eval_data=floats([1]), epochs=9)
    assert trainer.train().epoch == 2


def test_a_key_that_is_declared_again_changes_the_default():
    class OwnConfig(TrainerConfig):
        warmup_ratio: float = 0.5
        drop_last: bool = True

    class Own(Linear):
        config: OwnConfig

    settings = {"optimizer": "sgd", "learning_rate": 1, "batch_size": 2, "shuffle": False}
    own = Own(settings, model=Weight(), train_data=floats([1] * 9))
    own.train()
    keyed = linear([1] * 9, warmup_ratio=0.5, drop_last=True, **settings)
    assert keyed.train().global_step == own.global_step == 4
    assert -4 < own.model.w.item() == keyed.model.w.item()
