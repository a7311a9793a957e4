"""An export, loaded the standard way, gives the trainer's outputs."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import Regression, config, points
from tiny_lm import PAIRS, causal_lm, make_llama, make_tokenizer, random_model
from torch import nn

from callback_trainer import CheckpointError, ConfigError, LoRA, Trainer

IDS = torch.tensor([[5, 6, 7]])
Plain, Adapted = transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def tuned(base, *callbacks, **settings):
    trainer = causal_lm(base, PAIRS, *callbacks, **{"max_steps": 2} | settings)
    trainer.train()
    return trainer


def assert_same_logits(loaded, trainer):
    with torch.no_grad():
        ours, theirs = trainer.unwrapped_model.eval()(IDS).logits, loaded.eval()(IDS).logits
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4)


def test_adapters_take_running_statistics_along():
    base = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
    model, x = copy.deepcopy(base), torch.randn(3, 4)
    trainer = Regression(config(), model=model, train_data=points(), callbacks=[LoRA(rank=2)])
    trainer.train()
    export = trainer.export()
    loaded = peft.PeftModel.from_pretrained(base, export)
    torch.testing.assert_close(loaded.eval()(x), trainer.model.eval()(x))
    extra = {name for name in load_file(export / "adapter_model.safetensors") if "lora" not in name}
    assert {name.rpartition(".")[2] for name in extra} == {
        *("running_mean", "running_var", "num_batches_tracked")
    }


def unfreeze_norm(trainer, model):
    model.get_base_model().model.norm.weight.requires_grad_()


@pytest.mark.parametrize(
    "callbacks",
    [
        [LoRA(rank=2, options={"init_lora_weights": "pissa_niter_2"})],
        [LoRA(), ("post-create-model", unfreeze_norm)],
    ],
    ids=["decomposed", "unfrozen"],
)
@pytest.mark.filterwarnings("ignore:PiSSA changes the base weights")
def test_adapters_take_a_changed_base_along(callbacks):
    base = make_llama("base")
    trainer = tuned(base, *callbacks)
    export = trainer.export()
    for auto in (Adapted, Plain):
        assert_same_logits(auto.from_pretrained(export), trainer)
    fresh = causal_lm(base, PAIRS, *callbacks, seed=7)
    fresh.load_weights(export)
    assert_same_logits(fresh.model, trainer)


def test_plain_adapters_hold_nothing_else_and_find_their_base_from_anywhere(monkeypatch):
    trainer = tuned(make_llama("base"), LoRA())
    export = trainer.export().absolute()
    assert all("lora_" in name for name in load_file(export / "adapter_model.safetensors"))
    monkeypatch.chdir(export)
    assert_same_logits(Adapted.from_pretrained(export), trainer)


@pytest.mark.parametrize(
    "lora",
    [{"alpha": 64}, {"options": {"use_rslora": True, "alpha_pattern": {"v_proj": 3}}}],
    ids=["alpha", "patterns"],
)
def test_load_weights_keeps_the_scale_of_adapters(lora):
    trainer = tuned(make_llama("base"), LoRA(**lora))
    fresh = causal_lm("base", PAIRS, LoRA())
    fresh.load_weights(trainer.export())
    assert_same_logits(fresh.model, trainer)


def test_load_weights_refuses_plain_adapters_on_a_decomposed_base():
    export = tuned(make_llama("base"), LoRA(rank=2)).export()
    fresh = causal_lm("base", PAIRS, LoRA(rank=2, options={"init_lora_weights": "pissa"}))
    with pytest.raises(CheckpointError, match="lacks .*base_layer.weight"):
        fresh.load_weights(export)


def test_a_merge_into_bfloat16_is_written_in_float32():
    trainer = tuned(make_llama("base"), LoRA(merge=True), dtype="bfloat16", learning_rate=1e-6)
    merged = Plain.from_pretrained(trainer.export())
    layer = trainer.model.get_base_model().model.layers[0].mlp.up_proj
    change = merged.model.layers[0].mlp.up_proj.weight - layer.base_layer.weight
    expected = 2 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    assert merged.dtype == torch.float32
    assert (change - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("merge", [None, False, True])
def test_export_dtype_is_that_of_every_weight(merge):
    callbacks = [] if merge is None else [LoRA(merge=merge)]
    trainer = tuned(make_llama("base"), *callbacks, export_dtype="bfloat16")
    (file,) = trainer.export().glob("*.safetensors")
    assert {weight.dtype for weight in load_file(file).values()} == {torch.bfloat16}
    assert merge is False or Plain.from_pretrained(file.parent).dtype == torch.bfloat16
    assert next(trainer.model.parameters()).dtype == torch.float32


def test_settings_that_adapters_cannot_hold_make_the_export_a_merged_one(capsys):
    options = {"model_options": {"rms_norm_eps": 0.5}, "export_at_end": True, "output_dir": "run"}
    trainer = tuned(make_llama("base"), LoRA(), **options)
    assert "would not give the model's rms_norm_eps" in capsys.readouterr().err
    assert_same_logits(Plain.from_pretrained("run/exports/step-2"), trainer)


def test_a_quantised_model_that_would_need_a_merge_is_refused_before_training():
    model = Plain.from_pretrained(make_llama("base"))
    model.is_quantized, model.generation_config.eos_token_id = True, [256, 257]
    trainer = causal_lm("base", PAIRS, LoRA(), given={"model": model}, export_at_end=True)
    with pytest.raises(ConfigError, match="at which the model stops.*merge: false"):
        trainer.train()
    assert trainer.global_step == 0


def with_vision_tower(kind):
    text = random_model().config.to_diff_dict()
    text = {key: text[key] for key in text if key.startswith(("num_", "hidden_size", "vocab"))}
    text |= {"intermediate_size": 16, "head_dim": 8, "eos_token_id": 256, "pad_token_id": 256}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if kind == "qwen3_5":
        text |= {"layer_types": ["full_attention"] * 2}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 16}
    else:
        text |= {"num_local_experts": 2, "intermediate_size_mlp": 16}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vision_output_dim": 16}
        vision |= {"projector_input_dim": 16, "projector_output_dim": 16}
    settings = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(settings).save_pretrained("base")
    make_tokenizer().save_pretrained("base")
    Path("base/preprocessor_config.json").write_text('{"size": 16}')
    return "base"


@pytest.mark.parametrize(("kind", "lora"), [("qwen3_5", []), ("llama4", [LoRA(merge=True)])])
def test_the_other_parts_of_the_source_are_kept(kind, lora):
    trainer = tuned(with_vision_tower(kind), *lora)
    export = trainer.export()
    before, after = (load_file(Path(each, "model.safetensors")) for each in ("base", export))
    assert before.keys() == after.keys()
    assert all(after[name].equal(before[name]) for name in before if "vis" in name)
    assert (export / "preprocessor_config.json").read_text() == '{"size": 16}'
    for auto in (Plain, transformers.AutoModelForImageTextToText):
        assert_same_logits(auto.from_pretrained(export), trainer)


def classifier(collate_fn):
    data = [{"input_ids": [5, 6 + n], "labels": n} for n in range(2)]
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**BERT))
    settings = config(export_at_end=True, output_dir="run")
    return Trainer(settings, model=model, train_data=data, collate_fn=collate_fn)


@pytest.mark.parametrize("is_closure", [False, True])
def test_the_tokenizer_that_made_the_batches_is_exported(is_closure):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer = classifier(
        (lambda rows: tokenizer.pad(rows, return_tensors="pt")) if is_closure else collator
    )
    loaded = transformers.AutoTokenizer.from_pretrained(trainer.export())
    assert loaded("a film").input_ids == tokenizer("a film").input_ids


def test_two_tokenizers_are_refused_before_training():
    one, other = make_tokenizer(), make_tokenizer(markers=["<other>"])
    trainer = classifier(lambda rows: (one, other))
    with pytest.raises(ConfigError, match="several tokenizers"):
        trainer.train()


def test_a_generation_config_that_transformers_would_not_save_is_kept():
    base = make_llama("base")
    Path(base, "generation_config.json").write_text('{"temperature": 0.5, "eos_token_id": 3}')
    export = tuned(base).export()
    found = json.loads((export / "generation_config.json").read_text())
    assert (found["temperature"], found["eos_token_id"]) == (0.5, [3, 256])


def test_weights_that_share_memory_without_a_declared_tie_are_exported():
    def share(trainer, model):
        model.model.layers[1].mlp = model.model.layers[0].mlp

    trainer = tuned(make_llama("base"), ("post-create-model", share))
    assert_same_logits(Plain.from_pretrained(trainer.export()), trainer)


class OwnFormat(nn.Linear):
    def save_pretrained(self, path):
        torch.save(self.state_dict(), Path(path, "weights.pt"))


class Broken(nn.Linear):
    def save_pretrained(self, path, card):
        pass


def test_a_save_pretrained_of_the_models_own_is_used_or_refused_before_training():
    def make(cls):
        return Regression(config(export_at_end=True), model=cls(4, 1), train_data=points())

    trainer = make(OwnFormat)
    trainer.train()
    assert torch.load(trainer.export() / "weights.pt")["weight"].equal(trainer.model.weight)
    trainer = make(Broken)
    with pytest.raises(ConfigError, match="export .* would fail with TypeError.*card"):
        trainer.train()
    assert trainer.global_step == 0


def test_adapters_that_peft_would_misname_are_merged():
    if "laguna" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs an architecture whose adapters peft misnames")
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    base = make_llama("base", kind="laguna", shared_expert_intermediate_size=8, **sizes)
    trainer = tuned(base, LoRA())
    assert_same_logits(Plain.from_pretrained(trainer.export()), trainer)
