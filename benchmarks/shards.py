"""How much memory four processes take to load a language model into shards, and to export it."""

import json
import sys
import threading
from pathlib import Path

import torch
import transformers

from callback_trainer import LoRA, build_trainer

from .language import small_gpt2, write_examples
from .timing import memory, on_processes

LLAMA = {"vocab_size": 32000, "hidden_size": 768, "intermediate_size": 2048}
LLAMA |= {"num_hidden_layers": 8, "num_attention_heads": 12}
VARIANTS = {"all weights": None, "LoRA": {}, "LoRA, merged": {"merge": True}}
TARGET = 0.4


def run(options):
    for name, sizes in {"large": LLAMA, "small": LLAMA | {"hidden_size": 24}}.items():
        small_gpt2(Path(options.folder, name))  # for its tokenizer
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        model.bfloat16().save_pretrained(Path(options.folder, name))
        if name == "large":
            size = 4 * model.num_parameters()
    write_examples(Path(options.folder, "rows.jsonl"), 8)
    print(f"\nPeak growth of private memory on four processes, over the model's {size >> 20} MiB")
    for name, growth in on_processes(4, __spec__.name, options.folder).items():
        verdict = "met" if growth / size <= TARGET else "MISSED"
        print(f"  {name:<38}{growth / size:.2f}  target {TARGET}: {verdict}")


def with_peak_growth(work):
    """Mapped files do not count: the processes of a machine share them, and they can be dropped."""
    before = peak = memory("RssAnon")
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, memory("RssAnon"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    return result, max(peak, memory("RssAnon")) - before


def main(folder):
    def build(model, lora):
        recipe = {"trainer": "causal-lm", "model": f"{folder}/{model}", "device": "cpu"}
        recipe |= {"train_file": f"{folder}/rows.jsonl", "strategy": "fsdp", "progress": False}
        callbacks = [] if lora is None else [LoRA(**lora)]
        return build_trainer(recipe | {"output_dir": f"{folder}/run"}, callbacks=callbacks)

    for lora in VARIANTS.values():  # so that imports do not count
        build("small", lora).export()
    growths, kept = {}, []  # freed memory would be used again, and hide growth
    for name, lora in VARIANTS.items():
        trainer, loading = with_peak_growth(lambda lora=lora: build("large", lora))
        _, exporting = with_peak_growth(trainer.export)
        growths[f"{name}: load"] = max(trainer.gather(loading))
        growths[f"{name}: export"] = max(trainer.gather(exporting))
        kept.append(trainer)
    if torch.distributed.get_rank() == 0:
        print(json.dumps(growths))


if __name__ == "__main__":
    main(*sys.argv[1:])
