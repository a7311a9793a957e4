"""`python contract.py FOLDER MODEL STRATEGY...`: every built-in callback, through a resume."""

import json
import math
import os
import shutil
import sys
from pathlib import Path

import yaml
from support import Regression, ask, at_step, hard_job, outcome, weights
from tiny_lm import PAIRS, causal_lm, write_rows

from callback_trainer.config.callback_specs import build_callback

SPECS = yaml.safe_load("""
EarlyStopping: {patience: 2, min_delta: 9}
EMA: {decay: 0.7}
GenerateSamples: {prompts: [1+1=], max_new_tokens: 3}
LoRA: {rank: 2, dropout: 0.1}
Mirror: {url: copy}
Mixup: {alpha: 1}
NaNGuard: {max_in_a_row: 3}
PrecisionChecker: {format: md5}
Profile: {start: 2, steps: 2}
Rollback: {}
SWA: {start: 2}
TimeLimit: {hours: 1}
Track: {}
""")
RANK = int(os.environ.get("RANK", 0))


def spoil(trainer, batch):
    bad = trainer.state.samples_seen == 14 and trainer.rank == trainer.world_size - 1
    return (batch[0] * math.nan, batch[1]) if bad else None


def run(name, listed, model, folder, *callbacks, **settings):
    """`listed` sits in a class-level list, so that one object serves every trainer."""
    settings |= {"output_dir": folder, "save_every": 2, "eval_every": 1}
    if name in ("LoRA", "GenerateSamples"):
        rows = write_rows(PAIRS, f"rows-{RANK}.jsonl")
        trainer = causal_lm(
            model, rows, listed, *callbacks, eval_share=0.2, batch_size=3, epochs=2, **settings
        )
        state = trainer.train()
        samples = Path(folder, "experiments.log")
        last = samples.read_text().splitlines()[-1:] if samples.exists() and not RANK else None
        return repr([weights(trainer).tolist(), state.log_history[-1]["eval_loss"], last])
    cls = type("Listing", (Regression,), {"callbacks": [listed]})
    extra = [("pre-step", spoil)] if name in ("NaNGuard", "Rollback") else []
    trainer = hard_job(folder, *extra, *callbacks, cls=cls, **settings)
    trainer.train()
    found = outcome(trainer)
    if name == "Rollback":
        assert Path(folder, "rollbacks.jsonl").exists() == (trainer.global_step > 2)
    else:
        assert trainer.state.skipped_updates == (name == "NaNGuard" and trainer.global_step > 2)
    return repr(
        [found["weights"], found["progress"], [r.get("eval_loss") for r in found["history"]]]
    )


def check(name, model, strategy):
    listed, folder = build_callback({name: SPECS[name]}), f"{name}-{strategy}"
    whole = run(name, listed, model, f"{folder}-whole", strategy=strategy)
    if name == "Mirror" and not RANK:  # a URL serves one run
        shutil.rmtree("copy")
    run(name, listed, model, folder, at_step(2, ask("pause")), strategy=strategy)
    if name == "Mirror":  # it resumes on another machine
        folder += "-elsewhere"
    resumed = run(name, listed, model, folder, strategy=strategy)
    if name == "Mirror" and not RANK:
        assert "Fetched checkpoints/step-2" in Path(folder, "train.log").read_text()
        shutil.rmtree("copy")
    return {"same": whole == resumed, "weights": whole.partition("]")[0]}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    found = {name: {s: check(name, sys.argv[2], s) for s in sys.argv[3:]} for name in SPECS}
    Path(f"rank-{RANK}.json").write_text(json.dumps(found))
