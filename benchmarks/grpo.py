"""Time and peak memory of a GRPO update, beside TRL and a plain loop around `generate`.

Each side runs in a process of its own, on one thread, in float32, with fused AdamW and the same
prompts. The time is the processor's, for sampling, rewards, loss and update, after one update to
warm up. The memory is how far the process's peak rises above its size before the model loads.
Every answer has an advantage, so none is left out.
"""

import functools
import json
import random
import statistics
import sys
import time

import datasets
import torch
import torch.nn.functional as F
import transformers
import trl

from callback_trainer import GRPOTrainer

from .language import word_tokenizer
from .timing import alternate, in_new_process, memory, report

WORDS, PROMPTS, ANSWERS, UPDATES, RATE = 8192, 4, 8, 5, 1e-9
# For each work: the prompts' lengths, the mean length of an answer that nothing cuts, the longest
# allowed, and the target for time.
WORKS = {"long prompts": ((96, 160), 16, 48, 0.15), "long answers": ((24, 40), 40, 112, 0.3)}


def save_model(work, folder):
    """A random model draws all words about equally often, so its stop words set the lengths."""
    word_tokenizer(WORDS).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=list(range(WORDS - WORDS // WORKS[work][1], WORDS)),
    )
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def rows_for(work):
    draw = random.Random(0)
    lengths = [draw.randint(*WORKS[work][0]) for _ in range(PROMPTS * UPDATES)]
    return [{"prompt": " ".join(f"w{draw.randrange(4096)}" for _ in range(n))} for n in lengths]


def shared_settings(work):
    settings = {"num_generations": ANSWERS, "max_completion_length": WORKS[work][2]}
    return settings | {"learning_rate": RATE, "max_steps": UPDATES}


def ours(work, folder, reward, updated):
    settings = shared_settings(work) | {"model": folder, "reward_funcs": reward}
    settings |= {"batch_size": PROMPTS, "shuffle": False, "device": "cpu", "progress": False}
    settings |= {"output_dir": f"{folder}/run", "save_at_end": False, "export_at_end": False}
    callback = "post-step", lambda trainer: updated()
    GRPOTrainer(settings, train_data=rows_for(work), callbacks=[callback]).train()


def with_trl(work, folder, reward, updated):
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            updated()

    arguments = trl.GRPOConfig(
        f"{folder}/theirs",
        per_device_train_batch_size=PROMPTS * ANSWERS,
        shuffle_dataset=False,
        optim="adamw_torch_fused",
        max_grad_norm=0,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **shared_settings(work),
    )
    rows = datasets.Dataset.from_list(rows_for(work))
    trl.GRPOTrainer(folder, reward, arguments, rows, callbacks=[Clock()]).train()


def plain_loop(work, folder, reward, updated):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": WORKS[work][2]}
    texts = [row["prompt"] for row in rows_for(work) for _ in range(ANSWERS)]
    for start in range(0, len(texts), PROMPTS * ANSWERS):
        asked = tokenizer(texts[start:][: PROMPTS * ANSWERS], padding=True, return_tensors="pt")
        ids = model.generate(**asked, **options, pad_token_id=tokenizer.pad_token_id)
        answers = ids[:, asked.input_ids.shape[1] :]
        stops = (answers >= min(model.config.eos_token_id)).long()
        counts = stops.cumsum(1) == stops
        rewards = reward([row[kept].tolist() for row, kept in zip(answers, counts, strict=True)])
        groups = torch.tensor(rewards).view(PROMPTS, ANSWERS)
        advantages = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)
        mask = torch.cat([asked.attention_mask, counts], 1)
        logits = model(ids, mask, use_cache=False, logits_to_keep=answers.shape[1] + 1).logits
        losses = F.cross_entropy(logits[:, :-1].flatten(0, 1), answers.flatten(), reduction="none")
        losses = losses.view_as(answers) * counts * advantages.view(-1, 1)
        (losses.sum() / counts.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        del logits
        updated()


SIDES = {"TRL": with_trl, "plain loop": plain_loop, "ours": ours}


def measure(side, work, folder):
    for lazy in (trl.GRPOTrainer, transformers.LlamaForCausalLM):
        assert lazy  # imports are no part of either figure
    torch.set_num_threads(1)
    torch.manual_seed(0)
    draw, lengths, times = random.Random(0), [], []

    def reward(completion_ids, **columns):
        lengths.extend(map(len, completion_ids) if times else ())
        return [draw.random() for _ in completion_ids]

    before = memory("VmRSS")
    SIDES[side](work, folder, reward, lambda: times.append(time.process_time()))
    took = (times[-1] - times[0]) / (UPDATES - 1)
    return {"time": took, "memory": memory() - before, "length": statistics.mean(lengths)}


def run(options):
    for work, (*_, target) in WORKS.items():
        folder = f"{options.folder}/{work}"
        save_model(work, folder)
        sides = {
            name: functools.partial(in_new_process, "-m", __spec__.name, name, work, folder)
            for name in SIDES
        }
        runs = alternate(sides, min(options.rounds, 3), warm_up=False)
        lengths = ", ".join(f"{name} {found[0]['length']:.1f}" for name, found in runs.items())
        print(f"\n{work.capitalize()}, tokens in an answer: {lengths}")
        for figure, goal, unit in (("time", target, ("s", 1)), ("memory", 0.5, ("MB", 1e-6))):
            costs = {name: [run[figure] for run in found] for name, found in runs.items()}
            report(f"{work.capitalize()}, {figure}", costs, {"ours": goal}, *unit)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
