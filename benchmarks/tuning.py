"""Time and peak memory of fine-tuning a 40 M Llama, beside transformers and TRL.

Each side runs in a process of its own, on one thread, in float32, with fused AdamW and the same
batches. The time is the processor's, for all of `train()`. The memory is how far the process's
peak rises above its size before the model loads.
"""

import functools
import json
import random
import statistics
import sys
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

from callback_trainer import CausalLMTrainer, DPOTrainer

from .language import word_tokenizer
from .timing import alternate, in_new_process, memory, report

WORDS, RATE = 49_152, 5e-5
# For each work: its batch size, its updates, and the targets for time and for memory.
WORKS = {
    "prompts and completions": (8, 3, 0.45, 0.45),
    "packed text": (4, 2, 0.8, 0.6),
    "preferences": (4, 3, 0.7, 0.7),
}


def save_model(folder):
    word_tokenizer(WORDS).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=12,
        num_attention_heads=6,
        tie_word_embeddings=True,
        eos_token_id=WORDS - 1,
    )
    transformers.utils.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def rows_for(work):
    """Prompts of 16 to 256 tokens and answers of 8 to 128, or texts that fill a sequence."""
    draw = random.Random(0)

    def words(least, most):
        chosen = draw.choices(range(WORDS - 1), k=draw.randint(least, most))
        return "".join(f"w{index} " for index in chosen)

    def row():
        if work == "packed text":
            return {"text": words(511, 511)}
        if work == "preferences":
            return {"prompt": words(16, 256), "chosen": words(8, 128), "rejected": words(8, 128)}
        return {"prompt": words(16, 256), "completion": words(8, 128)}

    batch_size, updates = WORKS[work][:2]
    return [row() for _ in range(batch_size * updates)]


def ours(work, folder):
    settings = {"model": f"{folder}/model", "output_dir": f"{folder}/run", "device": "cpu"}
    settings |= {"batch_size": WORKS[work][0], "shuffle": False, "max_length": 512}
    settings |= {"learning_rate": RATE}
    settings |= {"progress": False, "save_at_end": False, "export_at_end": False}
    cls = DPOTrainer if work == "preferences" else CausalLMTrainer
    return cls(settings, train_data=rows_for(work))


def their_settings(work, folder):
    return {
        "output_dir": f"{folder}/theirs",
        "per_device_train_batch_size": WORKS[work][0],
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "max_grad_norm": 0,
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def with_trl(work, folder):
    trainer, config = trl.SFTTrainer, trl.SFTConfig
    if work == "preferences":
        trainer, config = trl.DPOTrainer, trl.DPOConfig
    arguments = config(max_length=512, **their_settings(work, folder))
    rows = datasets.Dataset.from_list(rows_for(work))
    return trainer(f"{folder}/model", args=arguments, train_dataset=rows)


def with_transformers(work, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/model")

    def example(row):
        prompt = tokenizer(row.get("prompt", "")).input_ids
        answer = [*tokenizer(row.get("completion") or row["text"]).input_ids, WORDS - 1]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model"),
        transformers.TrainingArguments(**their_settings(work, folder)),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        list(map(example, rows_for(work))),
    )


SIDES = {"ours": ours, "TRL": with_trl, "transformers": with_transformers}


def measure(side, work, folder):
    for lazy in (trl.SFTTrainer, trl.DPOTrainer, transformers.LlamaForCausalLM):
        assert lazy  # imports are no part of either figure
    torch.set_num_threads(1)
    before = memory("VmRSS")
    trainer = SIDES[side](work, folder)
    start = time.process_time()
    outcome = trainer.train()
    loss = outcome.log_history[-1]["loss"] if side == "ours" else outcome.training_loss
    return {"time": time.process_time() - start, "memory": memory() - before, "loss": loss}


def compare(work, folder, rounds):
    names = [name for name in SIDES if (name, work) != ("transformers", "preferences")]
    sides = {
        name: functools.partial(in_new_process, "-m", __spec__.name, name, work, folder)
        for name in names
    }
    runs = alternate(sides, rounds, warm_up=False)
    losses = ", ".join(f"{name} {found[0]['loss']:.4f}" for name, found in runs.items())
    print(f"\n{work.capitalize()}, mean loss: {losses}")
    figures = zip(("time", "memory"), WORKS[work][2:], (("s", 1), ("MB", 1e-6)), strict=True)
    for figure, target, unit in figures:
        costs = {name: [run[figure] for run in found] for name, found in runs.items()}
        better = min(names[1:], key=lambda name: statistics.median(costs[name]))
        report(
            f"{work.capitalize()}, {figure}",
            {better: costs[better]} | costs,
            {"ours": target},
            *unit,
        )


def run(options):
    save_model(Path(options.folder, "model"))
    for work in WORKS:
        compare(work, options.folder, min(options.rounds, 3))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
