"""Jobs that run unchanged on any number of processes.

`python scenarios.py FOLDER STRATEGY...` runs them all in one launch, since starting processes
takes longer than any of them, and writes what each rank saw.
"""

import contextlib
import json
import math
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    Augmented,
    Regression,
    StatefulStream,
    Stream,
    ask,
    at_step,
    floats,
    hard_job,
    linear,
    outcome,
    points,
    recorder,
    regression,
    steps_in,
    weights,
)
from torch import nn

from callback_trainer import HooksConfig, Skip, UserError, main_process_only
from callback_trainer.distributed.comm import Ranks

SIZE, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def blocks(*extra):
    torch.manual_seed(RANK + 1)  # ranks must end up with the main process's weights
    layers = [nn.Sequential(nn.Linear(4, 4), nn.Tanh(), *extra) for _ in range(2)]
    return nn.Sequential(*layers, nn.Linear(4, 1))


def job(strategy, *callbacks, count=19, **settings):
    """Updates of 6 examples; the epoch's last has one, so most ranks get nothing."""
    defaults = {"model": blocks(), "data": points(count), "eval_data": points(7), "epochs": 2}
    defaults |= {
        "batch_size": 3 // SIZE if SIZE != 2 else 1,
        "gradient_accumulation_steps": 3 if SIZE == 2 else 2,
    }
    defaults |= {"optimizer": "sgd", "learning_rate": 0.1, "scheduler": "linear", "log_every": 1}
    return regression(*callbacks, strategy=strategy, max_grad_norm=0.8, **defaults | settings)


def numbers(trainer):
    state = trainer.train()
    keys = ("loss", "learning_rate", "grad_norm", "eval_loss", "first")
    logged = [record[key] for record in state.log_history for key in keys if key in record]
    return [*weights(trainer).tolist(), *logged, state.global_step, state.skipped_updates]


def on_last_rank(action):
    return lambda trainer: action(trainer) if RANK == SIZE - 1 else None


def skip(trainer):
    raise Skip


# The same numbers on any number of processes


@scenario
def same_plain(strategy):
    note = "pre-step", lambda trainer, batch: trainer.record("first", batch[0][:, 0].mean())
    return numbers(job(strategy, note))


@scenario
def same_with_adamw(strategy):
    return numbers(job(strategy, optimizer="adamw", learning_rate=1e-3, weight_decay=0.1))


@scenario
def same_from_a_stream(strategy):
    class Rows:
        def __iter__(self):
            return iter(points(19))

    return numbers(job(strategy, data=Rows(), eval_data=Rows(), max_steps=8))


