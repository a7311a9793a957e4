"""`python on_processes.py FOLDER`: jobs that check themselves on two processes."""

import copy
import os
import sys

import torch
import torch.nn.functional as F
from support import Linear, Weight, ask, at_step, config, floats, regression, weights
from torch import nn
from torch.utils.data import default_collate

from callback_trainer import Trainer


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(9, 4), nn.Sequential(nn.Linear(4, 9)))

    def forward(self, input_ids, labels):
        return F.cross_entropy(self.layers(input_ids)[:, :-1].transpose(1, 2), labels[:, 1:])


def weighs_as_the_whole_batch(strategy, lengths):
    torch.manual_seed(0)
    model, ids = NextToken(), torch.randint(9, (len(lengths), 6))
    labels = ids.masked_fill(torch.arange(6) >= torch.tensor(lengths)[:, None], -100)
    data = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    plain = copy.deepcopy(model)
    plain(**default_collate(data)).backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    settings = config(
        strategy=strategy,
        optimizer="sgd",
        learning_rate=0.5,
        batch_size=2,
        gradient_accumulation_steps=2,
        shuffle=False,
    )
    trainer = Trainer(settings, model=model, train_data=data, eval_data=data)
    score = trainer.train().log_history[-1]["eval_loss"]
    torch.testing.assert_close(weights(trainer).cpu(), weights(plain), atol=1e-6, rtol=0)
    assert abs(score - plain(**default_collate(data)).item()) < 1e-5
    assert trainer.batch_weight(default_collate(data)) == sum(lengths) - len(lengths)


def keeps_small_updates_across_a_resume(strategy):
    def job(*callbacks):
        model = Weight()
        model.w = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        settings = config(
            strategy=strategy, batch_size=1, learning_rate=2**-10, output_dir=f"half-{strategy}"
        )
        trainer = Linear(settings, model=model, train_data=floats([1] * 16), callbacks=callbacks)
        trainer.train()
        return trainer

    for step in (1, 2):  # the weights have not moved yet, so only the copies hold these updates
        assert weights(job(at_step(step, ask("pause")))).tolist() == [1] * 3
    job(at_step(4, ask("pause")))
    assert weights(job()).tolist() == [1 - 2**-7] * 3


def follows_the_settings_across_a_resume(strategy):
    def job(folder, *callbacks):
        trainer = regression(
            *callbacks,
            strategy=strategy,
            output_dir=f"{folder}-{strategy}",
            epochs=2,
            batch_size=4,
            log_every=1,
            learning_rate=0.1,
            optimizer="sgd",
            optimizer_options={"momentum": 0.9},
            parameter_groups={"match": "0.*", "learning_rate": 0.05},
            scheduler="linear",
            scheduler_every="epoch",
            min_learning_rate=0.02,
        )
        trainer.train()
        return trainer

    job("paused", at_step(4, ask("pause")))
    resumed = job("paused")
    assert torch.equal(weights(resumed), weights(job("whole")))
    rates = [round(record["learning_rate"], 9) for record in resumed.state.log_history]
    assert rates == [0.1] * 3 + [0.06] * 3


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for strategy in ("ddp", "fsdp"):
        weighs_as_the_whole_batch(strategy, [6, 6, 2, 3, 5, 2, 4])
        weighs_as_the_whole_batch(strategy, [6, 2])  # the second process gets no batch
        keeps_small_updates_across_a_resume(strategy)
        follows_the_settings_across_a_resume(strategy)
    print("all agree")
