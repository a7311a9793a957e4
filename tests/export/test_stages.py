"""An export of adapters as the next run's model, and `callback-trainer merge`."""

import math
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from tiny_lm import PAIRS, causal_lm, make_llama, write_rows

from callback_trainer import ConfigError, LoRA, build_trainer
from callback_trainer.cli.main import main

IDS = torch.tensor([[5, 6, 7]])
Plain = transformers.AutoModelForCausalLM
PREFERENCES = [{"prompt": p["prompt"], "chosen": p["completion"], "rejected": "?"} for p in PAIRS]


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def assert_same(one, other):
    torch.testing.assert_close(logits(one), logits(other), atol=1e-4, rtol=1e-4)


def first_stage(**settings):
    lora = LoRA(rank=4, alpha=64, merge=False)
    trainer = causal_lm(make_llama("base"), PAIRS, lora, max_steps=3, **settings)
    trainer.train()
    trainer.export("sft")
    return trainer.model


def test_sft_then_dpo_then_generate_takes_two_recipes():
    common = {"progress": False, "max_steps": 3, "learning_rate": 0.01, "log_every": 1}
    sft = {"trainer": "causal-lm", "model": make_llama("base"), "output_dir": "sft"}
    sft |= {"train_file": write_rows(PAIRS), "callbacks": [{"LoRA": {"alpha": 64}}]}
    dpo = {"trainer": "dpo", "model": "sft/exports/step-3", "output_dir": "dpo"}
    dpo |= {"train_file": write_rows(PREFERENCES, "pairs.jsonl"), "callbacks": ["LoRA"]}
    Path("sft.yaml").write_text(yaml.safe_dump(sft | common))
    assert main(["train", "sft.yaml"]) == 0
    trainer = build_trainer(dpo | common)
    assert_same(trainer.model, Plain.from_pretrained("sft/exports/step-3"))
    losses = [record["loss"] for record in trainer.train().log_history if "loss" in record]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[-1] < losses[0]
    loaded = Plain.from_pretrained("dpo/exports/step-3")
    assert_same(loaded, trainer.model)
    said = (model.generate(input_ids=IDS, max_new_tokens=5) for model in (loaded, trainer.model))
    assert torch.equal(*said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callbacks", "trained", "is_adapters"),
    [([LoRA()], "lora_", True), ([LoRA(rank=2)], "lora_", False), ([], "", False)],
    ids=["the same adapters", "new adapters", "all weights"],
)
@pytest.mark.parametrize("added", [[], ["so "]])
def test_the_next_stage_starts_from_the_adapters(callbacks, trained, is_adapters, added):
    before = first_stage(added_tokens=added)
    settings = {"max_steps": 2, "output_dir": "next", "save_at_end": True}
    trainer = causal_lm("sft", PAIRS, *callbacks, **settings)
    assert_same(trainer.model, before)
    for name, weight in trainer.model.named_parameters():
        assert weight.requires_grad == (trained in name or "tokens_delta" in name)
    trainer.train()
    resumed = causal_lm("sft", PAIRS, *callbacks, **settings | {"max_steps": 3})
    resumed.train()
    export = resumed.export()
    assert (export / "adapter_config.json").exists() == is_adapters
    if is_adapters:
        assert main(["merge", str(export), "merged"]) == 0
    assert_same(Plain.from_pretrained("merged" if is_adapters else export), resumed.model)


def test_adapters_are_not_merged_into_16_bit_weights():
    first_stage()
    with pytest.raises(ConfigError, match="round the tuning away.*dtype: float32"):
        causal_lm("sft", PAIRS, LoRA(rank=2), dtype="bfloat16")
    trainer = causal_lm("sft", PAIRS, LoRA(), dtype="bfloat16")
    assert trainer.model.active_peft_config.lora_alpha == 64


def test_merge_keeps_the_tokenizer_the_stop_tokens_and_the_settings():
    def stop_also(trainer, model):
        model.generation_config.eos_token_id = [256, 258]

    options = {"added_tokens": ["so "], "model_options": {"rms_norm_eps": 0.5}}
    callbacks = [("post-create-model", stop_also), LoRA(merge=False)]
    trainer = causal_lm(make_llama("base"), PAIRS, *callbacks, max_steps=2, **options)
    trainer.train()
    assert main(["merge", str(trainer.export()), "merged"]) == 0
    merged = Plain.from_pretrained("merged")
    assert_same(merged, trainer.model)
    assert merged.generation_config.eos_token_id == [256, 258]
    assert transformers.AutoTokenizer.from_pretrained("merged")("so ").input_ids == [258]


def test_merge_refuses_what_it_cannot_do(capsys):
    first_stage()
    assert main(["merge", "base", "merged"]) == main(["merge", "sft", "base"]) == 2
    Path("base").rename("moved")
    assert main(["merge", "sft", "merged"]) == 2
    errors = capsys.readouterr().err
    assert all(each in errors for each in ("no export of adapters", "exists already", "has moved"))
    assert not Path("merged").exists()


@pytest.mark.slow
def test_check_finds_an_export_that_is_not_the_trained_model(capsys):
    Path("job.py").write_text(
        "class Rescale:\n"
        "    def post_init_callback(self, trainer):\n"
        "        trainer.model.get_base_model().model.norm.variance_epsilon = 1.0\n"
    )
    recipe = {"trainer": "causal-lm", "model": make_llama("base"), "train_file": write_rows(PAIRS)}
    recipe |= {"callbacks": ["LoRA", "job.py:Rescale"]}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert main(["check", "recipe.yaml"]) == 1
    assert "FAILED: the export, loaded afresh, gives outputs that are" in capsys.readouterr().out


@pytest.mark.parametrize("start", ["base", "sft"])
def test_a_reward_model_with_lora_is_exported_whole(start):
    first_stage()
    trainer = causal_lm(start, PREFERENCES, LoRA(), trainer="reward", max_steps=2)
    head = trainer.model.get_base_model().score
    before = head.weight.clone()
    trainer.train()
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(trainer.export())
    assert not loaded.score.weight.equal(before)
    assert_same(loaded, trainer.model)