@scenario
def same_with_skipped_and_weightless_batches(strategy):
    class Choosy(Regression):
        def pre_step_callback(self, batch):
            if batch[1] > 0.5:
                raise Skip

        def batch_weight(self, batch):
            return 0 if batch[1] < -0.5 else 1 + 40 * (batch[0][0, 0] > 0)

        def loss(self, batch):
            x, y = batch
            return super().loss((x * math.nan if y < -0.5 else x, y))

    return numbers(job(strategy, cls=Choosy, batch_size=1, gradient_accumulation_steps=6 // SIZE))


@scenario
def same_with_two_passes_and_a_rank_that_samples(strategy):
    class Twice(Regression):
        def loss(self, batch):
            x, y = batch
            with torch.no_grad():
                self.model(x)
            return F.mse_loss(self.model(x) - self.model(-x), y)

        @main_process_only
        def post_log_callback(self):
            self.model(torch.ones(1, 4))

    return numbers(job(strategy, cls=Twice))


@scenario
def same_with_a_layer_unfrozen_later(strategy):
    model = blocks()
    model[0].requires_grad_(False)
    return numbers(
        job(strategy, at_step(2, lambda trainer: model.requires_grad_() and None), model=model)
    )


@scenario
def same_with_unused_and_sparse_parameters(strategy):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.rare, self.never, self.table = (
                nn.Linear(4, 1),
                nn.Linear(1, 1),
                nn.Embedding(2, 1, sparse=True),
            )

        def forward(self, x):
            return self.table((x[:, 1] > 0).long()) + (self.rare(x) if x[0, 0] > 1 else 0)

    settings = {"batch_size": 1, "gradient_accumulation_steps": 6 // SIZE, "optimizer": "sgd"}
    return numbers(regression(model=Gated(), learning_rate=0.1, **settings))


@scenario
def same_split_over_all_processes(strategy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    model.tp_plan = {"0": "colwise", "2": "rowwise"}
    settings = {"tensor_parallel": SIZE, "batch_size": 6, "gradient_accumulation_steps": 1}
    return numbers(job(strategy, model=model, epochs=1, **settings))


@scenario
def same_export_and_hooks(strategy):
    losses = []
    hooks = HooksConfig(after_train_step=lambda loss_log, **rest: losses.append(loss_log["loss"]))
    trainer = job(strategy, export_every=99, hooks=hooks)
    trainer.train()
    exported = blocks()
    exported.load_state_dict(
        load_file(trainer.config.output_dir / "exports/step-8/model.safetensors")
    )
    assert torch.equal(weights(exported), weights(trainer))
    return losses


@scenario
def same_when_one_rank_skips_an_update_and_stops(strategy):
    seen = []

    def skip_once(trainer):
        if trainer.state.samples_seen == 12:
            raise Skip

    trainer = job(
        strategy, *recorder(seen, "optimizer-step"), at_step(4, on_last_rank(ask("stop")))
    )
    if RANK == SIZE - 1:
        trainer.add_callback("pre-optimizer-step", skip_once)
    found = numbers(trainer)
    assert (len(seen), found[-2:]) == (4, [4, 1])
    return found


# Results that are known outright


@scenario
def evaluation(strategy):
    return [
        linear([1], eval_data=floats(range(9)), batch_size=size, strategy=strategy).evaluate()
        for size in (1, 4, 5, 9)
    ]


@scenario
def one_rank_decides(strategy):
    seen = []
    callbacks = [
        at_step(2, on_last_rank(skip), "pre-evaluate"),
        at_step(4, on_last_rank(skip), "pre-save"),
        at_step(3, on_last_rank(ask("save"))),
        at_step(5, on_last_rank(ask("end_epoch"))),
        (
            "pre-export",
            lambda trainer, destination: f"{strategy}-moved" if RANK == SIZE - 1 else None,
        ),
    ]
    settings = {
        "eval_every": 2,
        "save_every": 2,
        "export_every": 9,
        "output_dir": f"{strategy}-decides",
    }
    job(strategy, *callbacks, *recorder(seen, "evaluate", "save"), **settings).train()
    return [
        seen,
        steps_in(f"{strategy}-decides/checkpoints"),
        Path(f"{strategy}-moved/model.safetensors").exists(),
    ]


class Shard:
    """Rank r has 1 + 3r examples of the value r + 1."""

    def __iter__(self):
        return iter(floats([RANK + 1] * (1 + 3 * RANK)))


@scenario
def uneven_shards(strategy):
    trainer = linear(
        Shard(), eval_data=Shard(), gradient_accumulation_steps=2, strategy=strategy, epochs=2
    )
    state = trainer.train()
    return [
        state.global_step,
        state.samples_seen,
        weights(trainer).item(),
        state.log_history[-1]["eval_loss"],
    ]


@scenario
def a_dummy_pass_leaves_no_trace(strategy):
    """The main process, whose buffers all follow, skips every batch while the others train."""
    if SIZE == 1:
        return None
    model, losses = blocks(nn.Dropout(0.5), nn.BatchNorm1d(4, affine=False)), []
    callbacks = [("pre-step", main_process_only(skip)), *recorder(losses, "loss")]
    trainer = job(strategy, *callbacks, model=model, batch_size=2, count=24, eval_data=None)
    generator, before = torch.get_rng_state(), weights(trainer)
    trainer.train()
    untouched = [torch.equal(generator, torch.get_rng_state()), not losses]
    return [*untouched, not model[0][3].running_mean.any(), torch.equal(before, weights(trainer))]


@scenario
def gradient_syncs(strategy):
    def in_one_update(*callbacks):
        counts = {}

        def note(trainer):
            counts.setdefault(trainer.global_step, [syncs.call_count, reduce.call_count])

        job(strategy, ("pre-step", note), *callbacks, count=48, epochs=1, log_every=None).train()
        return [after - before for before, after in zip(counts[1], counts[2], strict=True)]

    watching = [("post-step", lambda trainer: None)] * (RANK == SIZE - 1)
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as syncs,
        mock.patch.object(Ranks, "reduce", autospec=True, side_effect=Ranks.reduce) as reduce,
    ):
        return [in_one_update(), in_one_update(*watching)]


@scenario
def asking_before_the_window_closes(strategy):
    """No code runs after the window, so the ranks would not otherwise agree again."""

    def steps(request):
        trainer = job(strategy, at_step(1, on_last_rank(request), "pre-step"), log_every=None)
        with contextlib.suppress(SystemExit):
            trainer.train()
        return trainer.global_step

    return [steps(ask("stop")), steps(lambda trainer: signal.raise_signal(signal.SIGTERM))]


@scenario
def fp16_overflow_on_one_rank(strategy):
    values = [1.0] * (3 * SIZE)
    values[2 * SIZE - 1] = math.inf
    trainer = linear(values, mixed_precision="fp16", strategy=strategy)
    state = trainer.train()
    return [state.global_step, state.skipped_updates, round(weights(trainer).item(), 6)]


@scenario
def refusals(strategy):
    def message(make):
        try:
            make().train()
        except UserError as error:
            return str(error)

    if SIZE == 1:
        return None
    loader = torch.utils.data.DataLoader(
        points(), sampler=torch.utils.data.DistributedSampler(points())
    )
    return [
        message(lambda: regression(data=loader)),
        message(lambda: regression(data=points(20 + RANK))),
        message(lambda: regression(model=nn.Linear(4, 1 + RANK))),
        message(lambda: regression(model=nn.parallel.DistributedDataParallel(nn.Linear(4, 1)))),
        message(lambda: linear(iter(floats([1] * (2 + 2 * RANK))))),
        message(lambda: regression(("post-step", main_process_only(lambda t: t.save())))),
    ]


# Resuming


@scenario
def exact_resume(strategy):
    differing = []
    kinds = {"dataset": Augmented, "async": Augmented, "stream": Stream, "stateful": StatefulStream}
    for kind, data in kinds.items():
        settings = {
            "strategy": strategy,
            "async_save": kind == "async",
            "gradient_accumulation_steps": 2,
            "epochs": 2,
        }
        whole = hard_job(f"{strategy}-{kind}", data=data(17), save_every=1, **settings)
        for step in range(1, whole.train().global_step):
            source = f"{strategy}-{kind}/checkpoints/step-{step}"
            resumed = hard_job(
                f"{strategy}-{kind}-{step}", data=data(17), resume=source, **settings
            )
            resumed.train()
            ours, theirs = outcome(resumed), outcome(whole)
            for record in (*ours["history"], *theirs["history"]):  # sums over ranks regroup
                record["loss"] = round(record.get("loss", 0), 12)
            differing += [f"{kind} from {step}"] * (ours != theirs)
    return differing


def portable(strategy, kind, *callbacks, **settings):
    seen = []
    note = "pre-step", lambda trainer, batch: seen.extend(batch[1].flatten().tolist())
    data = points(19) if kind == "dataset" else iter(points(19))
    trainer = job(
        strategy,
        note,
        *callbacks,
        data=data,
        optimizer="adamw",
        learning_rate=1e-3,
        epochs=1,
        max_steps=4,
        **settings,
    )
    trainer.train()
    return {"seen": seen, "weights": weights(trainer).tolist()}


@scenario
def saved_for_others(strategy):
    return {
        kind: portable(
            strategy, kind, at_step(2, ask("pause")), output_dir=f"portable-{strategy}-{kind}"
        )
        for kind in ("dataset", "stream")
    }


@scenario
def resumed_from_others(strategy):
    """From every run that any launch has saved so far."""
    return {
        f"{run.parent.name}/{run.name}": portable(
            strategy, run.name.split("-")[2], resume=run / "checkpoints/step-2"
        )
        for run in sorted(Path.cwd().parent.glob("*/portable-*"))
    }


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    if Path.cwd().name == "one":  # this launch only leaves checkpoints for the others
        SCENARIOS = {"saved_for_others": saved_for_others}
    results = {
        name: {strategy: run(strategy) for strategy in sys.argv[2:]}
        for name, run in SCENARIOS.items()
    }
    Path(f"rank-{RANK}.json").write_text(json.dumps(results))
