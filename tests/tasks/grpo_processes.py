"""GRPO runs that must end alike on any number of processes. Launched, it stores their outcomes."""

import contextlib

import torch
from support import at_step, weights
from tiny_lm import causal_lm

from callback_trainer import GenerateSamples, LoRA

# The last update has one batch, so a process has nothing to sample. So it is in evaluation.
ROWS = [{"prompt": f"{'so ' * (6 + n % 4)}{n}="} for n in range(9)]
JOBS = {
    "whole": lambda: ([GenerateSamples(["1="], 3)], {"scale_rewards": "batch", "beta": 0.1}),
    "adapters": lambda: ([LoRA()], {"beta": 0.1, "activation_checkpointing": True}),
    "judged": lambda: ([], {"reward_funcs": ["judge"], "loss_type": "grpo", "num_iterations": 1}),
}


def evens(completion_ids):
    return [sum(token % 2 for token in ids) for ids in completion_ids]


def build(job, strategy, run, processes, *more):
    callbacks, settings = JOBS[job]()
    settings = {"trainer": "grpo", "reward_funcs": [evens], "num_iterations": 2} | settings
    settings |= {"num_generations": 4, "max_completion_length": 4, "optimizer": "sgd"}
    settings |= {"batch_size": 2, "gradient_accumulation_steps": 4 // processes, "save_every": 3}
    settings |= {"output_dir": f"{job} {run}", "strategy": strategy, "learning_rate": 0.05}
    given = {"train_data": ROWS, "eval_data": ROWS[:2]}
    return causal_lm("base", None, *callbacks, *more, given=given, **settings)


def outcome(trainer):
    record = trainer.train().log_history[-1]
    return weights(trainer).cpu(), [record[key] for key in ("reward", "entropy", "eval_reward")]


def fail(trainer):
    raise InterruptedError


if __name__ == "__main__":
    runs = [("whole", "ddp"), *((job, "fsdp") for job in JOBS)]
    outcomes = {(job, way): outcome(build(job, way, way, 2)) for job, way in runs}
    with contextlib.suppress(InterruptedError):
        build("whole", "fsdp", "resumed", 2, at_step(3, fail, "post-save")).train()
    trainer = build("whole", "fsdp", "resumed", 2)
    outcomes["whole", "resumed"] = outcome(trainer)
    if trainer.rank == 0:
        torch.save(outcomes, "outcomes.pt")
