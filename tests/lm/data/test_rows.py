"""A row is learnt whole, or refused with its line."""

import csv
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from tiny_lm import END, PAIRS, causal_lm, make_llama, write_rows

from callback_trainer import CausalLMTrainer, ConfigError
from callback_trainer.lm.data.files.readers import read_rows
from callback_trainer.lm.data.formats import FORMS, make_row

PREFERENCES = (("prompt", "chosen", "rejected"), ("chosen", "rejected"))
LABELLED = (("prompt", "completion", "label"),)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def read(row, ignored=()):
    return make_row(row.items(), "line 1", PREFERENCES if "chosen" in row else FORMS, ignored)


S, Q, A, B = say("system", "S"), say("user", "Q"), say("assistant", "A"), say("assistant", "B")
CHAT, PLAIN = {"messages": [Q, A]}, {"prompt": "Q", "completion": "A"}
ANSWERS = {"chosen": "A", "rejected": "B"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (CHAT | {"System Prompt": "S"}, {"messages": [S, Q, A]}),
        ({"messages": [S, Q, A], "system": "S"}, {"messages": [S, Q, A]}),
        (CHAT | {"prompt": " Q\n", "question": "Q", "images": [], "label": None}, CHAT),
        ({"prompt": [Q], "completion": "A", "system": "S"}, {"prompt": [S, Q]}),
        ({"prompt": "Q", "completion": [A], "system": "S"}, {"prompt": [S, Q]}),
        ({"question": "Q", "completion": "A"}, {"prompt": [Q], "completion": "A"}),
        ({"prompt": "", "query": "Q", "completion": "A"}, {"prompt": [Q]}),
        (ANSWERS | {"system": "S", "question": "Q"}, {"prompt": [S, Q]}),
        (ANSWERS | {"instruction": "Q", "input": "I"}, {"prompt": [say("user", "Q\n\nI")]}),
        (ANSWERS | {"input": "Q"}, {"prompt": [Q]}),
        (ANSWERS | {"pair_id": "ab12", "score": "4.5"}, ANSWERS),
        (
            {"chosen": [Q, A], "rejected": [Q, B], "prompt": None, "system": "S", "question": "Q"},
            {"chosen": [S, Q, A], "rejected": [S, Q, B]},
        ),
        ({"instruction": "Q", "input": math.nan, "output": "A", "system": np.nan}, CHAT),
        ({"instruction": "", "context": "Q", "output": "A"}, CHAT),
        ({"messages": np.array([Q, A | {"tool_calls": math.nan}])}, CHAT),
        ({"text": "Q? A", "instruction": "Q", "output": "A"}, {"text": "Q? A"}),
        ({"prompt": "", "completion": "A", "id": "x"}, {"prompt": ""}),
    ],
)
def test_what_a_row_holds_is_used(row, expected):
    found = read(row)
    assert {column: found[column] for column in expected} == expected


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (PLAIN | {"system": "S"}, "system"),
        ({"messages": [S, Q, A], "system": "Other"}, "system"),
        ({"text": "A", "system": "S"}, "system"),
        (ANSWERS | {"prompt": "Q", "system": "S"}, "system"),
        (PLAIN | {"input": "The passage"}, "input"),
        (PLAIN | {"history": [["x", "y"]]}, "history"),
        (PLAIN | {"tools": [{"name": "f"}]}, "tools"),
        (CHAT | {"prompt": "Other"}, "prompt"),
        (CHAT | {"completion": "Other"}, "completion"),
        (CHAT | {"images": ["cat.png"]}, "images"),
        (CHAT | {"audio": {"path": "a.wav"}}, "audio"),
        (PLAIN | {"label": False}, "label"),
        (ANSWERS | {"prompt": "Q", "label": 0}, "label"),
        ({"prompt": "", "completion": "A", "frage": "Q"}, "frage"),
        (ANSWERS | {"task": "Q"}, "task"),
        ({"messages": [A], "task": "Q"}, "task"),
    ],
)
def test_what_would_be_lost_is_refused_unless_it_is_ignored(row, column):
    with pytest.raises(ConfigError, match=rf"line 1: .*`{column}`.*ignore_columns: \[{column}\]"):
        read(row)
    assert column in read(row, [column]).other_columns


