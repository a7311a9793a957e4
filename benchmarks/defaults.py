"""The same model on a `TensorDataset` with AdamW. Ours also logs and saves, as by default."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from callback_trainer import Trainer

from .timing import alternate, report, seconds

STEPS, BATCH = 2000, 16


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def tensors(count):
    return TensorDataset(torch.randn(count, 64), torch.randint(10, (count,)))


class Classifier(Trainer):
    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self.model(x), y)


def run(options):
    data, device, threads = tensors(STEPS * BATCH), options.device, torch.get_num_threads()

    def usual():
        model = mlp().to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        for x, y in DataLoader(data, BATCH, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()

    def ours():
        config = {
            "batch_size": BATCH,
            "device": device,
            "output_dir": tempfile.mkdtemp(dir=options.folder),
        }
        Classifier(config, model=mlp(), train_data=data).train()

    torch.set_num_threads(1)
    sides = {
        "usual loop": lambda: seconds(usual, device) / STEPS,
        "ours": lambda: seconds(ours, device) / STEPS,
    }
    report("Each side's defaults", alternate(sides, options.rounds), {"ours": 0.8}, "us", 1e6)
    torch.set_num_threads(threads)
