"""Sources that are mixed by weight, streams, and named evaluation sets."""

import itertools
from collections import Counter
from pathlib import Path

import datasets
import pytest
import torch
from support import ask, at_step, weights
from tiny_lm import END, PAIRS, causal_lm, write_rows

from callback_trainer import CausalLMConfig, CheckpointError, ConfigError, Mix
from callback_trainer.lm.data import token_stream


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(token_stream, "_BLOCK_ROWS", 5)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())


def rows_of(letter, count):
    return [{"text": f"{letter}{number}"} for number in range(count)]


def mixed(first=rows_of("a", 12), second=rows_of("b", 3)):  # noqa: B008
    return (
        {"path": write_rows(first, "a.jsonl"), "weight": 3},
        {"path": write_rows(second, "b.jsonl"), "weight": 1},
    )


def trained(model, files, *callbacks, **settings):
    """The trainer after its run, and the rows that it has trained on."""
    seen = []

    def note(trainer, batch):
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            text = trainer.tokenizer.decode(ids.flatten()[: (labels != -100).nonzero().max() + 1])
            seen.extend(text.split(END)[:-1])

    trainer = causal_lm(model, files, ("pre-step", note), *callbacks, batch_size=4, **settings)
    trainer.train()
    return trainer, seen


class Endless(torch.utils.data.IterableDataset):
    first = 0

    def __iter__(self):
        return ({"text": f"e{number}"} for number in itertools.count(self.first))


@pytest.mark.parametrize("streaming", [False, True])
def test_sources_come_as_often_as_their_weights_say(tiny, streaming):
    _, seen = trained(tiny, mixed(), streaming=streaming)
    assert all(Counter(t[0] for t in seen[n : n + 4]) == {"a": 3, "b": 1} for n in (0, 4, 8, 12))
    assert len(seen) == 16 and len(set(seen)) == 15
    _, seen = trained(tiny, mixed(), streaming=streaming, mix_until="shortest")
    assert len(seen) == len(set(seen)) and {"b0", "b1", "b2"} < set(seen) and len(seen) < 15


def test_rows_are_held_out_of_every_source_and_never_trained_on(tiny):
    trainer, seen = trained(tiny, mixed(second=rows_of("b", 12)), eval_share=0.3)
    examples = trainer.eval_dataloader.dataset
    held = {trainer.tokenizer.decode(example["input_ids"][:-1]) for example in examples}
    assert {text[0] for text in held} == {"a", "b"} and not held & set(seen)
    assert len(held | set(seen)) == 24


def test_named_sets_are_scored_each_as_if_it_were_alone(tiny):
    sets = {"sums": write_rows(PAIRS, "sums.jsonl"), "b": [write_rows(rows_of("b", 3), "b.jsonl")]}
    scores = causal_lm(tiny, PAIRS, eval_file=sets).evaluate()
    for name, files in sets.items():
        alone = causal_lm(tiny, PAIRS, eval_file=files).evaluate()
        assert scores[f"eval_{name}_loss"] == alone["eval_loss"]
        assert scores[f"eval_{name}_perplexity"] == alone["eval_perplexity"]


def test_the_settings_come_back_from_their_dump_and_from_a_command_line():
    mixed()
    files = "[{path: '*.jsonl', weight: 2}, {dataset: org/name, split: test, weight: 0.5}]"
    config = CausalLMConfig(model="m", train_file=files, eval_file="{one: a.jsonl}")
    assert config.train_file[0].path == [Path(name).absolute() for name in ("a.jsonl", "b.jsonl")]
    assert (config.train_file[1].path.split, config.train_file[1].weight) == ("test", 0.5)
    assert config.eval_file == {"one": Path("a.jsonl").absolute()}
    assert CausalLMConfig(**config.model_dump(mode="json")).model_dump() == config.model_dump()
    with pytest.raises(ValueError, match="Give every source a weight"):
        CausalLMConfig(model="m", train_file=["a.jsonl", {"path": "b.jsonl", "weight": 1}])
    with pytest.raises(ValueError, match="Weights are for"):
        CausalLMConfig(model="m", eval_file=mixed())


