"""`micro_batch_size`: however a batch is split, the update is the whole batch's."""

import pytest
import torch
import torch.nn.functional as F
from support import Regression, ask, at_step, net, points, regression, weights

from callback_trainer import TrainingError

SETTINGS = {"optimizer": "sgd", "learning_rate": 0.1, "shuffle": False, "log_every": 1}


def plain_loop(window):
    model, (x, y), losses = net(), points().tensors, []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in torch.arange(20).split(window):
        losses.append(F.mse_loss(model(x[rows]), y[rows]))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), [loss.item() for loss in losses]


class Small(Regression):
    """From its `tight_from`th loss on, memory holds three examples. It fails within a pass."""

    where, tight_from = "forward", 1

    def post_init_callback(self):
        self.sizes = []

    def loss(self, batch):
        x, y = batch
        self.sizes.append(len(x))
        self.record("input", x.mean())
        hidden = self.model[:2](x)
        if len(x) > 3 and len(self.sizes) >= self.tight_from:
            if self.where == "forward":
                raise torch.OutOfMemoryError
            hidden.register_hook(self.fail)  # once the last layer has its gradients
        return F.mse_loss(self.model[2:](hidden), y)

    def fail(self, gradient):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("size", "where", "tight_from"),
    [(3, "forward", 1), ("auto", "forward", 1), ("auto", "backward", 1), ("auto", "backward", 2)],
)
def test_the_update_and_the_log_are_the_whole_batchs(size, where, tight_from, accumulation):
    cls, returned = type("Tight", (Small,), {"where": where, "tight_from": tight_from}), []
    note = "post-step", lambda trainer, loss: returned.append(loss.item())
    settings = SETTINGS | {"batch_size": 7, "gradient_accumulation_steps": accumulation}
    trainer = regression(note, cls=cls, micro_batch_size=size, **settings)
    history, (expected, losses) = trainer.train().log_history, plain_loop(7 * accumulation)
    torch.testing.assert_close(weights(trainer), expected, atol=1e-6, rtol=0)
    inputs = [x.mean().item() for x in points().tensors[0].split(7 * accumulation)]
    assert [record["loss"] for record in history] == pytest.approx(losses)
    assert [record["input"] for record in history] == pytest.approx(inputs, abs=1e-6)
    assert len(returned) == 3 and (accumulation > 1 or returned == pytest.approx(losses))
    assert trainer.state.samples_seen == 20


def test_the_size_is_remembered_in_a_checkpoint():
    def train(folder, *callbacks):
        settings = SETTINGS | {"micro_batch_size": "auto", "output_dir": folder}
        trainer = regression(*callbacks, cls=Small, model=net(0.3), **settings)
        trainer.train()
        return trainer

    assert train("run", at_step(1, ask("pause"))).sizes == [8, 4, 2, 2, 2, 2]
    resumed = train("run")
    assert set(resumed.sizes) == {2} and torch.equal(weights(resumed), weights(train("unbroken")))


@pytest.mark.parametrize("size", [3, "auto"])
def test_evaluating_and_predicting_count_each_example_once_and_in_order(size):
    class Scored(Small):
        def eval_step(self, batch):
            self.collect(targets=batch[1])
            return {"loss": self.loss(batch)}

        def compute_metrics(self, collected):
            return {"in_order": float(torch.equal(collected["targets"], y))}

        def predict_step(self, batch):
            self.loss(batch)
            return self.model(batch[0])

    x, y = points().tensors
    trainer = regression(cls=Scored, micro_batch_size=size)
    torch.testing.assert_close(trainer.predict(points()), net()(x))
    scores = regression(cls=Scored, micro_batch_size=size).evaluate(points())
    assert scores["eval_loss"] == pytest.approx(F.mse_loss(net()(x), y).item())
    assert scores["eval_in_order"] == 1


def test_one_example_that_does_not_fit_is_the_error_that_it_is():
    def fail(trainer):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        regression(("pre-loss", fail), micro_batch_size="auto").train()


def test_a_batch_of_another_layout_is_refused_until_the_trainer_can_split_it():
    class TimeFirst(Regression):
        def pre_step_callback(self, batch):
            return {"x": batch[0].T, "y": batch[1], "names": ["a"] * len(batch[1])}

        def loss(self, batch):
            return super().loss((batch["x"].T, batch["y"]))

    class Splitting(TimeFirst):
        def split_batch(self, batch, size):
            pairs = zip(batch["x"].split(size, 1), batch["y"].split(size), strict=True)
            return [{"x": x, "y": y} for x, y in pairs]

        def batch_weight(self, batch):
            return len(batch["y"])

    with pytest.raises(TrainingError, match=r"shape \(4, 10\).*Define split_batch"):
        regression(cls=TimeFirst, micro_batch_size=3, batch_size=10).train()
    trainer = regression(cls=Splitting, micro_batch_size=3, batch_size=10, **SETTINGS)
    trainer.train()
    torch.testing.assert_close(weights(trainer), plain_loop(10)[0], atol=1e-6, rtol=0)


def test_a_step_that_never_reaches_the_base_is_refused():
    class Own(Regression):
        def step(self, batch):
            self.backward(self.loss(batch))

    with pytest.raises(TrainingError, match="calls backward.. itself"):
        regression(cls=Own, micro_batch_size=3).train()
