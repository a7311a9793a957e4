"""Two processes, beside a hand-written `DistributedDataParallel` loop."""

import json
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from .defaults import Classifier, tensors
from .timing import alternate, in_new_process, report, seconds

STEPS, BATCH, WIDTH = 100, 200, 400


def run(options):
    if options.device == "cuda" and torch.cuda.device_count() < 2:
        print("\nTwo processes: not measured, since that needs two GPUs")
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    costs = in_new_process(
        *launcher, "-m", __spec__.name, options.folder, options.device, options.rounds
    )
    report("An update on two processes", costs, dict.fromkeys(costs, 1.10))


def model():
    hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, 10))


def main(folder, device, rounds):
    torch.manual_seed(0)
    data = list(tensors(2 * STEPS * BATCH))  # fetched one by one on both sides
    config = {"output_dir": folder, "device": device, "batch_size": BATCH, "optimizer": "sgd"}
    config |= {"log_every": None, "save_at_end": False, "progress": False}
    place = Classifier(config, model=model()).device  # connects the processes

    def by_hand():
        network = nn.parallel.DistributedDataParallel(model().to(place))
        optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)

        def loop():
            for x, y in DataLoader(data, BATCH, sampler=DistributedSampler(data)):
                F.cross_entropy(network(x.to(place)), y.to(place)).backward()
                optimizer.step()
                optimizer.zero_grad()

        return seconds(loop, device) / STEPS

    def ours(*callbacks):
        trainer = Classifier(config, model=model(), train_data=data, callbacks=callbacks)
        return seconds(trainer.train, device) / STEPS

    sides = {"hand-written DDP": by_hand, "ours": ours}
    sides["ours, with a post-step callback"] = lambda: ours(("post-step", lambda trainer: None))
    costs = alternate(sides, int(rounds))
    if dist.get_rank() == 0:
        print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
