"""The time to prepare 20,000 chats for training on one core, beside TRL.

Each side builds its trainer around a tiny model, from the same JSON Lines file, with no cache. Both
use Qwen2.5's template and a byte-pair tokenizer, and learn the assistant's turns alone. The time is
the processor's, in a process of its own.
"""

import functools
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import tokenizers
import transformers
import trl

from callback_trainer import CausalLMTrainer

from .timing import alternate, in_new_process, report

CHATS, LENGTH, TARGET = 20_000, 2048, 0.6
WORDS = " ".join(topics.values()).split()


def save_model(folder):
    core = tokenizers.ByteLevelBPETokenizer()
    markers = ["<|im_start|>", "<|im_end|>"]
    core.train_from_iterator(topics.values(), 8000, show_progress=False, special_tokens=markers)
    template = Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()),
        eos_token="<|im_end|>",
        chat_template=template.read_text(encoding="utf-8"),
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes)
    transformers.utils.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def write_chats(file, count):
    """One to three questions of 5 to 40 words, with answers of 10 to 120."""
    draw = random.Random(0)

    def turn(role, least, most):
        start = draw.randrange(len(WORDS) - most)
        return {"role": role, "content": " ".join(WORDS[start : start + draw.randint(least, most)])}

    with file.open("w") as rows:
        for _ in range(count):
            turns = [turn("system", 5, 20)] if draw.random() < 0.3 else []
            for _ in range(draw.randint(1, 3)):
                turns += [turn("user", 5, 40), turn("assistant", 10, 120)]
            print(json.dumps({"messages": turns}), file=rows)


def ours(folder, scratch):
    settings = {"model": f"{folder}/model", "train_file": f"{folder}/chats.jsonl"}
    settings |= {"output_dir": scratch, "max_length": LENGTH, "device": "cpu"}
    return CausalLMTrainer(settings).train_dataloader.dataset


def with_trl(folder, scratch):
    rows = datasets.Dataset.from_json(f"{folder}/chats.jsonl", cache_dir=scratch)
    config = trl.SFTConfig(
        scratch, max_length=LENGTH, assistant_only_loss=True, use_cpu=True, bf16=False
    )
    return trl.SFTTrainer(f"{folder}/model", args=config, train_dataset=rows).train_dataset


SIDES = {"TRL": with_trl, "ours": ours}


def measure(side, folder):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    datasets.disable_progress_bars()
    for lazy in (trl.SFTTrainer, transformers.LlamaForCausalLM, transformers.AutoTokenizer):
        assert lazy  # imports are no part of the figure
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        start = time.process_time()
        dataset = SIDES[side](folder, scratch)
        seconds = time.process_time() - start
        return {"time": seconds, "tokens": sum(len(dataset[n]["input_ids"]) for n in range(100))}


def run(options):
    save_model(Path(options.folder, "model"))
    write_chats(Path(options.folder, "chats.jsonl"), CHATS)
    sides = {
        side: functools.partial(in_new_process, "-m", __spec__.name, side, options.folder)
        for side in SIDES
    }
    runs = alternate(sides, min(options.rounds, 3), warm_up=False)
    tokens = ", ".join(f"{side} {found[0]['tokens']:,}" for side, found in runs.items())
    print(f"\nTokens of the first 100 chats: {tokens}")
    costs = {side: [run["time"] for run in found] for side, found in runs.items()}
    report(f"Preparing {CHATS:,} chats on one core", costs, {"ours": TARGET}, "s", 1)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
