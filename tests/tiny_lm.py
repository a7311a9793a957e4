"""Tiny random models with a byte-level tokenizer, made without any download."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from support import DEVICE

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


def make_tokenizer(template=TEMPLATE, markers=("<|turn|>",)):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, *markers])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=template
    )


def random_model(kind="llama", **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
    tokens = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
    config = transformers.AutoConfig.for_model(
        kind, **sizes | tokens | {"initializer_range": 0.2} | settings
    )
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_config(config)


def make_llama(folder, **settings):
    random_model(**settings).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def make_model(folder, dropout=0.0):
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
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def causal_lm(model, rows, *callbacks, given=None, **settings):
    recipe = {"trainer": "causal-lm", "model": model, "progress": False, "device": DEVICE}
    recipe |= {"save_at_end": False, "export_at_end": False, "learning_rate": 1e-2}
    file = write_rows(rows) if isinstance(rows, list) else rows
    return build_trainer(
        recipe | {"train_file": file} | settings, callbacks=callbacks, **given or {}
    )
