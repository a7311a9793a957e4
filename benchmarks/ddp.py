"""Two processes, beside a hand-written `DistributedDataParallel` loop."""

import json
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from callback_trainer.distributed.groups import host_group

from .defaults import Classifier, tensors
from .timing import alternate, on_processes, report, seconds

BATCH = 200
SIZES = {"0.5 M": (400, 3, 100), "21 M": (1620, 8, 4)}
"""By the number of parameters: the width, the hidden layers, and the updates in a round."""
TARGETS = {"0.5 M": 1.10, "21 M": 1.05}
TUNED = "hand-written, on our gloo threads"
"""Shows how much of our figure is due to the way those are scheduled."""


def run(options):
    if options.device == "cuda" and torch.cuda.device_count() < 2:
        print("\nTwo processes: not measured, since that needs two GPUs")
        return
    for size in SIZES:
        costs = on_processes(2, __spec__.name, options.folder, options.device, options.rounds, size)
        title = f"An update on two processes, {size} parameters"
        report(title, costs, for_ours(costs, TARGETS[size]))


def for_ours(costs, target):
    return {name: target for name in costs if name.startswith("ours")}


def model(width, depth):
    hidden = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 10))


def settings(folder, device):
    config = {"output_dir": folder, "device": device, "batch_size": BATCH, "optimizer": "sgd"}
    return config | {"log_every": None, "save_at_end": False, "progress": False}


def loop(network, data, place):
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)
    for x, y in DataLoader(data, BATCH, sampler=DistributedSampler(data)):
        F.cross_entropy(network(x.to(place)), y.to(place)).backward()
        optimizer.step()
        optimizer.zero_grad()


def main(folder, device, rounds, size):
    *shape, steps = SIZES[size]
    torch.manual_seed(0)
    data = list(tensors(2 * steps * BATCH))  # fetched one by one on both sides
    config = settings(folder, device)
    place = Classifier(config, model=nn.Linear(1, 1)).device  # connects the processes

    def by_hand(group=None):
        network = nn.parallel.DistributedDataParallel(model(*shape).to(place), process_group=group)
        return seconds(lambda: loop(network, data, place), device) / steps

    def ours(*callbacks):
        trainer = Classifier(config, model=model(*shape), train_data=data, callbacks=callbacks)
        return seconds(trainer.train, device) / steps

    sides = {"hand-written DDP": by_hand, "ours": ours}
    sides["ours, with a post-step callback"] = lambda: ours(("post-step", lambda trainer: None))
    if place.type == "cpu":
        sides[TUNED] = lambda: by_hand(host_group("gradients"))
    costs = alternate(sides, int(rounds))
    if dist.get_rank() == 0:
        print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
