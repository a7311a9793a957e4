"""The reward trainer, against the formula and against its export as transformers loads it."""

import copy

import pytest
import torch
import transformers
from support import ROOT, ask, at_step, weights
from tiny_lm import END, causal_lm, make_llama, make_model, make_tokenizer, random_model

from callback_trainer import ConfigError, LoRA, build_trainer

ROWS = [
    {"prompt": "so " * (n * 17 % 50) + "?", "chosen": "yes" + "!" * n, "rejected": "no" * (6 - n)}
    for n in range(6)
]


def reward(model, *callbacks, **settings):
    return causal_lm(model, ROWS, *callbacks, trainer="reward", shuffle=False, **settings)


def texts():
    return [row["prompt"] + row[side] + END for row in ROWS for side in ("chosen", "rejected")]


def last_token_scores(model, tokenizer):
    """Each text goes through the model alone, and the head is applied to its last token."""
    outputs = []
    with model.score.register_forward_hook(lambda *call: outputs.append(call[2][0, -1, 0])):
        for ids in tokenizer(texts()).input_ids:
            model(input_ids=torch.tensor([ids]))
    return torch.stack(outputs).view(-1, 2)


@pytest.mark.parametrize(
    ("callbacks", "settings"),
    [
        ([], {}),
        ([], {"lean_loss": False}),
        ([], {"batch_size": 4, "gradient_accumulation_steps": 2}),
        ([], {"micro_batch_size": 4}),
        ([], {"activation_checkpointing": True}),
        ([LoRA()], {"activation_checkpointing": True}),
    ],
)
def test_training_follows_the_formula(callbacks, settings):
    settings = {"optimizer": "sgd", "learning_rate": 0.1, "max_steps": 3, "log_every": 1} | settings
    trainer = reward(make_model("base", dropout=0.3), *callbacks, **settings)
    model = copy.deepcopy(trainer.model).eval()
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        chosen, rejected = last_token_scores(model, trainer.tokenizer).T
        loss = torch.log(1 + torch.exp(rejected - chosen)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected += [loss, (chosen - rejected).mean(), (chosen > rejected).float().mean()]
    calls = []
    first_layer = next(m for name, m in trainer.model.named_modules() if name.endswith("0.ln_1"))
    first_layer.register_forward_pre_hook(lambda *_: calls.append("layer"))
    trainer.model.register_forward_pre_hook(lambda *_: calls.append("model"))
    history = trainer.train().log_history
    found = [record[name] for record in history for name in ("loss", "margin", "preferred")]
    assert found == pytest.approx([value.item() for value in expected], abs=1e-5)
    for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    repeats = calls.count("layer") / calls.count("model")
    assert repeats == (2 if "activation_checkpointing" in settings else 1)


@pytest.mark.parametrize("markers", [("<|turn|>",), ()], ids=["spare token", "only an end token"])
@pytest.mark.parametrize(
    ("callbacks", "dtype"), [([], "float32"), ([LoRA()], "float32"), ([LoRA()], "bfloat16")]
)
def test_the_export_gives_the_trainers_scores(callbacks, dtype, markers):
    random_model(vocab_size=257 + len(markers)).save_pretrained("base")
    make_tokenizer(markers=markers).save_pretrained("base")
    trainer = reward("base", *callbacks, dtype=dtype, max_steps=4)
    trainer.train()
    assert str(trainer.model.get_input_embeddings().weight.dtype) == f"torch.{dtype}"
    export, scores = trainer.export(), trainer.predict(ROWS)
    assert (scores[:, 0] > scores[:, 1]).all()
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    together = loaded(**tokenizer(texts(), padding=True, return_tensors="pt")).logits.view(-1, 2)
    tolerance = 1e-4 if dtype == "float32" else 0.1
    for found in (together, last_token_scores(loaded, tokenizer)):
        torch.testing.assert_close(found.float(), scores, atol=tolerance, rtol=0)


@pytest.mark.parametrize("callbacks", [[], [LoRA()]])
def test_a_resumed_run_ends_with_the_same_bits(callbacks):
    base, settings = make_llama("base"), {"batch_size": 2, "epochs": 2}
    whole = reward(base, *callbacks, output_dir="whole", **settings)
    whole.train()
    reward(base, *callbacks, at_step(2, ask("pause")), output_dir="run", **settings).train()
    resumed = reward(base, *callbacks, output_dir="run", **settings)
    resumed.train()
    assert weights(resumed).equal(weights(whole))


def test_a_model_with_another_head_is_refused(tiny):
    with pytest.raises(ConfigError, match="num_labels=1"):
        reward(tiny, given={"model": random_model()})
    with pytest.raises(ConfigError, match="for each token"):
        reward(tiny, given={"model": random_model(num_labels=1)}).train()


def test_the_example_on_a_tiny_model(tiny):
    overrides = [f"model={tiny}", "output_dir=run", "learning_rate=1e-2", "epochs=4"]
    history = build_trainer(ROOT / "examples/reward.yaml", overrides).train().log_history
    assert history[-1]["loss"] < history[0]["loss"] and "eval_preferred" in history[-1]
