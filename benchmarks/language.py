"""An epoch of prompts and completions of mixed length, on the same batches as transformers."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

from callback_trainer import build_trainer

from .step import quiet_arguments
from .timing import alternate, report, seconds

WORDS, BATCH = 8000, 8


def word_tokenizer(size):
    """Its words are w0, w1 and so on, and the last of them ends a text."""
    vocabulary = {f"w{index}": index for index in range(size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    end = f"w{size - 1}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end
    )


def small_gpt2(folder):
    word_tokenizer(WORDS).save_pretrained(folder)
    ends = {"bos_token_id": WORDS - 1, "eos_token_id": WORDS - 1}
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_positions=256, n_embd=128, n_layer=4, n_head=4, **ends
    )
    transformers.utils.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def write_examples(file, count):
    """Prompts of 8 to 128 tokens, and completions of 4 to 64."""
    draw = random.Random(0)

    def words(least, most):
        return " ".join(
            f"w{index}" for index in draw.choices(range(WORDS - 1), k=draw.randint(least, most))
        )

    with open(file, "w") as stream:
        for _ in range(count):
            print(json.dumps({"prompt": words(8, 128), "completion": words(4, 64)}), file=stream)


def run(options):
    model, file = Path(options.folder, "model"), Path(options.folder, "rows.jsonl")
    small_gpt2(model)
    write_examples(file, 8 * BATCH)
    recipe = {"trainer": "causal-lm", "model": model, "train_file": file, "device": options.device}
    recipe |= {
        "output_dir": options.folder,
        "batch_size": BATCH,
        "shuffle": False,
        "progress": False,
    }
    recipe |= {"log_every": None, "save_at_end": False, "export_at_end": False}
    built = []
    seconds(lambda: built.append(build_trainer(recipe).train_dataloader))
    (loader,) = built

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, dataset):
            return torch.utils.data.SequentialSampler(dataset)

    def theirs():
        arguments = quiet_arguments(options, per_device_train_batch_size=BATCH)
        network = transformers.AutoModelForCausalLM.from_pretrained(model)
        return seconds(
            InOrder(network, arguments, loader.collate_fn, loader.dataset).train, options.device
        )

    def ours(**settings):
        seconds(lambda: built.append(build_trainer(recipe | settings)))
        return seconds(built.pop().train, options.device)

    sides = {
        "transformers": theirs,
        "ours": ours,
        "ours, lean_loss off": lambda: ours(lean_loss=False),
    }
    report("An epoch of a small GPT-2", alternate(sides, options.rounds), {"ours": 1.0})
