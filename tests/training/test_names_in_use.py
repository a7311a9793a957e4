"""A subclass written for the first release may have taken names that the trainer has by now."""

import pytest
import torch
from support import Linear, Weight, floats, linear

from callback_trainer import EMA, TrainerConfig

NAMES = [
    *("optimizers", "active", "active_optimizers", "recompute_gradients", "collect", "predict"),
    *("compute_metrics", "predict_step", "load_weights", "all_gather", "data_position"),
    *("finish_saving", "_parts", "_session"),
]


def own_method(self, first, second):
    return first + second


async def own_coroutine(self):
    pass


def trains(cls):
    trainer = linear([1, 2], EMA(), cls=cls, eval_data=floats([4]), save_at_end=True)
    assert trainer.train().log_history[-1]["eval_loss"] == 4
    assert trainer.model.w.item() == pytest.approx(-0.3)
    return trainer


@pytest.mark.parametrize(
    ("value", "use"),
    [
        (own_method, lambda found: found(1, 2) == 3),
        (staticmethod(len), lambda found: found("abc") == 3),
        (property(lambda self: 7), lambda found: found == 7),
        (own_coroutine, lambda found: found.__func__ is own_coroutine),
        (None, lambda found: found is None),
    ],
)
def test_on_the_class(value, use):
    trainer = trains(type("Released", (Linear,), dict.fromkeys(NAMES, value)))
    assert [name for name in NAMES if not use(getattr(trainer, name))] == []


def test_on_the_instance():
    class Released(Linear):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            for name in NAMES:
                setattr(self, name, [name])

    trainer = trains(Released)
    assert [getattr(trainer, name) for name in NAMES] == [[name] for name in NAMES]


def test_its_own_predict_keeps_its_mode_its_gradients_and_its_weights():
    class Released(Linear):
        def predict(self, x):
            return self.predict_step(x, 0)

        def predict_step(self, x, index):
            return self.model(x), self.model.training

        def evaluate(self):
            return super().evaluate()

    output, training = trains(Released).predict(torch.ones(1))
    assert (output.item(), output.requires_grad, training) == (pytest.approx(-0.3), True, True)


def test_its_own_config_keys_are_left_to_it(capsys):
    class OwnConfig(TrainerConfig):
        warmup_ratio: float = 0.5
        drop_last: bool = True
        no_decay: list[str] = ["bias"]
        load_best_at_end: bool = True
        eval_batch_size: str = "all"

    class Released(Linear):
        pass

    Released.__annotations__ = {"config": OwnConfig}
    settings = {"optimizer": "sgd", "learning_rate": 1, "batch_size": 2, "shuffle": False}
    trainer = Released(
        settings, model=Weight(), train_data=floats([1, 1, 4]), eval_data=floats([1])
    )
    trainer.train()
    assert trainer.model.w.item() == -5
    assert "OwnConfig declares warmup_ratio itself" in capsys.readouterr().err
