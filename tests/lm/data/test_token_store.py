"""The stored tokens, their fingerprint, and the fields that they carry."""

import datetime
import errno
import fcntl
import os
import pickle
import shutil
from pathlib import Path

import pytest
import transformers
from tiny_lm import END, PAIRS, TEMPLATE, causal_lm, write_rows

from callback_trainer.lm.data import corpus
from callback_trainer.lm.data.token_file import TokenFile, pad_batch
from callback_trainer.lm.data.tokenize import Example, RowEncoder


@pytest.fixture
def start(tiny, monkeypatch):
    """Builds a trainer, and gives its first text, that text's length, and how often it encoded."""
    counts, encode = [], RowEncoder.encode
    monkeypatch.setattr(RowEncoder, "encode", lambda *a: counts.append(1) or encode(*a))

    def start(rows, *callbacks, **settings):
        counts.clear()
        trainer = causal_lm(tiny, rows, *callbacks, output_dir="run", **settings)
        ids = trainer.train_dataloader.dataset[0]["input_ids"]
        return trainer.tokenizer.decode(ids), len(ids), len(counts)

    return start


AB = [{"text": "ab"}]


def test_a_run_tokenises_once_and_again_after_any_change(start):
    assert [start(AB), start(AB)] == [(f"ab{END}", 3, 1), (f"ab{END}", 3, 0)]
    assert start(AB, max_length=2) == ("ab", 2, 0)
    assert len(list(Path("run/tokens").glob("*.tokens"))) == 1
    assert start([{"text": "ba"}]) == (f"ba{END}", 3, 1)
    assert start(AB, added_tokens=["ab"]) == (f"ab{END}", 2, 1)
    shout = "pre-tokenize", lambda _, rows: [{"text": row["text"].upper()} for row in rows]
    assert start(AB, shout) == (f"AB{END}", 3, 1)
    chat = [{"prompt": [{"role": "user", "content": "q"}], "completion": "a"}]
    assert start(chat)[0] != start(chat, chat_template=TEMPLATE.replace("\n", ":"))[0]


def test_tokens_that_a_callback_changed_are_not_taken_for_the_rows_own(start):
    def swap(_, examples):
        for example in examples:
            example.input_ids[:2] = example.input_ids[1::-1]

    assert start(AB, ("post-tokenize", swap))[0] == start(AB, ("post-tokenize", swap))[0]
    assert start(AB)[0] == f"ab{END}"
    assert start(AB, ("post-tokenize", swap)) == (f"ba{END}", 3, 0)


def test_pairs_are_tokenised_once_also_where_a_list_of_rows_ends_within_one(tiny, monkeypatch):
    def build():
        rows = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(6)]
        return causal_lm(tiny, rows, trainer="dpo", output_dir="run").train_dataloader.dataset

    monkeypatch.setattr(corpus, "_CHUNK_CHARACTERS", 600)  # three answers
    first = build()
    monkeypatch.setattr(RowEncoder, "encode", None)
    assert build().fingerprint == first.fingerprint


@pytest.mark.parametrize("suffix", ["tokens", "json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: b"\x01" + data[1:]])
def test_a_damaged_file_is_made_again(start, suffix, damage):
    start(AB)
    (file,) = Path("run/tokens").glob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [start(AB), start(AB)] == [(f"ab{END}", 3, 1), (f"ab{END}", 3, 0)]


def test_a_lock_that_was_left_on_a_mount_without_flock_blocks_nothing(start, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    Path("run/tokens").mkdir(parents=True)
    Path("run/tokens/lock").write_text("1\nlost-node\n")
    monkeypatch.setattr(fcntl, "flock", no_flock)
    assert [start(AB)[2], start(AB)[2]] == [1, 0]


def test_training_needs_no_pread_and_leaves_only_the_tokens_in_use(tiny, start, monkeypatch):
    start(AB)
    Path("run/tokens/notes.txt").touch()
    monkeypatch.delattr(os, "pread")
    causal_lm(tiny, PAIRS, output_dir="run", max_steps=1).train()
    left = sorted(file.suffix for file in Path("run/tokens").glob("*.*"))
    assert left == [".json", ".tokens", ".txt"] and start(PAIRS)[2] == 0


def test_the_fingerprint_follows_the_sequences_and_not_their_source(tiny):
    def fingerprint(rows, **settings):
        return causal_lm(tiny, rows, **settings).train_dataloader.dataset.fingerprint

    first = fingerprint(PAIRS)
    assert first == fingerprint(write_rows(PAIRS, "b.json"), output_dir="b", max_length=99)
    assert first == fingerprint(None, given={"train_data": [row | {"id": 1} for row in PAIRS]})
    changed = [fingerprint(PAIRS[::-1]), fingerprint(PAIRS, packing=True)]
    assert len({first, *changed, fingerprint(PAIRS, max_length=25)}) == 4


def test_a_template_that_writes_the_date_gives_the_same_fingerprint_tomorrow(tiny, monkeypatch):
    def on_day(day, answer="a"):
        clock = type("Clock", (), {"now": lambda: datetime.datetime(2030, 1, day)})
        monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", clock)
        shutil.rmtree("run", ignore_errors=True)
        rows = [{"question": "q", "completion": answer}]
        settings = {"chat_template": "{{ strftime_now('%d') }}" + TEMPLATE, "output_dir": "run"}
        dataset = causal_lm(tiny, rows, **settings).train_dataloader.dataset
        return dataset.fingerprint, dataset[0]["input_ids"].tolist()

    today, tomorrow = on_day(1), on_day(2)
    assert today[1] != tomorrow[1] and today[0] == tomorrow[0] != on_day(1, "b")[0]


def test_fields_go_with_their_examples_into_batches_and_to_workers():
    long = list(range(5000))
    examples = [Example(ids, ids) for ids in ([1, 2], [], long)]
    marked = [e.with_fields({"label": n > 0, "name": str(n)}) for n, e in enumerate(examples)]
    dataset = TokenFile(marked, 5000)
    sent = pickle.dumps(dataset)
    batch = pad_batch(list(pickle.loads(sent)), padding=0, fields=["label", "name"])
    assert (batch["label"].tolist(), batch["name"]) == ([False, True], ["0", "2"])
    assert batch["input_ids"][1].tolist() == long and len(sent) < 2000
    assert dataset.fingerprint != TokenFile(examples, 5000).fingerprint
