"""Small jobs, and the plain PyTorch that says what their results must be."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from callback_trainer import Trainer, TrainerConfig

TESTS = Path(__file__).parent
ROOT = TESTS.parent
DEVICE = os.environ.get("TEST_DEVICE", "cpu")


def config(**settings):
    return TrainerConfig(**{"progress": False, "save_at_end": False, "device": DEVICE, **settings})


def net(dropout=0.0, seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))


def points(count=20):
    generator = torch.Generator().manual_seed(2)
    return TensorDataset(*(torch.randn(count, width, generator=generator) for width in (4, 1)))


class Regression(Trainer):
    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.model(x), y)


def regression(*callbacks, cls=Regression, model=None, data=None, eval_data=None, **settings):
    return cls(
        config(**settings),
        model=net() if model is None else model,
        train_data=points() if data is None else data,
        eval_data=eval_data,
        callbacks=callbacks,
    )


class Weight(nn.Module):
    """One weight that starts at 0; its gradient is the batch's mean."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return (self.w * x).mean()


class Linear(Trainer):
    def loss(self, batch):
        return self.model(batch)

    def eval_step(self, batch):
        self.model(batch)
        return {"loss": batch.mean()}


def linear(values, *callbacks, cls=Linear, eval_data=None, **settings):
    defaults = {"optimizer": "sgd", "learning_rate": 0.1, "batch_size": 1, "shuffle": False}
    return cls(
        config(**defaults | settings),
        model=Weight(),
        train_data=floats(values) if isinstance(values, list | range) else values,
        eval_data=eval_data,
        callbacks=callbacks,
    )


def floats(values):
    return [torch.tensor(float(value)) for value in values]


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def weights(trainer):
    model = getattr(trainer, "unwrapped_model", trainer)
    return torch.cat([whole(t).flatten().double() for t in model.state_dict().values()])


def records(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def result(run):
    return json.loads(Path(run, "train_result.json").read_text())


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder).glob("step-*"))


def recorder(seen, *stages, kind="post"):
    """Entries that note (stage, global_step)."""

    def note(stage):
        return lambda trainer: seen.append((stage, trainer.global_step))

    return [(f"{kind}-{stage}", note(stage)) for stage in stages]


def at_step(step, action, event="post-optimizer-step"):
    def act(trainer):
        if trainer.global_step == step:
            action(trainer)

    return event, act


def ask(flag):
    return lambda trainer: setattr(trainer.control, f"should_{flag}", True)


def augmented(x):
    return x + 0.1 * (torch.randn(4) + np.random.randn() + random.random())


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self, count=14):
        self.data, self.loaded = points(count), []

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.loaded.append(index)
        x, y = self.data[index]
        return augmented(x), y


class Stream(IterableDataset):
    """Shuffles and augments with the global generators, and shares itself among workers."""

    def __init__(self, count=14):
        self.data = points(count)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = (
            list(range(len(self.data)))[worker.id :: worker.num_workers]
            if worker
            else list(range(len(self.data)))
        )
        random.shuffle(rows)
        for row in rows:
            yield augmented(self.data[row][0]), self.data[row][1]


class StatefulStream(IterableDataset):
    def __init__(self, count=14):
        self.data, self.position, self.loaded = points(count), 0, []

    def __iter__(self):
        while self.position < len(self.data):
            self.position += 1
            self.loaded.append(self.position - 1)
            x, y = self.data[self.position - 1]
            yield augmented(x), y
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Drift:
    """A callback whose state steers training, and which acts at both ends of an epoch."""

    def __init__(self):
        self.scale = 1.0

    def pre_epoch_callback(self, trainer):
        self.scale *= 0.9 + 0.1 * random.random()
        with torch.no_grad():
            next(trainer.model.parameters()).mul_(0.99)

    def post_epoch_callback(self, trainer):
        self.scale += 0.05

    def pre_step_callback(self, trainer, batch):
        self.scale *= 1.01
        x, y = batch
        return x * self.scale + 0.01 * (torch.randn_like(x) + np.random.rand()), y

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def hard_job(run, *callbacks, data=None, **settings):
    """Three epochs of seven batches, in windows of 3, 3 and 1, with all that can go wrong."""
    defaults = {
        "output_dir": run,
        "epochs": 3,
        "batch_size": 2,
        "gradient_accumulation_steps": 3,
        "learning_rate": 0.05,
        "scheduler": "cosine",
        "warmup_steps": 2,
        "max_steps": 1000,
        "max_grad_norm": 1.0,
        "log_every": 2,
        "save_at_end": True,
    }
    data = Augmented() if data is None else data
    return regression(
        Drift(),
        *callbacks,
        model=net(0.2),
        data=data,
        eval_data=Augmented(5),
        **defaults | settings,
    )


def outcome(trainer):
    """All of a run that must not depend on where it was stopped."""
    timeless = ("step", "loss", "learning_rate", "grad_norm", "epoch", "eval_loss")
    history = [{k: v for k, v in r.items() if k in timeless} for r in trainer.state.log_history]
    return {
        "weights": weights(trainer).tolist(),
        "scale": trainer.get_callback(Drift).scale,
        "progress": [trainer.global_step, trainer.state.epoch, trainer.state.samples_seen],
        "history": history,
    }


@contextlib.contextmanager
def started(*arguments, **environment):
    """A Python process in a group of its own, which is gone when the block ends."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "PYTHONPATH": str(TESTS), **environment},
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # a launcher passes this on to its workers
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def python(*arguments, code=0, timeout=150, **environment):
    with started(*arguments, **environment) as process:
        output = process.communicate(timeout=timeout)[0]
    assert code is None or process.returncode == code, output
    return output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes, *options, port=None):
    where = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *where, *options]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
