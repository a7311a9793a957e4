"""Jobs for four processes in every layout. The tests also run some of them on one process.

`python layouts.py FOLDER` writes what each rank saw.
"""

import json
import math
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from devices import refusing_syncs
from safetensors.torch import load_file
from support import DEVICE, Regression, ask, at_step, points, regression, weights, whole
from torch import nn
from torch.utils.checkpoint import checkpoint

from callback_trainer import EMA, Skip, UserError, load_shards, main_process_only
from callback_trainer._compat import distributed as compat
from callback_trainer.distributed import comm

SIZE, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
LAYOUTS = {
    "ddp": {},
    "fsdp": {"strategy": "fsdp"},
    "2 replicas of 2 shards": {"strategy": "fsdp", "shard_size": 2},
    "split in 4": {"tensor_parallel": 4},
    "2 shards, split in 2": {"strategy": "fsdp", "tensor_parallel": 2},
    "2 replicas, split in 2": {"tensor_parallel": 2},
}
SPLIT = LAYOUTS["2 shards, split in 2"]


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 12), nn.Linear(12, 4)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.blocks, self.head = nn.ModuleList(Block(dropout) for _ in "ab"), nn.Linear(4, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Steady(Regression):
    def loss(self, batch):
        return super().loss(batch)

    def model_calls_per_batch(self):
        return 1


def job(layout, *callbacks, batch_size=None, **settings):
    """Updates of 8 examples. The epoch's last has one, so most ranks get nothing."""
    per_rank = 8 * layout.get("tensor_parallel", 1) // SIZE
    batch_size = batch_size or per_rank // 2
    defaults = {"model": Net(), "data": points(17), "eval_data": points(5)}
    defaults |= {"batch_size": batch_size, "gradient_accumulation_steps": per_rank // batch_size}
    defaults |= {"max_grad_norm": 0.8, "log_every": 1, "optimizer": "sgd", "learning_rate": 0.1}
    return regression(*callbacks, **layout | defaults | settings)


def numbers(trainer):
    state = trainer.train()
    keys = ("loss", "grad_norm", "eval_loss")
    logged = [record[key] for record in state.log_history for key in keys if key in record]
    return [*weights(trainer).tolist(), *logged, state.global_step, state.samples_seen]


# The same numbers in any layout


def plain(layout):
    class Predicting(Steady):
        def predict_step(self, batch):
            return self.model(batch[0])

    trainer = job(layout, EMA(decay=0.5), cls=Predicting, optimizer="adamw", learning_rate=1e-3)
    found = numbers(trainer) + trainer.predict(points(5)).flatten().tolist()
    exported = load_file(trainer.export() / "model.safetensors")
    return found + [
        value for name in sorted(exported) for value in exported[name].flatten().tolist()
    ]


def weightless(layout):
    class Choosy(Steady):
        def batch_weight(self, batch):
            return 0 if batch[1] < -0.5 else 1 + 40 * (batch[0][0, 0] > 0)

        def loss(self, batch):
            x, y = batch
            return super().loss((x * math.nan if y < -0.5 else x, y))

        def model_calls_per_batch(self):
            return 1

    return numbers(job(layout, cls=Choosy, batch_size=1, eval_data=None))


def skipping(layout):
    """Only the last rank of each tensor group skips, and only the main process samples."""
    size = layout.get("tensor_parallel", 1)

    def skip_some(trainer, batch):
        if batch[1] > 0.5 and RANK % size == size - 1:
            raise Skip

    sampled = []
    sample = main_process_only(
        lambda t: sampled.append(t.model(torch.ones(1, 4).to(DEVICE)).item())
    )
    callbacks = [("pre-step", skip_some), ("pre-eval-step", skip_some), ("post-log", sample)]
    trainer = job(layout, *callbacks, batch_size=1)
    return numbers(trainer) + trainer.gather(sampled)[0]


def with_frozen_models(layout):
    """Batches call different ones, and the last update leaves most ranks without a batch."""

    class Taught(Regression):
        def loss(self, batch):
            x, y = batch
            with torch.no_grad():
                target = teachers[int(y > 0)](x)
            return super().loss((x, y + target))

    teachers = [Net(), nn.Linear(4, 1)]
    trainer = job(layout, cls=Taught, batch_size=1)
    for teacher in teachers:
        trainer._loop_parts.strategy.place_frozen(teacher.requires_grad_(False).eval())
    return numbers(trainer)


def from_the_meta_device(layout):
    class Loading(Regression):
        def init_weights(self, model):
            load_shards(model, Net().state_dict())

    with torch.device("meta"):
        model = Net()
    return numbers(job(layout, cls=Loading, model=model, eval_data=None))


SAME = {
    plain: list(LAYOUTS),
    weightless: ["fsdp", "2 replicas, split in 2"],
    skipping: ["2 replicas of 2 shards", "2 shards, split in 2"],
    with_frozen_models: ["ddp", "fsdp", "2 shards, split in 2"],
    from_the_meta_device: ["ddp", "2 shards, split in 2"],
}


def ways_to_average():
    """For each: the numbers, and how often gradients were sent after the backward pass."""

    class Checkpointed(Net):
        def __init__(self, reentrant):
            super().__init__()
            self.unused, self.reentrant = nn.Linear(1, 1), reentrant

        def forward(self, x):
            x = checkpoint(self.blocks[1], self.blocks[0](x), use_reentrant=self.reentrant)
            return self.head(x)

    def run(*callbacks, reentrant=False):
        model = Checkpointed(reentrant)
        trainer = job({}, *callbacks, model=model, data=points(24), eval_data=None, weight_decay=1)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sent_late:
            return [numbers(trainer), sent_late.call_count]

    def convert_and_back(trainer):
        trainer.model.double().float()

    def freeze_or_thaw(trainer):
        trainer.model.head.requires_grad_(trainer.global_step != 1)

    with mock.patch.object(compat, "_NEEDED_FOR_OVERLAP", ["torch:renamed"]):
        without_reducer = run()
    return {
        "without torch's reducer": without_reducer,
        "plain": run(),
        "post-step": run(("post-step", lambda trainer: None)),
        "converted": run(("post-log", convert_and_back)),
        "frozen for a while": run(("post-log", freeze_or_thaw)),
        "post-backward on one rank": run(*[("post-backward", lambda t: None)] * (RANK == 1)),
        "reentrant": run(reentrant=True),
    }


# On four processes only


def moved_checkpoints():
    """Each layout goes on from the checkpoint of the one before."""
    settings = {"optimizer": "adamw", "learning_rate": 1e-3, "epochs": 2, "eval_data": None}
    for step, layout in enumerate(LAYOUTS.values(), 1):
        trainer = job(layout, at_step(step, ask("pause")), output_dir="moved", **settings)
        trainer.train()
    return weights(trainer).tolist()


def dropout_in_a_tensor_group():
    """The main process draws extra numbers. The run is also resumed."""

    @main_process_only
    def draw(trainer):
        torch.rand(1, device=DEVICE)

    def run(*callbacks, **settings):
        trainer = job(SPLIT, ("post-step", draw), *callbacks, model=Net(0.5), **settings)
        trainer.train()
        return trainer

    unbroken = run()
    run(at_step(1, ask("pause")), output_dir="dropout")
    resumed = run(output_dir="dropout")
    norm = whole(unbroken.model.blocks[0].norm.weight).tolist()
    return [norm, torch.equal(weights(unbroken), weights(resumed))]


def each_optimizer():
    """On a GPU each takes another way through torch, and here its weights lie on two meshes."""
    layout = SPLIT if SIZE > 1 else {}
    settings = {"learning_rate": 1e-3, "data": points(8), "eval_data": None}
    names = "adam", "adagrad", "rmsprop"
    return [value for name in names for value in numbers(job(layout, optimizer=name, **settings))]


def without_syncs():
    def updates(layout):
        settings = {"data": points(40), "log_every": 5, "mixed_precision": "bf16"}
        settings["skip_nonfinite"] = False  # that reads one number in each update
        with refusing_syncs(DEVICE) as watch:
            return job(layout, *watch, **settings).train().global_step

    return [updates(layout) for layout in (LAYOUTS["ddp"], SPLIT)]


def drawn_in_shards():
    class Drawing(Regression):
        def init_weights(self, model):
            for parameter in model.parameters():
                nn.init.normal_(parameter.detach().to_local())

    with torch.device("meta"):
        model = Net()
    return weights(job(SPLIT, cls=Drawing, model=model)).tolist()


def collectives():
    def in_one_update(layout, *callbacks, **settings):
        counts = []
        trainer = job(
            layout,
            *callbacks,
            data=points(24),
            eval_data=None,
            log_every=None,
            batch_size=1,
            **settings,
        )
        trainer.optimizer.register_step_post_hook(lambda *args: counts.append(reduce.call_count))
        bare = comm.Ranks.reduce
        with mock.patch.object(comm.Ranks, "reduce", autospec=True, side_effect=bare) as reduce:
            trainer.train()
        return counts[1] - counts[0]

    fsdp = LAYOUTS["fsdp"] | {"skip_nonfinite": False}
    return {
        "ddp": in_one_update({}),
        "with skip_nonfinite": in_one_update(LAYOUTS["fsdp"], cls=Steady),
        "any loss": in_one_update(fsdp),
        "a steady loss": in_one_update(fsdp, cls=Steady),
        "and pre-step": in_one_update(fsdp, ("pre-step", lambda trainer: None), cls=Steady),
    }


def as_a_large_job():
    """The ranks reduce their numbers, and do not gather them."""
    with mock.patch.object(comm, "_FEW", 1):
        return [comm.Ranks().tally("here", RANK, -2.5), skipping(SPLIT)]


def gathered_tensors():
    """Where the tensors and devices of all ranks arrive, if not where this rank's own are."""
    trainer = job({})
    own = nn.Linear(1, 1).to(trainer.device)
    values = trainer.gather([torch.full((1,), RANK).to(trainer.device), own, trainer.device])
    places = {
        str(d) for n, layer, device in values for d in (n.device, layer.weight.device, device)
    }
    return [[int(n) for n, _, _ in values], sorted(places - {str(trainer.device)})]


def half_precision():
    small = "post-loss", lambda trainer, loss: loss / 1000  # or fp16 begins with overflows

    def run(layout, precision):
        seen = []
        model = Net()
        model.blocks[0].norm = nn.BatchNorm1d(4)
        model.head.register_forward_hook(lambda head, *rest: seen.append(str(head.weight.dtype)))
        settings = {"model": model, "batch_size": 2, "data": points(16), "eval_data": None}
        trainer = job(layout, small, mixed_precision=precision, **settings)
        trainer.train()
        model(torch.eye(4).to(DEVICE))  # outside autocast
        return [seen[0], str(model.head.weight.dtype), trainer.state.log_history[0]["loss"]]

    return [run(LAYOUTS["fsdp"], "no"), run(LAYOUTS["fsdp"], "bf16"), run(SPLIT, "fp16")]


def changing_buffers():
    def note(trainer):
        model.seen = torch.full((RANK + trainer.global_step + 1,), RANK + 1.0, device=DEVICE)
        if RANK == 0 and trainer.global_step == 1:
            model.edges.mul_(5)

    model = Net()
    model.register_buffer("seen", None)
    model.register_buffer("edges", torch.eye(2) * (RANK + 1))
    if DEVICE == "cpu":  # the simulated device has no sparse tensors
        model.edges = model.edges.to_sparse()
    job({}, ("pre-step", note), model=model).train()
    return [model.seen.tolist(), model.edges.to_dense().tolist()]


def synced_norms():
    """Statistics over all processes are those of one process with the whole batch."""
    torch.manual_seed(1)
    norm = nn.BatchNorm1d(3) if SIZE == 1 else nn.SyncBatchNorm(3)
    model = nn.Sequential(nn.Linear(4, 3, bias=False), norm, nn.Linear(3, 1))
    if DEVICE == "cuda" or SIZE == 1:  # torch has no SyncBatchNorm for the CPU
        return numbers(job({}, model=model, batch_size=8 // SIZE, data=points(16)))


def refusals():
    def message(make):
        try:
            make().train()
        except UserError as error:
            return str(error)

    class Idle(Regression):
        def parallelize(self, model, mesh):
            pass

    class Lying(Steady):
        def model_calls_per_batch(self):
            return 2

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(4, 1) for _ in "ab")
            self.turn = RANK

        def forward(self, x):
            self.turn += 1
            return self.experts[self.turn % 2](x)

    def meta():
        with torch.device("meta"):
            return Net()

    def tied():
        model = Net()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        return model

    def uneven():
        model = Net()
        model.blocks[0].up, model.blocks[0].down = nn.Linear(4, 7), nn.Linear(7, 4)
        return model

    by_rank = "pre-step", lambda trainer, batch: (batch[0] + RANK, batch[1])
    penalty = "post-loss", lambda trainer, loss: loss + next(trainer.model.parameters()).sum()
    fsdp = LAYOUTS["fsdp"]
    return {
        "multiple of 3": message(lambda: regression(tensor_parallel=3)),
        "leave shard_size out": message(lambda: regression(strategy="fsdp", shard_size=3)),
        "no tp_plan": message(lambda: regression(**SPLIT)),
        "split no layer": message(lambda: job(SPLIT, cls=Idle)),
        "untied": message(lambda: job(SPLIT, model=tied())),
        "splits evenly": message(lambda: job(SPLIT, model=uneven())),
        "different inputs": message(lambda: job(SPLIT, by_rank)),
        "got no values": message(lambda: job(fsdp, model=meta())),
        "model_calls_per_batch() gave 2": message(lambda: job(fsdp, cls=Lying)),
        "outside the model's forward()": message(lambda: job(fsdp, penalty)),
        "used different parameters": message(lambda: job(fsdp, model=Routed())),
        "Adafactor": message(lambda: job(fsdp, optimizer="adafactor")),
        "drop_last": message(lambda: job({}, model=nn.Sequential(nn.SyncBatchNorm(4)))),
    }


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    results = {run.__name__: {name: run(LAYOUTS[name]) for name in SAME[run]} for run in SAME}
    others = [moved_checkpoints, dropout_in_a_tensor_group, drawn_in_shards, collectives]
    others += [without_syncs, each_optimizer, ways_to_average, changing_buffers, synced_norms]
    for run in [*others, as_a_large_job, gathered_tensors, half_precision, refusals]:
        results[run.__name__] = run()
    Path(f"rank-{RANK}.json").write_text(json.dumps(results))
