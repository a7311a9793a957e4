"""Whether a long run grows slower or larger, and whether it takes longer to resume."""

import json
import sys
import time
from pathlib import Path

import torch

from .defaults import BATCH, Classifier, mlp, tensors
from .timing import alternate, in_new_process, memory, report, seconds


def trainer(folder, steps, device, **settings):
    config = {
        "output_dir": folder,
        "max_steps": steps,
        "batch_size": BATCH,
        "device": device,
        "progress": False,
    }
    torch.manual_seed(0)  # a resume needs the same data
    return Classifier(config | settings, model=mlp(), train_data=tensors(100_000))


def run(options):
    folders = {steps: Path(options.folder, str(steps)) for steps in (20_000, 200_000)}
    found = {
        f"{steps:,} updates": in_new_process("-m", __spec__.name, folder, steps, options.device)
        for steps, folder in folders.items()
    }
    for index, (title, unit, scale) in enumerate(
        [("Time per update", "us", 1e6), ("Peak memory", "MB", 1e-6)]
    ):
        costs = {name: [figures[index]] for name, figures in found.items()}
        report(
            f"{title}, logging every 10 (one round)", costs, {"200,000 updates": 1.1}, unit, scale
        )

    def resume(step):
        source = folders[200_000] / f"checkpoints/step-{step}"
        folder = Path(options.folder, f"resumed-{time.time_ns()}")
        return seconds(
            trainer(folder, step + 1, options.device, resume=source, save_at_end=False).train
        )

    sides = {"step 100": lambda: resume(100), "step 100,000": lambda: resume(100_000)}
    report(
        "Resuming and making one update", alternate(sides, options.rounds), {"step 100,000": 1.2}
    )


def save_twice(trainer):
    trainer.control.should_save = trainer.global_step in (100, 100_000)


if __name__ == "__main__":
    folder, steps, device = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    torch.set_num_threads(1)
    trainer(f"{folder}-warm-up", 10, device).train()
    measured = trainer(folder, steps, device, log_every=10)
    measured.add_callback("post-optimizer-step", save_twice)
    print(json.dumps([seconds(measured.train, device) / steps, memory()]))
