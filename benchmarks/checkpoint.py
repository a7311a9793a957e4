"""Saving 500 MB of weights and AdamW's moments."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch
from torch import nn

from callback_trainer import Trainer

from .timing import alternate, in_new_process, memory, report, seconds

STATE_BYTES = 500e6


class Job(Trainer):
    pauses = None

    def loss(self, batch):
        return self.model(batch).mean()

    def around_save_callback(self):
        self.finish_saving()  # saves are rare in a real run: the last one is long done
        start = time.perf_counter()
        yield
        self.pauses.append(time.perf_counter() - start)


def job(folder, device, **settings):
    model = nn.Sequential(*(nn.Linear(1020, 1020) for _ in range(40)))
    config = {
        "output_dir": folder,
        "device": device,
        "batch_size": 1,
        "progress": False,
        "keep_last": 1,
    }
    trainer = Job(config | settings, model=model, train_data=torch.zeros(2, 1020))
    trainer.pauses = []
    return trainer


def run(options):
    folder = Path(options.folder)
    trained = job(folder / "trained", options.device, save_at_end=False)
    trained.train()

    def baseline():
        with open(folder / "state.pt", "wb") as file:
            torch.save([trained.model.state_dict(), trained.optimizer.state_dict()], file)
            file.flush()
            os.fsync(file.fileno())

    def measured(work, written):
        cost = seconds(work)
        shutil.rmtree(written) if written.is_dir() else written.unlink()
        return cost

    later = []

    def first_pause():
        trainer = job(folder / "async", options.device, async_save=True, save_every=1)
        measured(trainer.train, folder / "async")
        later.append(trainer.pauses[1])
        return trainer.pauses[0]

    sides = {
        "torch.save with fsync": lambda: measured(baseline, folder / "state.pt"),
        "save, with checksums": lambda: measured(
            lambda: trained.save(folder / "ours"), folder / "ours"
        ),
        "async_save: first pause": first_pause,
    }
    costs = alternate(sides, options.rounds) | {"async_save: later pauses": later[1:]}
    report("Saving 500 MB", costs, dict(zip(list(costs)[1:], [2, 0.5, 0.5], strict=True)))

    extra = {
        mode: [in_new_process("-m", __spec__.name, folder / mode, options.device, mode)]
        for mode in ("save", "async_save")
    }
    report(
        "Peak extra memory (one round)",
        {"the state": [STATE_BYTES]} | extra,
        dict.fromkeys(extra, 1.0),
        "MB",
        1e-6,
    )


if __name__ == "__main__":
    folder, device, mode = sys.argv[1:]
    Trainer(model=nn.Linear(1, 1)).save(f"{folder}-warm-up")
    trainer, before = job(folder, device, async_save=mode == "async_save"), []

    def reset_peak(trainer):
        Path("/proc/self/clear_refs").write_text("5")
        before.append(memory("VmRSS"))

    trainer.add_callback("pre-save", reset_peak)
    trainer.train()
    print(json.dumps(memory() - before[0]))
