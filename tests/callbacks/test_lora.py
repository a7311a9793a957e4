"""What `LoRA` trains beside its adapters, and what it exports."""

from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from tiny_lm import PAIRS, causal_lm, make_llama
from torch import nn

from callback_trainer import ConfigError, LoRA, Trainer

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
def test_a_merged_export_is_a_plain_model_and_leaves_the_run_alone(lora):
    base = make_llama("base", tie_word_embeddings=True)
    if "target_modules" in lora:
        with pytest.raises(ConfigError, match="Take the head out"):
            causal_lm(base, PAIRS, LoRA(merge=True, **lora), added_tokens=["<new>"])
    trainer = causal_lm(base, PAIRS, LoRA(merge=True, **lora))
    trainer.train()
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    export = trainer.export()
    assert not Path(export, "adapter_config.json").exists()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(export)
    torch.testing.assert_close(loaded(IDS).logits, trainer.model(IDS).logits, atol=1e-5, rtol=1e-4)
    assert all(weight.equal(before[name]) for name, weight in trainer.model.state_dict().items())
