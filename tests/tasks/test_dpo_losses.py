"""The losses of the dpo trainer against their papers' formulas, and its learning rate."""

import functools
import shutil
from pathlib import Path

import pytest
import torch
from formulas import SPLITS, THREE_STEPS, assert_resumes_exactly, assert_trains_like, token_scores
from support import ask, at_step
from tiny_lm import causal_lm, make_llama

from callback_trainer import CheckpointError, ConfigError, LoRA, build_trainer

ROWS = [
    {"prompt": "so " * (n * 7 % 30) + "?", "chosen": "yes" + "!" * n, "rejected": "no" * (6 - n)}
    for n in range(6)
]
BETA = 0.4


def dpo(model, *callbacks, **settings):
    return causal_lm(model, ROWS, *callbacks, trainer="dpo", shuffle=False, **settings)


def by_the_paper(ours, theirs, loss_type, label_smoothing=0, simpo_gamma=0.5, sft_weight=None):
    """One pair's metrics, from the log-probabilities of its two answers' tokens."""

    def logistic(x):
        plain, flipped = torch.log(1 + torch.exp(-x)), torch.log(1 + torch.exp(x))
        return (1 - label_smoothing) * plain + label_smoothing * flipped

    if loss_type in ("sigmoid", "hinge"):
        won, lost = (BETA * (a.sum() - b.sum()) for a, b in zip(ours, theirs, strict=True))
        loss = logistic(won - lost) if loss_type == "sigmoid" else (1 - won + lost).clamp(min=0)
    elif loss_type == "ipo":
        gains = [a.mean() - b.mean() for a, b in zip(ours, theirs, strict=True)]
        won, lost = (BETA * gain for gain in gains)
        loss = (gains[0] - gains[1] - 0.5 / BETA) ** 2
    elif loss_type == "simpo":
        won, lost = (BETA * a.mean() for a in ours)
        loss = logistic(won - lost - simpo_gamma)
    else:
        odds = [a.mean().exp() / (1 - a.mean().exp()) for a in ours]
        won, lost = (BETA * each.log() for each in odds)
        loss = BETA * logistic(torch.log(odds[0] / odds[1]))
    weight = (loss_type == "orpo") if sft_weight is None else sft_weight
    return {"loss": loss - weight * ours[0].mean(), "chosen_reward": won, "rejected_reward": lost}


@pytest.mark.parametrize(
    ("loss", "callbacks", "split"),
    [
        ({"loss_type": "sigmoid", "label_smoothing": 0.2}, [], SPLITS[1]),
        ({"loss_type": "sigmoid", "sft_weight": 0.7}, [LoRA()], SPLITS[0]),
        ({"loss_type": "hinge"}, [LoRA()], SPLITS[1]),
        ({"loss_type": "ipo"}, [], SPLITS[0]),
        ({"loss_type": "simpo"}, [LoRA()], SPLITS[0]),
        ({"loss_type": "simpo", "simpo_gamma": 1.2, "label_smoothing": 0.1}, [], SPLITS[1]),
        ({"loss_type": "orpo"}, [], SPLITS[1]),
        ({"loss_type": "orpo", "sft_weight": 0}, [LoRA()], SPLITS[0]),
    ],
)
def test_training_follows_the_formula(loss, callbacks, split, capsys):
    settings = THREE_STEPS | {"learning_rate": 0.01, "beta": BETA} | loss | split
    trainer = dpo(make_llama("base"), *callbacks, **settings)

    def scores(model, row):
        answers = row["chosen"], row["rejected"]
        return [token_scores(model, trainer.tokenizer, row["prompt"], text) for text in answers]

    def formula(model, reference):
        pairs = [by_the_paper(scores(model, row), scores(reference, row), **loss) for row in ROWS]
        return {name: sum(pair[name] for pair in pairs) / len(ROWS) for name in pairs[0]}

    assert_trains_like(trainer, formula)
    has_reference = loss["loss_type"] not in ("simpo", "orpo")
    assert ("Scoring the data" in capsys.readouterr().err) == (has_reference and not callbacks)


def test_a_prompt_goes_through_the_model_once_for_both_answers():
    trainer, counts = dpo(make_llama("base"), loss_type="simpo", max_steps=1), []
    embedding = trainer.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    trainer.train()
    # The prompt's last token predicts each answer's first, so it stays with both.
    assert counts == [sum(len("".join(row.values())) + 1 for row in ROWS)]


@pytest.mark.parametrize("loss_type", ["ipo", "orpo"])
def test_a_resume_is_exact(tiny, loss_type):
    settings = {"loss_type": loss_type, "batch_size": 2, "epochs": 2, "log_every": 1}
    assert_resumes_exactly(functools.partial(dpo, tiny, **settings))


@pytest.mark.parametrize(
    ("loss_type", "key"),
    [(name, "label_smoothing") for name in ("hinge", "ipo", "orpo")] + [("sigmoid", "simpo_gamma")],
)
def test_a_key_that_the_loss_lacks_is_refused(tiny, loss_type, key):
    with pytest.raises(ConfigError, match=f"{key} means nothing for `loss_type: {loss_type}`"):
        dpo(tiny, loss_type=loss_type, **{key: 0.1})


def test_a_stored_run_keeps_its_rate_and_a_new_one_has_the_default(tiny):
    def job(*callbacks, **settings):
        recipe = {"trainer": "dpo", "model": tiny, "max_steps": 3, "log_every": 1}
        recipe |= {"progress": False, "export_at_end": False, "output_dir": "run"} | settings
        return build_trainer(recipe, train_data=ROWS, callbacks=callbacks)

    def rates(trainer):
        return [record["learning_rate"] for record in trainer.train().log_history]

    job(at_step(1, ask("pause")), learning_rate=5e-5).train()
    shutil.copytree("run", "copy")
    job(at_step(2, ask("pause"))).train()
    assert rates(job()) == [5e-5] * 3
    assert rates(job(output_dir="new")) == [1e-6] * 3
    late = job(output_dir="late")
    late.load(next(Path("copy").glob("*/step-1")))
    with pytest.raises(CheckpointError, match="set `learning_rate: 5e-05`"):
        late.train()
    assert rates(job(output_dir="copy", learning_rate=1e-6)) == [5e-5, 1e-6, 1e-6]
