"""Architectures of every family, from their files through training to their export.

The right loss is found without the toolkit: each row goes through the plain model alone.
"""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_lm import PAIRS, causal_lm, make_tokenizer

from callback_trainer import ConfigError, LoRA, Skip

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZES = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
SIZES |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
DECODER = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
EXPERTS = GATED | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOWS = GATED | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_value_heads": 2}
LINEAR |= {"linear_num_key_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": GATED,
    "qwen3": GATED | {"tie_word_embeddings": True},
    "mistral": GATED | {"sliding_window": 12},
    "gemma3_text": WINDOWS | {"final_logit_softcapping": 2.0},
    "cohere": GATED,
    "granite": GATED | {"logits_scaling": 3.0},
    "phi": GATED,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 32},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "bloom": {"hidden_dropout": 0.1},
    "falcon": {"alibi": True, "hidden_dropout": 0.1},
    "mixtral": EXPERTS | {"num_local_experts": 4, "router_jitter_noise": 0.1},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": GATED | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": GATED | LINEAR,
    "mamba": {"state_size": 4},
    "bart": DECODER,
    "pegasus": DECODER,
    "marian": DECODER | {"decoder_start_token_id": 256},
    "bert": {"intermediate_size": 32, "is_decoder": True},
}
BIDIRECTIONAL = {
    "bert": {"intermediate_size": 32},
    "electra": {"intermediate_size": 32},
    "gemma3_text": GATED | {"use_bidirectional_attention": True},
}
ROWS = PAIRS[:7]


def saved(kind, settings, quiet=False):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    for key, value in config.to_dict().items() if quiet else ():
        if isinstance(value, float) and ("drop" in key or "noise" in key):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # so that no layer is hidden behind zeros
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained("base")
    return "base"


def tiny_tokenizer(trainer):
    """Some architectures have a tokenizer class of their own, which cannot read the tiny one."""
    raise Skip(make_tokenizer())


def job(base, rows, *callbacks, **settings):
    settings |= {"optimizer": "sgd", "learning_rate": 0.1, "log_every": 1, "max_length": 40}
    return causal_lm(base, rows, ("pre-create-tokenizer", tiny_tokenizer), *callbacks, **settings)


def each_row_alone(model, rows):
    losses = []
    for row in rows:
        logits = model(input_ids=row["input_ids"][None], use_cache=False).logits[0, :-1]
        losses.append(F.cross_entropy(logits, row["labels"][1:], reduction="sum"))
    return sum(losses) / sum((row["labels"] != -100).sum() for row in rows)


@pytest.mark.parametrize("mode", ["padded", "packed", "LoRA"])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_update_is_the_plain_models_and_the_export_has_it(kind, mode):
    base, callbacks = saved(kind, ARCHITECTURES[kind], quiet=True), [LoRA()] * (mode == "LoRA")
    trainer = job(base, ROWS, *callbacks, packing=mode == "packed")
    plain, dataset = copy.deepcopy(trainer.model), trainer.train_dataloader.dataset
    rows = getattr(dataset, "rows", dataset)
    before = each_row_alone(plain, rows)
    before.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    (record,) = trainer.train().log_history
    assert record["loss"] == pytest.approx(before.item(), rel=1e-5)
    torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)
    exported = transformers.AutoModelForCausalLM.from_pretrained(trainer.export())
    after = each_row_alone(plain, rows).item()
    assert after != pytest.approx(before.item(), rel=1e-4)
    assert each_row_alone(exported, rows).item() == pytest.approx(after, rel=1e-5)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_dpo_starts_with_no_margin(kind):
    rows = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "no"} for r in ROWS]
    (record,) = job(saved(kind, ARCHITECTURES[kind]), rows, trainer="dpo").train().log_history
    assert record["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("kind", BIDIRECTIONAL)
def test_a_model_that_attends_both_ways_is_refused(kind):
    with pytest.raises(ConfigError, match="sees the tokens"):
        job(saved(kind, BIDIRECTIONAL[kind]), ROWS).train()
