"""Two processes, beside a hand-written FSDP2 loop."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from callback_trainer.distributed.strategy.mesh import Layout

from .ddp import BATCH, TUNED, for_ours, loop, model, settings
from .defaults import Classifier, tensors
from .timing import alternate, on_processes, report, seconds

SHAPE, STEPS = (800, 6), 30


class Steady(Classifier):
    def model_calls_per_batch(self):
        return 1


def run(options):
    if options.device == "cuda" and torch.cuda.device_count() < 2:
        print("\nA sharded model: not measured, since that needs two GPUs")
        return
    costs = on_processes(2, __spec__.name, options.folder, options.device, options.rounds)
    report("An update of a sharded model on two processes", costs, for_ours(costs, 1.05))


def main(folder, device, rounds):
    torch.manual_seed(0)
    data = list(tensors(2 * STEPS * BATCH))
    config = settings(folder, device) | {"strategy": "fsdp"}
    place = Classifier(config, model=nn.Linear(1, 1)).device  # connects the processes
    mesh = init_device_mesh(place.type, (2,))

    def by_hand(mesh=mesh):
        network = model(*SHAPE)
        for unit in [*network[2:-1], network]:
            fully_shard(unit, mesh=mesh)
        return seconds(lambda: loop(network, data, place), device) / STEPS

    def ours(cls):
        return seconds(cls(config, model=model(*SHAPE), train_data=data).train, device) / STEPS

    sides = {"hand-written FSDP2": by_hand, "ours": lambda: ours(Classifier)}
    sides["ours, with model_calls_per_batch"] = lambda: ours(Steady)
    if place.type == "cpu":
        sides[TUNED] = lambda: by_hand(Layout(1, 2, 1).mesh("cpu"))
    costs = alternate(sides, int(rounds))
    if dist.get_rank() == 0:
        print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
