"""Runs that must end alike on any number of processes. Under torchrun it stores their outcomes."""

import json
import os
from pathlib import Path

from tiny_lm import causal_lm

from callback_trainer import LoRA
from callback_trainer.lm import ReferenceTrainer
from callback_trainer.lm.data.tokenize import RowEncoder

IN_PARTS = {"micro_batch_size": 3}
JOBS = {
    "packed": ("pairs.jsonl", [], {"packing": True, "max_length": 64}),
    "merged": ("pairs.jsonl", [LoRA(merge=True)], {"added_tokens": ["so "], "export_at_end": True}),
    "dpo": ("preferences.jsonl", [], {"trainer": "dpo"}),
    "dpo with LoRA": ("preferences.jsonl", [LoRA()], {"trainer": "dpo"}),
    "reward": ("preferences.jsonl", [], {"trainer": "reward", "export_at_end": True}),
    "reward with LoRA": (
        "preferences.jsonl",
        [LoRA()],
        {"trainer": "reward", "export_at_end": True, "activation_checkpointing": True},
    ),
    "orpo": ("preferences.jsonl", [], {"trainer": "dpo", "loss_type": "orpo"} | IN_PARTS),
    "kto": ("feedback.jsonl", [], {"trainer": "kto"} | IN_PARTS),
    "kto with LoRA": ("feedback.jsonl", [LoRA()], {"trainer": "kto"}),
    "distill": ("pairs.jsonl", [], {"trainer": "distill", "teacher": "terse"} | IN_PARTS),
    "distill on policy": (
        "pairs.jsonl",
        [LoRA()],
        {"trainer": "distill", "model": "terse", "teacher": "base", "divergence": "reverse_kl"}
        | {"on_policy": True, "max_completion_length": 4},
    ),
    "frozen reference": ("pairs.jsonl", [], {"trainer": "anchored"}),
}


class Anchored(ReferenceTrainer):
    name = "anchored"
    reference_is_live = True

    def loss(self, batch):
        scores = self.log_probabilities(batch, per_token=True)
        drift = scores - self.reference_log_probabilities(batch, per_token=True)
        return (drift.square() - scores).sum() / self.count_labels(batch)

    def batch_weight(self, batch):
        return self.count_labels(batch)


def run(job, strategy, processes):
    file, callbacks, settings = JOBS[job]
    settings = settings | {"output_dir": f"{job} {strategy} {processes}", "strategy": strategy}
    settings |= {"batch_size": 4 // processes, "gradient_accumulation_steps": 2, "shuffle": False}
    settings |= {"optimizer": "sgd", "learning_rate": 0.1, "eval_share": 0.13}
    return causal_lm(settings.pop("model", "base"), file, *callbacks, **settings)


if __name__ == "__main__":
    encodings, encode, outcomes = [], RowEncoder.encode, []
    RowEncoder.encode = lambda *arguments: encodings.append(1) or encode(*arguments)
    for job, strategy in [(job, strategy) for job in JOBS for strategy in ("ddp", "fsdp")]:
        encodings.clear()
        trainer = run(job, strategy, int(os.environ["WORLD_SIZE"]))
        loss = trainer.train().log_history[-1]["eval_loss"]
        outcomes.append([job, loss, sum(trainer.gather(len(encodings)))])
    if trainer.rank == 0:
        Path("outcomes.json").write_text(json.dumps(outcomes))
