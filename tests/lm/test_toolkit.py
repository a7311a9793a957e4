"""The toolkit, used as the writer of a task would use it."""

import copy
import re
import sys
import types

import pytest
import torch
import transformers
from support import ROOT, ask, at_step, weights
from tiny_lm import PAIRS, causal_lm, make_llama, random_model

from callback_trainer import ConfigError, DPOTrainer, LoRA
from callback_trainer.lm import LMTrainer, ReferenceTrainer

ROWS = PAIRS[:6]


def task(cls, model, rows, *callbacks, **settings):
    defaults = {"model": model, "progress": False, "shuffle": False, "learning_rate": 1e-2}
    defaults |= {"save_at_end": False, "export_at_end": False, "log_every": 1}
    return cls(defaults | settings, train_data=rows, callbacks=callbacks)


def by_hand(model, row, temperature=1.0):
    """The log-probability of each label of one row."""
    logits = model(input_ids=row["input_ids"][None]).logits[0, :-1] / temperature
    scores = logits.log_softmax(1).gather(1, row["input_ids"][1:, None])[:, 0]
    return scores[row["labels"][1:] != -100]


def test_the_base_has_no_loss(tiny):
    with pytest.raises(ConfigError, match="LMTrainer has no loss"):
        task(LMTrainer, tiny, ROWS).train()


@pytest.mark.parametrize("kind", ["llama", "cohere"])
@pytest.mark.parametrize("lean_loss", [True, False])
@pytest.mark.parametrize("packing", [True, False])
def test_log_probabilities_by_token_of_any_model_at_a_temperature(tiny, kind, lean_loss, packing):
    trainer = task(LMTrainer, tiny, ROWS, lean_loss=lean_loss, packing=packing, max_length=40)
    (batch,), model = trainer.train_dataloader, random_model(kind)
    batch["advantages"] = torch.ones(len(batch["labels"]))
    found = trainer.log_probabilities(batch, model, per_token=True, temperature=0.7)
    counts = batch["labels"] != -100
    assert found.shape == counts.shape and not found[~counts].any()
    dataset = trainer.train_dataloader.dataset
    expected = torch.cat([by_hand(model, row, 0.7) for row in getattr(dataset, "rows", dataset)])
    if packing:  # which changes the order of the rows
        torch.testing.assert_close(found[counts].sort().values, expected.sort().values)
    else:
        torch.testing.assert_close(found[counts], expected)
    ours, theirs = (
        torch.autograd.grad(scores.square().sum(), model.parameters())
        for scores in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_columns_are_carried_into_the_batch():
    class Labelled(LMTrainer):
        row_forms = [("prompt", "completion", "label")]
        carried_columns = ("label", "source")

    class Weighted(DPOTrainer):
        carried_columns = ("strength",)

    base = make_llama("base")
    rows = [row | {"label": n == 1, "source": f"s{n}"} for n, row in enumerate(ROWS[:3])]
    (batch,) = task(Labelled, base, rows).train_dataloader
    assert batch["label"].tolist() == [False, True, False] and batch["source"] == ["s0", "s1", "s2"]
    with pytest.raises(ConfigError, match="Remove packing"):
        task(Labelled, base, rows, packing=True)
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c", "strength": n} for n in (0.5, 2.0)]
    trainer = task(Weighted, base, pairs)
    assert next(iter(trainer.train_dataloader))["strength"].tolist() == [0.5, 2.0]
    assert trainer.train().global_step == 1


def test_a_frozen_model_scores_and_is_never_saved(tiny):
    trainer = causal_lm(tiny, ROWS, shuffle=False, dtype="bfloat16")
    trainer.teacher = trainer.load_frozen(make_llama("teacher"))
    before = torch.get_rng_state()
    judge = trainer.load_frozen("teacher", "AutoModelForSequenceClassification", num_labels=3)
    assert before.equal(torch.get_rng_state())
    trainer.train()
    assert not trainer.teacher.training
    assert {(w.dtype, w.requires_grad) for w in trainer.teacher.parameters()} == {
        (torch.bfloat16, False)
    }
    assert not any(b"gate_proj" in file.read_bytes() for file in trainer.save().iterdir())
    (batch,), rows = trainer.train_dataloader, trainer.train_dataloader.dataset
    plain = transformers.AutoModelForCausalLM.from_pretrained("teacher")
    expected = torch.stack([by_hand(plain, row).sum() for row in rows]).detach()
    found = trainer.log_probabilities(batch, trainer.teacher)
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0)
    alone = torch.cat([judge(input_ids=row["input_ids"][None]).logits for row in rows]).float()
    torch.testing.assert_close(trainer.head_outputs(batch, judge), alone, atol=0.05, rtol=0)


class Anchored(ReferenceTrainer):
    reference_is_live = True

    def loss(self, batch):
        reference = self.reference_log_probabilities(batch, per_token=True)
        scores = self.log_probabilities(batch, per_token=True)
        return ((scores - reference).square() - scores).sum(1).mean()


@pytest.mark.parametrize(("callbacks", "loads"), [([], 2), ([LoRA()], 1)])
def test_a_live_reference_is_the_model_before_training(tiny, callbacks, loads, monkeypatch):
    loaded, load = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda *args, **kwargs: loaded.append(1) or load(*args, **kwargs),
    )

    def job(run, *more):
        settings = {"output_dir": run, "max_steps": 3, "added_tokens": ["so "]}
        return task(Anchored, tiny, ROWS, *callbacks, *more, **settings)

    whole = job("whole")
    untrained = copy.deepcopy(whole.model)
    whole.train()
    assert len(loaded) == loads
    job("run", at_step(1, ask("pause"))).train()
    resumed = job("run")
    resumed.train()
    assert weights(resumed).equal(weights(whole))
    sample = {"input_ids": torch.tensor([5, 258, 7]), "labels": torch.tensor([-100, 258, 7])}
    batch = resumed.create_collator()([sample])
    found = resumed.reference_log_probabilities(batch, per_token=True, temperature=2.0)
    torch.testing.assert_close(found[0, 1:], by_hand(untrained, sample, 2.0))


def test_a_frozen_copy_that_is_not_the_model_is_refused(tiny):
    trainer = task(Anchored, tiny, ROWS)
    trainer.model.transformer.ln_f.weight.data.mul_(1.1)
    with pytest.raises(ConfigError, match="differs from that before training"):
        trainer.train()


@pytest.mark.parametrize("name", ["WeightedTrainer", "Sentiment", "Selective", "Hinge"])
def test_the_manuals_tasks_learn(tiny, name, monkeypatch):
    page = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", page)
    text = (ROOT / "docs/writing-a-task.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), vars(page))
    rows = {
        "WeightedTrainer": [row | {"quality": n / 5} for n, row in enumerate(ROWS)],
        "Sentiment": [row | {"label": n % 3} for n, row in enumerate(ROWS)],
        "Selective": ROWS,
        "Hinge": [{"prompt": "a", "chosen": "b", "rejected": "c"}],
    }[name]
    settings = {"teacher": make_llama("teacher")} if name == "Selective" else {}
    history = task(getattr(page, name), tiny, rows, max_steps=8, **settings).train().log_history
    assert history[-1]["loss"] < 0.95 * history[0]["loss"]
