"""`python on_processes.py FOLDER STRATEGY...`: research jobs that give the same on any number."""

import contextlib
import functools
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torchmetrics
from support import (
    Linear,
    Regression,
    ask,
    at_step,
    config,
    floats,
    linear,
    net,
    points,
    records,
    regression,
    steps_in,
    weights,
)
from torch import nn

from callback_trainer import EMA, UserError

SIZE, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
SHARED = {"batch_size": 2, "gradient_accumulation_steps": 4 // SIZE, "epochs": 2, "log_every": 1}
JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def numbers(trainer):
    state = trainer.train()
    return [*weights(trainer).tolist(), *(record["loss"] for record in state.log_history)]


@job
def optimizers_in_turns_with_a_resume(strategy):
    class InTurns(Regression):
        def create_optimizer(self):
            body, head = self.model[0].parameters(), self.model[3].parameters()
            return {"body": torch.optim.SGD(body, 0.1, 0.5), "head": torch.optim.SGD(head, 0.2)}

        def active_optimizers(self):
            return ["head" if self.global_step % 3 == 2 else "body"]

    settings = SHARED | {
        "strategy": strategy,
        "max_grad_norm": 0.5,
        "output_dir": f"turns-{strategy}",
    }
    regression(at_step(2, ask("pause")), cls=InTurns, data=points(17), **settings).train()
    return numbers(regression(cls=InTurns, data=points(17), **settings))


@job
def gradients_made_again(strategy):
    class LookingAhead(Regression):
        def optimizer_step(self):
            with torch.no_grad():
                for parameter in self.model.parameters():
                    parameter -= 0.1 * parameter.grad
            seen.append(float(self.recompute_gradients()))
            super().optimizer_step()

    seen, settings = [], SHARED | {"strategy": strategy, "optimizer": "sgd", "learning_rate": 0.1}
    return numbers(regression(cls=LookingAhead, data=points(17), **settings)) + seen


@job
def lbfgs(strategy):
    trainer = Regression(
        config(**SHARED | {"epochs": 1}),
        model=nn.Sequential(net()[0], nn.Linear(8, 1)).double(),
        train_data=[(x.double(), y.double()) for x, y in points(17)],
        optimizer=functools.partial(torch.optim.LBFGS, max_iter=2, lr=0.1),
    )
    return numbers(trainer)


@job
def halves_through_super(strategy):
    class Halves(Regression):
        def step(self, batch):
            for rows in (slice(1), slice(1, 2)):
                super().step([tensor[rows] for tensor in batch])

    settings = SHARED | {"strategy": strategy, "optimizer": "sgd", "learning_rate": 0.1}
    return numbers(regression(cls=Halves, data=points(17), **settings))


class Contrastive(Regression):
    def loss(self, batch):
        own = self.model(batch[0])
        return (own - self.all_gather(own).T).square().exp().mean(1).log().mean()


@job
def contrastive_loss(strategy):
    settings = {"batch_size": 4 // SIZE, "optimizer": "sgd", "learning_rate": 0.1, "log_every": 1}
    settings |= {"gradient_accumulation_steps": 2, "strategy": strategy, "eval_data": points(6)}
    full = regression(cls=Contrastive, data=points(23), drop_last=True, **settings)
    uneven = regression(cls=Contrastive, data=points(19), **settings)
    stream = regression(cls=Contrastive, data=iter(points(15)), drop_last=True, **settings)
    found = [number for trainer in (full, uneven, stream) for number in numbers(trainer)]
    return [*found, full.state.log_history[-1]["eval_loss"], full.state.samples_seen]


@job
def whole_set_metrics(strategy):
    area = torchmetrics.AUROC("binary")

    class Scoring(Regression):
        def eval_step(self, batch):
            scores = self.model(batch[0]).sigmoid()
            self.collect(scores=scores)
            area.update(scores, batch[1] > 0)
            return {"auroc": area}

        def compute_metrics(self, collected):
            scores = collected["scores"].flatten()
            return {"by_place": scores @ torch.arange(len(scores)).float()}

    sets = {"many": points(11), "one_batch": points(4), "stream": iter(points(9))}
    trainer = regression(cls=Scoring, eval_data=sets, eval_batch_size=4, strategy=strategy)
    predictions = torch.cat([trainer.predict(points(count)) for count in (11, 1)]).flatten()
    return [*(value for _, value in sorted(trainer.evaluate().items())), *predictions.tolist()]


@job
def the_best_average_at_the_end(strategy):
    def prefer_step_two(trainer, metrics):
        return metrics | {"eval_distance": abs(trainer.global_step - 2)}

    settings = SHARED | {"strategy": strategy, "optimizer": "sgd", "learning_rate": 0.1}
    settings |= {
        "eval_every": 1,
        "metric_for_best": "distance",
        "greater_is_better": False,
        "load_best_at_end": True,
    }
    trainer = regression(
        EMA(0.5), ("post-evaluate", prefer_step_two), eval_data=points(5), **settings
    )
    found = numbers(trainer)
    assert trainer.evaluate()["eval_loss"] == trainer.state.log_history[1]["eval_loss"]
    other = regression(strategy=strategy)
    other.load_weights(trainer.run_folder / "exports/step-6")
    assert torch.equal(weights(other), weights(trainer))
    return found


@job
def going_back(strategy):
    def back(trainer):
        if trainer.global_step == 5 and not done:
            done.append(trainer.load(trainer.run_folder / "checkpoints/step-2"))

    done, settings = [], SHARED | {"strategy": strategy, "save_every": 2, "async_save": True}
    trainer = regression(("post-log", back), **settings)
    found = numbers(trainer)
    assert done and found == numbers(regression(**settings))
    assert [record["step"] for record in records(trainer.run_folder)] == [1, 2, 3, 4, 5, 6]
    return found


@job
def trouble_on_one_rank_between_updates(strategy):
    def fail(trainer):
        if RANK == SIZE - 1:
            raise MemoryError

    def terminate(trainer):
        if RANK == SIZE - 1:
            signal.raise_signal(signal.SIGTERM)

    found = []
    for event, trouble in [
        ("pre-log", fail),
        ("pre-eval-step", fail),
        ("pre-eval-step", terminate),
    ]:
        run = f"{event}-{trouble.__name__}-{strategy}"
        settings = SHARED | {"strategy": strategy, "output_dir": run, "eval_data": points(9)}
        with contextlib.suppress(MemoryError, UserError, SystemExit):
            regression(at_step(3, trouble, event), **settings).train()
        trainer = regression(**settings)
        assert steps_in(f"{run}/checkpoints") == [3]
        found += [*numbers(trainer), trainer.state.log_history[2]["eval_loss"]]
    return found


@job
def an_error_in_one_ranks_step(strategy):
    """Shards cannot save then, so this is always ddp."""

    def fail(trainer):
        if RANK == SIZE - 1:
            raise MemoryError

    settings = SHARED | {"output_dir": f"in-step-{strategy}"}
    with contextlib.suppress(MemoryError, UserError):
        regression(at_step(2, fail, "post-loss"), **settings).train()
    assert steps_in(f"in-step-{strategy}/checkpoints") == [2]
    return numbers(regression(**settings))


@job
def a_gradient_that_is_not_finite_on_one_rank(strategy):
    data = points()
    data.tensors[1][10] = torch.nan
    trainer = regression(data=data, strategy=strategy, **SHARED)
    assert trainer.train().skipped_updates == 2
    return weights(trainer).tolist()


@job
def batches_in_parts(strategy):
    settings = {"batch_size": 5, "gradient_accumulation_steps": 2 // SIZE, "micro_batch_size": 2}
    trainer = regression(
        data=points(23), eval_data=points(9), strategy=strategy, **SHARED | settings
    )
    return [*numbers(trainer), trainer.evaluate()["eval_loss"]]


@job
def running_out_of_memory_on_one_rank(strategy):
    def tight(trainer, batch):
        if RANK == SIZE - 1 and len(batch[0]) > 1:
            raise torch.OutOfMemoryError

    return numbers(regression(("pre-loss", tight), micro_batch_size="auto", **SHARED))


def refusals():
    def message(make):
        try:
            make().train()
        except UserError as error:
            return str(error)

    class Disagreeing(Linear):
        def create_optimizer(self):
            return {name: torch.optim.SGD(self.model.parameters(), 0.1) for name in "ab"}

        def active_optimizers(self):
            return "ab"[RANK]

    return [
        message(lambda: regression(cls=Contrastive, data=points(6), batch_size=2)),
        message(lambda: linear(floats(range(4)), cls=Disagreeing)),
        message(lambda: regression(output_dir="in-step-ddp", data=points(24))),
    ]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    results = {name: {s: run(s) for s in sys.argv[2:]} for name, run in JOBS.items()}
    results["refusals"] = refusals() if SIZE > 1 else None
    Path(f"rank-{RANK}.json").write_text(json.dumps(results))
