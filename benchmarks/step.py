"""A step of a small model, where a trainer's own cost shows most.

Every side shuffles the same dict samples, and none logs, clips, saves or draws a bar.
"""

import importlib.util
import logging
import warnings

import accelerate
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

from callback_trainer import Trainer

from .timing import alternate, report, seconds

STEPS, BATCH, RATE = 2000, 16, 0.01


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels)}


def parts(data, options):
    model = MLP().to(options.device)
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=RATE),
        DataLoader(data, BATCH, shuffle=True),
    )


def bare(data, options):
    model, optimizer, loader = parts(data, options)

    def loop():
        for batch in loader:
            if options.device != "cpu":
                batch = {key: value.to(options.device) for key, value in batch.items()}
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    return loop


def ours(data, options):
    callbacks = [
        ("pre-step", lambda trainer, batch: batch),
        ("post-loss", lambda trainer, loss: loss),
        ("pre-backward", lambda trainer, loss: loss),
        ("pre-optimizer-step", lambda trainer: None),
        ("post-step", lambda trainer, result: None),
    ]
    config = {
        "batch_size": BATCH,
        "optimizer": "sgd",
        "learning_rate": RATE,
        "device": options.device,
    }
    config |= {
        "log_every": None,
        "save_at_end": False,
        "progress": False,
        "output_dir": options.folder,
    }
    return Trainer(config, model=MLP(), train_data=data, callbacks=callbacks).train


def with_ignite(data, options):
    import ignite.engine

    model, optimizer, loader = parts(data, options)

    def prepare(batch, device, non_blocking):
        return batch["x"].to(device), batch["labels"].to(device)

    engine = ignite.engine.create_supervised_trainer(
        model.layers, optimizer, F.cross_entropy, options.device, prepare_batch=prepare
    )
    return lambda: engine.run(loader)


def with_accelerate(data, options):
    accelerator = accelerate.Accelerator(cpu=options.device == "cpu")
    model, optimizer, loader = accelerator.prepare(*parts(data, options))

    def loop():
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()

    return loop


def with_lightning(data, options):
    import lightning

    model, optimizer, loader = parts(data, options)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    trainer = lightning.Trainer(max_epochs=1, accelerator=options.device, devices=1, barebones=True)
    return lambda: trainer.fit(module, loader)


def with_transformers(data, options):
    model, optimizer, _ = parts(data, options)
    arguments = quiet_arguments(options, per_device_train_batch_size=BATCH)
    collate = torch.utils.data.default_collate
    return transformers.Trainer(model, arguments, collate, data, optimizers=(optimizer, None)).train


def quiet_arguments(options, **more):
    return transformers.TrainingArguments(
        options.folder,
        num_train_epochs=1,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=options.device == "cpu",
        **more,
    )


def run(options):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    data = [{"x": torch.randn(64), "labels": torch.randint(10, ())} for _ in range(STEPS * BATCH)]
    peers = {"ignite": with_ignite, "accelerate": with_accelerate}
    peers |= {"lightning": with_lightning, "transformers": with_transformers}
    makers = {"bare loop": bare, "ours, with five callbacks": ours}
    makers |= {name: make for name, make in peers.items() if importlib.util.find_spec(name)}
    sides = {
        name: lambda make=make: seconds(make(data, options), options.device) / STEPS
        for name, make in makers.items()
    }
    costs = alternate(sides, options.rounds)
    report("A step of a 64-64-10 MLP", costs, {"ours, with five callbacks": 1.10}, "us", 1e6)
    torch.set_num_threads(threads)