@pytest.mark.parametrize("null", [None, math.nan])
@pytest.mark.parametrize(
    ("row", "column"), [(PLAIN, "prompt"), (ANSWERS, "prompt"), ({"output": "A"}, "instruction")]
)
def test_a_null_prompt_is_no_empty_one(row, column, null):
    with pytest.raises(ConfigError, match=f"line 1: `{column}` is null"):
        read(row | {column: null})


@pytest.mark.parametrize(
    ("flag", "weight"),
    [
        ({"training": False}, 0),
        ({"Train": "false"}, 0),
        ({"loss_mask": 0}, 0),
        ({"masked": True}, 0),
        ({"weight": 0.0}, 0),
        ({"masked": False, "train": True}, 1),
    ],
)
def test_a_turns_flag_is_followed(flag, weight):
    assert read({"messages": [Q, A | flag]})["messages"][1].get("weight", 1) == weight


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (A | {"mask": True}, "`mask`, whose meaning is unclear"),
        (A | {"train_detail": [{"begin": 0}]}, "unclear"),
        (A | {"train": True, "weight": 0}, "contradict"),
        (Q | {"train": True}, "only the assistant's"),
        (Q | {"images": ["cat.png"]}, "Remove images"),
    ],
)
def test_a_turn_that_cannot_be_followed_is_refused(turn, message):
    with pytest.raises(ConfigError, match=f"line 1: message 2 .*{message}"):
        read({"messages": [Q, turn]})


def test_a_table_holds_turns_as_json_and_labels_as_words():
    def table(*rows):
        with open("a.csv", "w", newline="") as file:
            csv.writer(file).writerows([LABELLED[0], *rows])
        return [tuple(row.values()) for row in read_rows(Path("a.csv"), LABELLED)]

    other = '[{"role": "admin"}]'
    found = table((json.dumps([Q]), json.dumps([A]), "FALSE"), ("Q", other, "1"))
    assert found == [([Q], [A], False), ("Q", other, 1)]
    with pytest.raises(ConfigError, match="line 2: .*written as JSON"):
        table((repr([Q]), "A", "1"))


def test_other_columns_are_listed_once_and_callbacks_see_ignored_ones(tiny, capsys):
    rows = [row | {"id": n, "label": n % 2} for n, row in enumerate(PAIRS)]
    keep = "pre-process-data", lambda _, rows: (row for row in rows if row["label"])
    trainer = causal_lm(tiny, rows, keep, eval_file=write_rows(rows), ignore_columns=["Label"])
    assert len(trainer.train_dataloader.dataset) == 12
    printed = capsys.readouterr().err
    assert printed.count("not tokenised") == printed.count("not tokenised: id.") == 1


@pytest.mark.parametrize("packing", [False, True])
def test_without_max_length_a_row_is_whole_or_refused(packing):
    model = make_llama("long", max_position_embeddings=2048)
    rows = [{"prompt": "Q", "completion": "A" * 1500}, {"text": "T" * 1100}, *[PLAIN] * 400]
    trainer = causal_lm(model, rows, packing=packing)
    lengths = sorted(len(example["input_ids"]) for example in trainer.train_dataloader.dataset)
    assert lengths == [*([177, 1023] if packing else [3] * 400), 1101, 1502]
    with pytest.raises(ConfigError, match="line 2: the row has 2,049 tokens.*max_length: 2048"):
        causal_lm(model, [PLAIN, {"prompt": "Q", "completion": "A" * 2047}], packing=packing)


def test_a_label_that_the_task_carries_is_used(tiny):
    class Labelled(CausalLMTrainer):
        carried_columns = ("label", "system")

    rows = [CHAT | {"label": False, "system": "Be brief."}]
    trainer = Labelled({"model": tiny}, train_data=rows)
    (batch,) = trainer.train_dataloader
    assert batch["label"].tolist() == [False]
    assert "Be brief." in trainer.tokenizer.decode(batch["input_ids"][0])


def test_the_first_row_without_an_answer_is_named(tiny, capsys):
    causal_lm(tiny, [PLAIN, {"messages": [Q]}, {"prompt": "Q", "completion": None}])
    assert re.search(r"2 dropped .*rows.jsonl, line 2\)", capsys.readouterr().err)


def test_each_text_has_its_own_sequences(tiny):
    trainer = causal_lm(tiny, [{"text": "abcde"}, {"text": "fg"}], max_length=4)
    found = [trainer.tokenizer.decode(x["input_ids"]) for x in trainer.train_dataloader.dataset]
    assert found == ["abcd", f"e{END}", f"fg{END}"]
