"""A tiny random GPT-2 with a byte-level tokenizer, made without any download."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

from callback_trainer import build_trainer

END = "<|end|>"
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
PAIRS = [
    {"prompt": f"{'so ' * (n % 7)}{n}+{n}=", "completion": f"{2 * n}{'!' * (n % 5)}"}
    for n in range(24)
]


def make_model(folder, dropout=0.0):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, "<|turn|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=TEMPLATE
    )
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(
        vocab_size=258,
        n_positions=256,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=256,
        eos_token_id=256,
        **dropouts,
    )
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def causal_lm(model, rows, *callbacks, **settings):
    recipe = {"trainer": "causal-lm", "model": model, "progress": False, "device": "cpu"}
    recipe |= {"save_at_end": False, "export_at_end": False, "learning_rate": 1e-2}
    file = rows if isinstance(rows, str) else write_rows(rows)
    return build_trainer(recipe | {"train_file": file} | settings, callbacks=callbacks)
