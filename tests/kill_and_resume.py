"""Kills a training process at random moments, restarts it each time, and compares the bits.

python tests/kill_and_resume.py [KILLS]
"""

import importlib
import json
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

from support import hard_job, outcome, records, steps_in


def train(run, epochs, running, to_be_killed):
    # A new process each time, forked from one that has imported torch and done nothing else.
    settings = {"save_every": 3, "snapshot_every": 1, "export_every": 4, "keep_last": 2}
    settings |= {"async_save": random.SystemRandom().random() < 0.5, "metric_for_best": "loss"}
    trainer = hard_job(run, epochs=epochs, max_steps=None, **settings)
    trainer.add_callback("pre-train", lambda trainer: running.send(True))
    if to_be_killed:  # however fast it turns out to be, it must not finish first
        trainer.add_callback("pre-epoch", lambda t: time.sleep(600 * (t.state.epoch == epochs - 1)))
    trainer.report = lambda message, level="INFO": level == "INFO" or print(message)
    trainer.train()
    timeless = [{k: r.get(k) for k in ("step", "loss", "eval_loss")} for r in records(run)]
    Path(f"{run}.json").write_text(json.dumps([outcome(trainer), timeless]))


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
    for module in ("torch._dynamo", "callback_trainer.checkpoint.storage"):
        importlib.import_module(module)
    moments, epochs = random.Random(0), 3 * kills
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = attempt(f"{folder}/whole", epochs)
        for _ in range(kills):
            code, _ = attempt(f"{folder}/killed", epochs, moments.uniform(0, seconds / kills))
            assert code == -9, f"the process was to be killed, but ended with {code}"
        reached = max(steps_in(f"{folder}/killed/checkpoints"), default=0)
        assert attempt(f"{folder}/killed", epochs)[0] == 0
        whole, killed = (Path(folder, f"{name}.json").read_text() for name in ("whole", "killed"))
    assert whole == killed, "the runs differ"
    print(f"Same bits after {kills} kills, which left a checkpoint of step {reached}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
