"""What `LoRA` trains beside its adapters, and what it exports."""

from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from tiny_lm import PAIRS, causal_lm, make_llama, make_tokenizer, random_model
from torch import nn

from callback_trainer import ConfigError, LoRA, Trainer
from callback_trainer.cli.main import main

IDS = torch.tensor([[5, 6, 7]])
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}


def train_classifier(model, lora, **settings):
    data = [{"input_ids": torch.tensor([5, 6 + n % 2]), "labels": n % 2} for n in range(8)]
    settings = {"output_dir": "run", "progress": False, "export_at_end": True} | settings
    trainer = Trainer(settings, model=model, train_data=data, callbacks=[lora])
    trainer.train()
    return trainer


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_classifiers_new_head_is_trained_and_exported(kind, merge):
    if kind == "llama":
        make_llama("base")
    else:  # saved without the pooler that its classifier needs
        config = transformers.BertConfig(intermediate_size=8, **BERT)
        transformers.BertForMaskedLM(config).save_pretrained("base")

    def load(folder, seed):
        torch.manual_seed(seed)
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder)

    trainer = train_classifier(load("base", 1), LoRA(merge=merge), learning_rate=0.1)
    export = "run/exports/step-1"
    loaded = load(export, 2) if merge else peft.PeftModel.from_pretrained(load("base", 2), export)
    torch.testing.assert_close(loaded(IDS).logits, trainer.model.eval()(IDS).logits)
    head = "score" if kind == "llama" else "classifier"
    assert not getattr(loaded, head).weight.equal(getattr(load("base", 1), head).weight)


class RewardModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained("base")
        self.value = nn.Linear(16, 1)

    def forward(self, input_ids, labels):
        reward = self.value(self.body(input_ids).last_hidden_state[:, -1])[:, 0]
        return {"loss": (reward - labels).square().mean()}


@pytest.mark.parametrize("merge", [False, True])
def test_the_head_of_a_module_around_a_backbone_is_exported(merge):
    make_llama("base")
    trained = train_classifier(RewardModel(), LoRA(merge=merge), learning_rate=0.1).model
    loaded, export = RewardModel(), "run/exports/step-1"
    if merge:
        safetensors.torch.load_model(loaded, f"{export}/model.safetensors")
    else:
        loaded = peft.PeftModel.from_pretrained(loaded, export)
    torch.testing.assert_close(loaded(IDS, labels=1), trained(IDS, labels=1))


def test_a_run_that_began_with_a_frozen_head_goes_on_so(capsys):
    make_llama("base")

    def load():
        torch.manual_seed(0)
        return transformers.AutoModelForSequenceClassification.from_pretrained("base")

    train_classifier(load(), LoRA(options={"task_type": None, "modules_to_save": None}))
    assert train_classifier(load(), LoRA(), epochs=2).global_step == 2
    assert "stay frozen" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(("tied", "spare_rows"), [(True, 0), (False, 0), (True, 6), (False, 6)])
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # the tied twin of a weight
def test_added_tokens_are_learnt_and_the_export_stops_at_them(tied, spare_rows, merge):
    base = make_llama("base", tie_word_embeddings=tied, vocab_size=258 + spare_rows)
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<done>{% endfor %}"
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    trainer = causal_lm(
        base,
        [{"messages": turns}],
        LoRA(merge=merge),
        chat_template=template,
        added_tokens=["<done>"],
        max_steps=25,
        output_dir="run",
        export_at_end=True,
        learning_rate=0.05,
    )
    trainer.train()
    export = "run/exports/step-25"
    needs_peft = not merge and not spare_rows  # only peft's loader resizes the embedding
    auto = peft.AutoPeftModelForCausalLM if needs_peft else transformers.AutoModelForCausalLM
    model, tokenizer = (
        auto.from_pretrained(export),
        transformers.AutoTokenizer.from_pretrained(export),
    )
    prompt = tokenizer("user:a<done>assistant:b", return_tensors="pt")
    torch.testing.assert_close(
        model(**prompt).logits, trainer.model(**prompt).logits, atol=1e-4, rtol=1e-4
    )
    generation = transformers.GenerationConfig.from_pretrained(export, max_new_tokens=5)
    said = model.generate(**prompt, generation_config=generation, pad_token_id=256)
    assert tokenizer.decode(said[0]) == "user:a<done>assistant:b<done>"
    assert (model.generation_config if merge else generation).eos_token_id == [256, 258]


