"""The kto trainer, against the formula and a plain loop."""

import functools
from pathlib import Path

import pytest
import torch
from formulas import SPLITS, THREE_STEPS, assert_resumes_exactly, assert_trains_like, token_scores
from support import ROOT
from tiny_lm import END, causal_lm, make_llama, make_model

from callback_trainer import ConfigError, LoRA, build_trainer

ROWS = [
    {"prompt": "so " * (n * 7 % 30) + "?", "completion": "yes" + "!" * n, "label": n % 3 != 1}
    for n in range(6)
]


def kto(model, rows, *callbacks, **settings):
    return causal_lm(model, rows, *callbacks, trainer="kto", **settings)


@pytest.mark.parametrize(
    ("callbacks", "settings"),
    [
        ([], {"lean_loss": False}),
        ([], {"batch_size": 1, "gradient_accumulation_steps": 6}),
        ([], SPLITS[1]),
        ([], {"streaming": True}),
        ([LoRA()], SPLITS[0] | {"activation_checkpointing": True}),
    ],
)
def test_training_follows_the_formula_however_the_rows_are_split(callbacks, settings):
    weights = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.8}
    trainer = kto(make_model("base", 0.3), ROWS, *callbacks, **THREE_STEPS | weights | settings)
    estimates, labels = [0.0], torch.tensor([row["label"] for row in ROWS])

    def formula(model, reference):
        def gain(asked, answered):
            texts = trainer.tokenizer, asked["prompt"], answered["completion"]
            return token_scores(model, *texts).sum() - token_scores(reference, *texts).sum()

        kl, gains = estimates[-1], torch.stack([gain(row, row) for row in ROWS])
        estimates.append(max(0, sum(map(gain, ROWS, ROWS[1:] + ROWS[:1])).item() / len(ROWS)))
        good = 1.5 - 1.5 / (1 + torch.exp(-0.3 * (gains[labels] - kl)))
        bad = 0.8 - 0.8 / (1 + torch.exp(-0.3 * (kl - gains[~labels])))
        return {
            "loss": (good.sum() + bad.sum()) / len(ROWS),
            "kl": kl,
            "desirable_reward": 0.3 * gains[labels].mean(),
            "undesirable_reward": 0.3 * gains[~labels].mean(),
        }

    assert assert_trains_like(trainer, formula)[-1]["kl"] > 1e-3


@pytest.mark.parametrize("callbacks", [[], [LoRA()]])
def test_a_resume_is_exact_and_evaluations_change_nothing(tiny, callbacks):
    job = functools.partial(kto, tiny, ROWS, *callbacks, batch_size=4, epochs=3, log_every=1)
    history = assert_resumes_exactly(job).state.log_history
    assert history[2]["kl"] > 0
    evaluated = job(given={"eval_data": ROWS[:3]}, eval_every=1).train().log_history
    assert [r["loss"] for r in evaluated if "loss" in r] == [r["loss"] for r in history]


def test_a_mismatched_answer_is_to_another_prompt_and_is_cut_to_max_length(tiny):
    cells = [("a", "b", 1), ("a", "c", 0), ("x", "", 1), ("ddd", "e", 1), ("f", "gggg", 0)]
    rows = [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in cells]
    trainer = kto(tiny, rows, max_length=6, shuffle=False)
    (batch,) = trainer.train_dataloader
    mismatched = zip(batch["input_ids"][:, 1], batch["attention_mask"][:, 1], strict=True)
    texts = [trainer.tokenizer.decode(ids[mask == 1]) for ids, mask in mismatched]
    assert texts == [f"ae{END}", f"ae{END}", "dddggg", f"fb{END}"]
    assert batch["label"].tolist() == [True, False, True, False]


def test_labels_are_read_from_a_table_and_others_are_refused(tiny):
    Path("rows.csv").write_text("prompt,completion,label\na,b,False\nc,d,true\ne,f,0\n")
    (batch,) = kto(tiny, "rows.csv", shuffle=False).train_dataloader
    assert batch["label"].tolist() == [False, True, False]
    for label in (-1, 0.5, "good"):
        with pytest.raises(ConfigError, match=f"line 2: `label` is {label!r}"):
            kto(tiny, [ROWS[0], ROWS[1] | {"label": label}])
    with pytest.raises(ConfigError, match="Remove packing"):
        kto(tiny, ROWS, packing=True)


def test_predictions_are_each_rows_log_probability(tiny):
    trainer = kto(tiny, ROWS, batch_size=4)
    score = functools.partial(token_scores, trainer.model, trainer.tokenizer)
    expected = [score(row["prompt"], row["completion"]).sum().item() for row in ROWS]
    assert trainer.predict(ROWS).tolist() == pytest.approx(expected, rel=1e-5)


def test_the_example_on_a_tiny_model():
    overrides = [f"model={make_llama('base')}", "output_dir=run", "learning_rate=1e-2"]
    last = build_trainer(ROOT / "examples/kto.yaml", overrides).train().log_history[-1]
    assert last["eval_loss"] < 0.5
    assert last["eval_desirable_reward"] > last["eval_undesirable_reward"]
