"""Which rows `eval_share` holds out, and that a run which goes on keeps its examples."""

import hashlib
import random
import shutil
from pathlib import Path

import pytest
import torch
from support import ask, at_step
from tiny_lm import PAIRS, causal_lm, make_llama, write_rows

from callback_trainer import CausalLMConfig, CheckpointError, ConfigError
from callback_trainer.lm.data.formats import FORMS, make_row
from callback_trainer.lm.data.held_out import split_rows

RUN = {"output_dir": "run", "save_at_end": True}


def texts(trainer, split="train"):
    dataset = getattr(trainer, f"{split}_dataloader").dataset
    return [trainer.tokenizer.decode(example["input_ids"]) for example in dataset]


def side(numbers, split, share=0.1):
    cells = ([("text", f"row {n}"), ("id", place)] for place, n in enumerate(numbers))
    rows = (make_row(row, "", FORMS) for row in cells)
    return {int(row["text"][4:]) for row in split_rows(rows, share, "content", split)}


def test_a_row_stays_on_its_side_whatever_happens_to_the_others():
    def lot(number):
        digest = hashlib.blake2b(f"row {number}".encode(), digest_size=8)
        return int(digest.hexdigest(), 16) / 2**64

    held = side(range(2000), "eval")
    assert held == {n for n in range(2000) if lot(n) < 0.1} and 170 < len(held) < 230
    others = random.Random(0).choices(range(3000), k=3000)  # added, removed, moved and repeated
    trained, now_held = side(others, "train"), side(others, "eval")
    assert trained | now_held == set(others) and not trained & (now_held | held)
    assert now_held & set(range(2000)) <= held > side(range(2000), "eval", 0.05)


@pytest.mark.parametrize(("count", "share"), [(1000, 0.1), (1003, 0.5), (999, 0.17), (9, 0.1)])
def test_the_random_share_is_exact_and_follows_no_period(count, share):
    train, held = (list(split_rows(range(count), share, "random", s)) for s in ("train", "eval"))
    assert sorted(train + held) == list(range(count)) and len(held) == int(count * share)
    for period in (2, 5, 10) if held else ():
        assert torch.bincount(torch.tensor(held) % period).min() > len(held) / period / 3


@pytest.mark.parametrize(
    ("before", "now", "remedy"),
    [
        ({"eval_share": 0.25}, {"eval_share": 0.5}, "eval_share: 0.25"),
        ({}, {"eval_share": 0.25}, "eval_share: 0"),
        ({"eval_share": 0.5, "eval_split": "even"}, {"eval_share": 0.3}, "eval_share: 0.5"),
        ({"eval_share": 0.25}, {"eval_share": 0.25, "eval_split": "even"}, "eval_split: content"),
    ],
)
def test_going_on_never_holds_out_trained_rows(tiny, before, now, remedy):
    causal_lm(tiny, PAIRS, at_step(1, ask("pause")), **RUN, **before).train()
    with pytest.raises(CheckpointError, match=f"trained on rows .*Set `{remedy}`"):
        causal_lm(tiny, PAIRS, **RUN, **now).train()


def test_a_finished_run_whose_folders_were_moved_is_the_same_run(tiny):
    def run(home):
        files = [f"{home}/a.jsonl", f"{home}/b.jsonl"]
        settings = {"output_dir": f"{home}/run", "train_file": files, "eval_file": files}
        return causal_lm(f"{home}/model", None, **RUN | settings).train()

    shutil.copytree(tiny, "here/model")
    write_rows(PAIRS[:8], "here/a.jsonl")
    write_rows(PAIRS[8:16], "here/b.jsonl")
    steps = run("here").global_step
    Path("here").rename("there")
    assert run("there").global_step == steps


def test_appended_rows_train_once_each_and_no_trained_row_is_held_out(tiny):
    seen = []

    def note(trainer, batch):
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            seen.append(trainer.tokenizer.decode(ids[mask == 1]))

    settings = RUN | {"eval_share": 0.25, "batch_size": 4}
    causal_lm(tiny, PAIRS[:16], ("pre-step", note), at_step(2, ask("pause")), **settings).train()
    with pytest.raises(CheckpointError, match="allow_changes"):
        causal_lm(tiny, PAIRS, **settings).train()
    grown = causal_lm(tiny, PAIRS, ("pre-step", note), allow_changes=["train_data"], **settings)
    grown.train()
    every_row = [row["prompt"] + row["completion"] + "<|end|>" for row in PAIRS]
    assert texts(grown, "eval") and sorted(seen + texts(grown, "eval")) == sorted(every_row)


def test_changed_data_is_refused_under_a_split_by_position(tiny):
    causal_lm(tiny, PAIRS[:16], eval_share=0.25, eval_split="even", **RUN).train()
    with pytest.raises(ConfigError, match="`eval_split: even` holds rows out by position"):
        causal_lm(tiny, PAIRS, eval_share=0.25, allow_changes=["train_data"], **RUN)


def test_a_share_that_amounts_to_a_row_holds_one_out(tiny):
    numbers = sorted(set(range(100)) - side(range(100), "eval"))[:20]
    rows = [{"text": f"row {number}"} for number in numbers]
    trainer = causal_lm(tiny, rows, eval_share=0.1)
    (held,) = texts(trainer, "eval")
    assert len(texts(trainer)) == 19 and held not in texts(trainer)
    assert texts(causal_lm(tiny, rows[::-1], eval_share=0.1), "eval") == [held]
    with pytest.raises(ConfigError, match="Raise eval_share"):  # other rows would choose another
        causal_lm(tiny, rows, eval_share=0.1, allow_changes=["train_data"])


def test_no_rows_are_held_out_beside_eval_data(tiny):
    with pytest.raises(ConfigError, match="eval_data or eval_share, not both"):
        causal_lm(tiny, PAIRS, eval_share=0.25, given={"eval_data": PAIRS})


@pytest.mark.parametrize("method", ["even", "random"])
def test_a_run_of_format_1_or_2_keeps_its_split_length_and_joined_texts(monkeypatch, method):
    def as_stored(*arguments, **options):
        settings = dump(*arguments, **options) | {"max_length": None}
        lacking = ["join_texts", "template_may_omit", "eval_split" if method == "even" else ""]
        return {key: value for key, value in settings.items() if key not in lacking}

    model, dump = make_llama("long", max_position_embeddings=2048), CausalLMConfig.model_dump
    rows = [{"prompt": "q", "completion": "a" * 1100}, *PAIRS[:7], *[{"text": "t"}] * 8]
    settings = RUN | {"eval_share": 0.25, "batch_size": 4}
    as_then = {"eval_split": method, "max_length": 1024, "join_texts": True}
    first = causal_lm(model, rows, at_step(1, ask("pause")), **settings, **as_then)
    with monkeypatch.context() as patch:
        patch.setattr(CausalLMConfig, "model_dump", as_stored)
        first.train()
    (checkpoint,) = first.run_folder.glob("*/step-1")
    elsewhere = causal_lm(model, rows, eval_share=0.25, eval_split=method)
    with pytest.raises(CheckpointError, match="`join_texts: true`"):
        elsewhere.load(checkpoint)
    for epochs in (1, 2):
        resumed = causal_lm(model, rows, epochs=epochs, **settings)
        assert (texts(resumed), texts(resumed, "eval")) == (texts(first), texts(first, "eval"))
        resumed.train()