@pytest.mark.parametrize(
    "lora",
    [{}, {"options": {"use_dora": True}}, {"target_modules": ["q_proj", "lm_head"]}],
    ids=["plain", "dora", "on a tied head"],
)
@pytest.mark.filterwarnings("ignore:Model.*tie_word_embeddings")
@pytest.mark.parametrize("added", [[], ["so "]])
def test_a_merged_export_is_a_plain_model_and_leaves_the_run_alone(lora, added):
    base = make_llama("base", tie_word_embeddings=True)
    trainer = causal_lm(base, PAIRS, LoRA(merge=True, **lora), added_tokens=added)
    trainer.train()
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    export = trainer.export()
    assert not Path(export, "adapter_config.json").exists()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(export)
    torch.testing.assert_close(loaded(IDS).logits, trainer.model(IDS).logits, atol=1e-5, rtol=1e-4)
    assert all(weight.equal(before[name]) for name, weight in trainer.model.state_dict().items())


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"num_heads": 4, "n_groups": 1, "state_size": 4, "chunk_size": 8}
KINDS = {
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 32},
    "mamba": {"state_size": 4},
    "mamba2": MAMBA,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_default_adapter_learns_and_no_expert_is_left_out(kind):
    base = make_llama("base", kind=kind, **KINDS[kind])
    trainer = causal_lm(base, PAIRS, LoRA(rank=2), max_steps=2)
    trainer.train()
    weights = dict(trainer.model.named_parameters())
    assert all(weight.any() for name, weight in weights.items() if "lora_B" in name)
    assert any("experts.lora_B" in name for name in weights) == ("mamba" not in kind)
    logits = trainer.model.eval()(IDS).logits
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(trainer.export("adapters"))
    torch.testing.assert_close(loaded(IDS).logits, logits)
    assert main(["merge", "adapters", "merged"]) == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(IDS).logits, logits, atol=1e-4, rtol=1e-4)


def test_settings_that_experts_cannot_have_are_refused_with_the_targets_to_give():
    base = make_llama("base", kind="granitemoe", **EXPERTS)
    with pytest.raises(ConfigError, match="dropout.*target_modules.*'q_proj'"):
        causal_lm(base, PAIRS, LoRA(dropout=0.1))


class Sequences(Trainer):
    def loss(self, batch):
        return (self.model(batch) - batch.flip(1)).square().mean()


def encoder(lora):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    settings = {"output_dir": "run", "progress": False, "epochs": 5, "learning_rate": 0.05}
    data = torch.randn(8, 4, 8, generator=torch.Generator().manual_seed(0))
    model = nn.TransformerEncoder(layer, 2)
    return Sequences(settings, model=model, train_data=data, callbacks=[lora]), data


def test_torchs_encoder_uses_its_adapters_in_evaluation():
    trainer, data = encoder(LoRA(rank=2))
    trainer.train()
    assert all(w.any() for name, w in trainer.model.named_parameters() if "lora_B" in name)
    expected = trainer.model.train()(data).detach()
    with torch.no_grad():
        torch.testing.assert_close(trainer.model.eval()(data), expected)


@pytest.mark.parametrize("target", ["self_attn", "out_proj"])
def test_an_adapter_on_torchs_attention_is_refused(target):
    with pytest.raises(ConfigError, match="cannot adapt layers.0.self_attn"):
        encoder(LoRA(target_modules=[target]))


@pytest.mark.parametrize("trained", [False, True])
def test_a_reserved_end_token_is_learnt_if_its_rows_never_were(trained):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|done|>{% endfor %}"
    model = random_model(vocab_size=260)
    for layer in () if trained else (model.get_input_embeddings(), model.lm_head):
        layer.weight.data[257:] = layer.weight.data[257].clone()
    model.save_pretrained("base")
    make_tokenizer(template, ["<|a|>", "<|b|>", "<|done|>"]).save_pretrained("base")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    trainer = causal_lm("base", [{"messages": turns}], LoRA(), max_steps=30, learning_rate=0.05)
    rows = trainer.model.active_peft_config.trainable_token_indices
    assert rows == (None if trained else {"model.embed_tokens": [259], "lm_head": [259]})
    if not trained:
        trainer.train()
        # Adapters could not say where to stop, so the export is of the whole model.
        loaded = transformers.AutoModelForCausalLM.from_pretrained(trainer.export())
        prompt = trainer.tokenizer("user:a<|done|>assistant:b", return_tensors="pt")
        assert loaded(**prompt).logits[0, -1].softmax(0)[259] > 0.5
        said = loaded.generate(**prompt, max_new_tokens=5)
        assert trainer.tokenizer.decode(said[0]).endswith("assistant:b<|done|>")
