"""Kills a training process at random moments, restarts it each time, and compares the bits.

The run meets poisoned batches and rolls back, and after some kills its folder is wiped, so that it
goes on from its mirror.

python tests/kill_and_resume.py [KILLS]
"""

import contextlib
import importlib
import io
import json
import math
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from support import hard_job, outcome, records, steps_in

from callback_trainer import Mirror, Rollback


def poison(trainer, loss):
    epoch, example = trainer.data_position
    return loss * math.nan if (epoch % 5, example) == (2, 6) else loss


def train(run, epochs, running, to_be_killed):
    # A new process each time, forked from one that has imported torch and done nothing else.
    settings = {"save_every": 3, "snapshot_every": 1, "export_every": 4, "keep_last": 2}
    settings |= {"async_save": random.SystemRandom().random() < 0.5, "metric_for_best": "loss"}
    callbacks = ("post-loss", poison), Rollback(max_rollbacks=epochs), Mirror(f"{run}-mirror")
    trainer = hard_job(run, *callbacks, epochs=epochs, max_steps=None, **settings)
    trainer.add_callback("pre-train", lambda trainer: running.send(True), priority=-math.inf)
    if to_be_killed:  # however fast it turns out to be, it must not finish first
        trainer.add_callback("pre-epoch", lambda t: time.sleep(600 * (t.state.epoch == epochs - 1)))
    with contextlib.redirect_stderr(io.StringIO()):  # each rollback warns
        trainer.train()
    assert "Cannot" not in Path(run, "train.log").read_text(), "a kill has left damage"
    timeless = [{k: r.get(k) for k in ("step", "loss", "eval_loss")} for r in records(run)]
    notes = map(json.loads, Path(run, "rollbacks.jsonl").read_text().splitlines())
    rollbacks = [[note[key] for key in ("back_to", "omitted_until")] for note in notes]
    Path(f"{run}.json").write_text(json.dumps([outcome(trainer), timeless, rollbacks]))


def attempt(run, epochs, kill_after=None):
    """Returns the exit code and the seconds spent in train()."""
    ours, theirs = multiprocessing.Pipe()
    arguments = run, epochs, theirs, kill_after is not None
    process = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    process.start()
    assert ours.poll(120), "the process did not start"
    start = time.monotonic()
    process.join(kill_after)
    process.kill()
    process.join()
    return process.exitcode, time.monotonic() - start


def main(kills):
    for module in ("torch._dynamo", "callback_trainer.checkpoint.dcp"):
        importlib.import_module(module)
    moments, epochs = random.Random(0), 3 * kills
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = attempt(f"{folder}/whole", epochs)
        for kill in range(kills):
            code, _ = attempt(f"{folder}/killed", epochs, moments.uniform(0, seconds / kills))
            assert code == -9, f"the process was to be killed, but ended with {code}"
            if kill % 4 == 2:
                shutil.rmtree(f"{folder}/killed")
        reached = max(steps_in(f"{folder}/killed/checkpoints"), default=0)
        assert attempt(f"{folder}/killed", epochs)[0] == 0
        whole, killed = (Path(folder, f"{name}.json").read_text() for name in ("whole", "killed"))
    assert whole == killed, "the runs differ"
    print(
        f"Same bits after {kills} kills, which left a checkpoint of step {reached}, and "
        f"{len(json.loads(killed)[-1])} rollbacks."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