def test_a_stream_in_order_trains_as_the_whole_file_does(tiny):
    whole, _ = trained(tiny, PAIRS, shuffle=False)
    streamed, _ = trained(tiny, PAIRS, shuffle=False, streaming=True)
    assert torch.equal(weights(streamed), weights(whole))


def test_a_packed_stream_has_every_row_once(tiny):
    _, seen = trained(tiny, rows_of("a", 23), streaming=True, packing=True, max_length=12)
    assert sorted(seen) == sorted(row["text"] for row in rows_of("a", 23))


def streams():
    shuffled = datasets.Dataset.from_list(rows_of("d", 14)).to_iterable_dataset().shuffle(1)
    return {"given": {"train_data": Mix(Endless(), shuffled, rows_of("l", 3))}, "max_steps": 6}


PREFERENCES = [{"prompt": f"{n}?", "chosen": "yes", "rejected": f"no {n}"} for n in range(14)]
RUNS = {
    "a mix": lambda: (mixed(), {"epochs": 2}),
    "a stream": lambda: (rows_of("a", 14), {"streaming": True, "epochs": 2}),
    "a packed mix of streams": lambda: (
        mixed(rows_of("a", 40)),
        {"streaming": True, "packing": True, "max_length": 8, "max_steps": 6},
    ),
    "streams of a program": lambda: (None, streams()),
    "dpo on a mix": lambda: (
        mixed(PREFERENCES[:4], PREFERENCES[4:]),
        {"trainer": "dpo", "mix_until": "shortest", "epochs": 3},
    ),
    "dpo on a stream": lambda: (PREFERENCES, {"trainer": "dpo", "streaming": True, "epochs": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RUNS)
def test_a_resume_is_exact(tiny, kind):
    def run(folder, *callbacks):
        files, settings = RUNS[kind]()
        return trained(tiny, files, *callbacks, output_dir=folder, **settings)

    whole, expected = run("whole")
    seen = [text for step in (2, 5) for text in run("run", at_step(step, ask("pause")))[1]]
    last, rest = run("run")
    assert seen + rest == expected and torch.equal(weights(last), weights(whole))


def test_a_stream_is_tokenised_only_as_far_as_needed_and_must_repeat_its_rows(tiny):
    def run(stream, steps):
        tokenised = []
        note = ("pre-tokenize", lambda trainer, rows: tokenised.extend(row["text"] for row in rows))
        settings = {"output_dir": "run", "save_at_end": True, "given": {"train_data": stream}}
        trained(tiny, None, note, max_steps=steps, **settings)
        return {int(text[1:]) // 5 for text in tokenised}

    class Other(Endless):
        def __iter__(self):
            return (row for row in super().__iter__() if row["text"] != "e7")

    assert run(Endless(), 4) == {0, 1, 2, 3}
    with pytest.raises(CheckpointError, match="does not give the rows that it gave"):
        run(Other(), 5)
    assert run(Endless(), 5) == {0, 3, 4}


def test_a_data_set_is_streamed_by_datasets(tiny, monkeypatch):
    def load(name, subset, split, revision, streaming):
        assert streaming
        return datasets.Dataset.from_list(rows_of(split, 7)).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load)
    held_out = {"dataset": "org/name", "split": "test"}
    trainer, seen = trained(tiny, {"dataset": "org/name"}, streaming=True, eval_file=held_out)
    assert sorted(seen) == [f"train{n}" for n in range(7)]
    assert len(trainer.eval_dataloader.dataset) == 7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_share": 0.2}, "Name an eval_file"),
        ({"num_workers": 1}, "Set num_workers to 0"),
        ({"mix_until": "shortest"}, "for sources with weights"),
        ({"train_file": {"dataset": "org/name", "split": "train[:9]"}}, "no slice"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        causal_lm(tiny, PAIRS, streaming=True, **settings)


def test_a_stream_teaches_its_first_stop_tokens_and_refuses_later_ones(tiny):
    template = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    rows, settings = [*rows_of("a", 5), {"messages": turns}], {"chat_template": template}
    early = causal_lm(tiny, rows[::-1], streaming=True, **settings)
    assert early.model.generation_config.eos_token_id == [256, 257]
    with pytest.raises(ConfigError, match="line 6 .* Add 257 to eos_token_id"):
        trained(tiny, rows, streaming=True, **settings)
