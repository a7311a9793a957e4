"""The forms and sources of rows, and `preview`."""

import gzip
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import transformers
from tiny_lm import END, PAIRS, causal_lm, make_tokenizer, write_rows
from torch.utils.data import ConcatDataset, Subset

from callback_trainer import (
    CausalLMConfig,
    CausalLMTrainer,
    ConfigError,
    build_trainer,
)
from callback_trainer.cli.main import main
from callback_trainer.lm.data.files.readers import read_rows

datasets.disable_progress_bars()


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def texts(trainer, split="train"):
    dataset = getattr(trainer, f"{split}_dataloader").dataset
    return [trainer.tokenizer.decode(example["input_ids"]) for example in dataset]


def call(**arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


ALPACA = {"instruction": "Add.", "input": "1, 2", "output": 3, "system": "S"}
WITH_A_CALL = [say("user", "q"), say("assistant", "", tool_calls=[call(n=1)]), say("tool", "9")]


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        (ALPACA, [say("system", "S"), say("user", "Add.\n\n1, 2"), say("assistant", "3")]),
        (
            {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
            [say("user", "a"), say("assistant", "b"), say("user", "c"), say("assistant", "d")],
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "q"},
                    {"from": "function_call", "value": '{"name": "f", "arguments": {"n": 1}}'},
                    {"from": "observation", "value": "9"},
                ]
            },
            WITH_A_CALL,
        ),
        (
            {
                "messages": [
                    say("user", [{"type": "text", "text": "q"}]),
                    say("assistant", None, function_call={"name": "f", "arguments": '{"n": 1}'}),
                    say("function", 9),
                ]
            },
            WITH_A_CALL,
        ),
    ],
)
def test_other_forms_become_messages(row, turns):
    (found,) = read_rows(Path(write_rows([row])))
    assert found["messages"] == turns


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [say("user", [{"type": "image_url"}])]}, "Remove images"),
        ({"messages": [say("assistant", "a", weight=0.5)]}, "Use 0 or 1"),
        (
            {"messages": [say("assistant", "", tool_calls=[{"name": "f", "arguments": "{"}])]},
            "of f",
        ),
        ({"input_ids": [1, 999]}, "no token 999"),
        ({"input_ids": [1, 2], "labels": [2]}, "as long as"),
    ],
)
def test_a_bad_row_of_these_forms_is_located(tiny, row, message):
    with pytest.raises(ConfigError, match=f"line 2: .*{message}"):
        causal_lm(tiny, [PAIRS[0], row])


def test_alpaca_without_a_chat_template_has_its_usual_headings(tiny):
    forget = "post-create-tokenizer", lambda _, tokenizer: setattr(tokenizer, "chat_template", None)
    trainer = causal_lm(tiny, [ALPACA], forget)
    assert texts(trainer) == [f"S\n\n### Instruction:\nAdd.\n\n1, 2\n\n### Response:\n3{END}"]
    assert not trainer.uses_chat


def test_ready_tokens_keep_their_labels_and_lose_their_padding(tiny):
    rows = [
        {"input_ids": [1, 2, 3]},
        {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]},
        {
            "input_ids": [0, 1, 2, 3],
            "attention_mask": [0, 1, 1, 1],
            "completion_mask": [0, 0, 1, 1],
        },
    ]
    dataset = causal_lm(tiny, rows).train_dataloader.dataset
    assert [example["input_ids"].tolist() for example in dataset] == [[1, 2, 3]] * 3
    assert [x["labels"].tolist() for x in dataset] == [[1, 2, 3], [-100, -100, 3], [-100, 2, 3]]


CALLS = [
    {"messages": [say("user", "q"), say("assistant", "", tool_calls=[call(**arguments)])]}
    for arguments in ({"kilos": 2.5}, {"name": "1.50"})
]
WITH_CALLS = (
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.arguments | tojson }}{% endfor %}<|end|>{% endfor %}"
)


def source_of(kind):
    shards = [write_rows([row], f"part-{number}.jsonl") for number, row in enumerate(CALLS)]
    dataset = datasets.Dataset.from_list(CALLS)
    if kind == "gz":
        Path("a.jsonl.gz").write_bytes(gzip.compress(Path(write_rows(CALLS)).read_bytes()))
    elif kind == "parquet":
        datasets.Dataset.from_list(CALLS, on_mixed_types="use_json").to_parquet("a.parquet")
    elif kind == "saved":
        dataset.save_to_disk("saved")
    elif kind == "split":
        datasets.DatasetDict(train=dataset.take(1), more=dataset).save_to_disk("saved")
    elif kind == "repository":  # laid out as one on the Hub is
        dataset.to_parquet("repository/data/test-00000-of-00001.parquet")
    return {
        "list": tuple(shards),
        "glob": "part-*.jsonl",
        "gz": "a.jsonl.gz",
        "parquet": "a.parquet",
        "saved": "saved",
        "split": {"dataset": "saved", "split": "more"},
        "repository": {"dataset": "repository", "split": "test"},
    }[kind]


@pytest.mark.parametrize("kind", ["list", "glob", "gz", "parquet", "saved", "split", "repository"])
def test_every_source_gives_the_same_tokens_also_from_its_stored_recipe(tiny, kind, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    trainer = causal_lm(tiny, source_of(kind), chat_template=WITH_CALLS)
    expected = [f'q{END}{{"kilos": 2.5}}{END}', f'q{END}{{"name": "1.50"}}{END}']
    trainer.dump_config("again.yaml")
    assert texts(trainer) == texts(build_trainer("again.yaml")) == expected


def test_sources_on_the_command_line_and_their_mistakes(tiny):
    source_of("split")
    recipe = {"trainer": "causal-lm", "model": tiny, "chat_template": WITH_CALLS}
    for text in ("*-?.jsonl", "[part-0.jsonl, part-1.jsonl]", "{dataset: saved, split: more}"):
        assert len(texts(build_trainer(recipe, [f"train_file={text}"]))) == 2
    Path("cut.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n' * 99)[:-9])
    for settings, message in [
        (["train_file=*.csv"], r"No file matches \*.csv"),
        (["train_file=cut.jsonl.gz"], "Cannot read .*cut.jsonl.gz"),
        (["train_file=owner/name"], "dataset: NAME"),
        (["train_file=saved", "eval_file=saved"], "has the splits train, more. Choose one"),
        ([], "There is no data"),
    ]:
        with pytest.raises(ConfigError, match=message):
            build_trainer(recipe, settings)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


CONTAINERS = {
    "list": list,
    "datasets": datasets.Dataset.from_list,
    "stream of datasets": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "concatenation": lambda rows: ConcatDataset([datasets.Dataset.from_list(rows[:2]), rows[2:]]),
    "subset": lambda rows: Subset(datasets.Dataset.from_list(rows * 2), range(len(rows))),
    "stream of torch": Stream,
    "data frame": pd.DataFrame,
    "datasets as frames": lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_every_container_keeps_the_arguments_of_calls(tiny, kind):
    given = {"train_data": CONTAINERS[kind](CALLS)}
    trainer = causal_lm(tiny, None, chat_template=WITH_CALLS, shuffle=False, given=given)
    assert texts(trainer) == [f'q{END}{{"kilos": 2.5}}{END}', f'q{END}{{"name": "1.50"}}{END}']


def test_a_stream_of_ready_examples_is_left_as_it_is_and_loses_none(tiny):
    stream = Stream(iter([{"input_ids": [n, n]} for n in range(3)]))
    trainer = causal_lm(tiny, None, given={"train_data": stream}, max_steps=1)
    assert next(iter(trainer.train_dataloader))["input_ids"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_other_keys_of_ready_examples_stay_out_of_the_batch(tiny):
    examples = Subset([{"input_ids": [1, 2], "token_type_ids": [0, 0], "id": 7}], [0])
    (batch,) = causal_lm(tiny, None, given={"train_data": examples}).train_dataloader
    assert batch.keys() == {"input_ids", "attention_mask", "labels"}


def test_rows_that_can_be_read_only_once_are_refused(tiny):
    with pytest.raises(ConfigError, match="no `input_ids`.*read twice"):
        causal_lm(tiny, None, given={"train_data": Stream(r for r in PAIRS)}, max_steps=1).train()


def test_a_folder_gives_the_text_of_its_files_and_passes_over_none(tiny, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    Path("data").mkdir()
    Path("data/README.md").write_text("About these files.")
    Path("data/train.csv").write_text("prompt;completion\na;00731\nb;2.50\nc;None\n")
    Path("data/test.csv").write_text("prompt,completion\nd,1e3\n")
    trainer = causal_lm(tiny, "data", eval_file={"dataset": "data", "split": "test"})
    assert texts(trainer) == [f"a00731{END}", f"b2.50{END}", f"cNone{END}"]
    assert texts(trainer, "eval") == [f"d1e3{END}"]
    write_rows(PAIRS, "data/more.jsonl")
    with pytest.raises(ConfigError, match="more.jsonl belongs to none of the splits"):
        causal_lm(tiny, "data")


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_rows_can_be_passed_in_with_no_file(tiny, container):
    from_file = causal_lm(tiny, PAIRS, eval_share=0.25)
    passed = causal_lm(
        tiny, None, eval_share=0.25, streaming=False, given={"train_data": container(PAIRS)}
    )
    assert (texts(passed), texts(passed, "eval")) == (texts(from_file), texts(from_file, "eval"))
    beside = causal_lm(tiny, PAIRS, given={"eval_data": container(PAIRS[:1])})
    assert texts(beside, "eval") == [f"0+0=0{END}"]


def test_data_with_a_collator_of_its_own_is_left_as_it_is(tiny):
    trainer = causal_lm(tiny, PAIRS, given={"train_data": PAIRS, "collate_fn": list}, shuffle=False)
    assert next(iter(trainer.train_dataloader)) == PAIRS[:8]


def test_dtype_options_and_a_template_file_reach_the_model(tiny):
    Path("chat.jinja").write_text(WITH_CALLS, encoding="utf-8-sig")
    options = {"attn_implementation": "eager"}
    trainer = causal_lm(
        tiny, CALLS, dtype="bf16", model_options=options, chat_template="chat.jinja"
    )
    assert trainer.model.dtype == torch.bfloat16
    assert trainer.model.config._attn_implementation == "eager"
    assert transformers.AutoTokenizer.from_pretrained(trainer.export()).chat_template == WITH_CALLS
    make_tokenizer(WITH_CALLS).save_pretrained("other")
    assert causal_lm(tiny, CALLS, chat_template="other").tokenizer.chat_template == WITH_CALLS
    for settings, message in [
        ({"model_options": {"colour": 1}}, "colour.*Check model_options"),
        ({"chat_template": "./missing.jinja"}, "is not a file"),
        ({"dtype": "bf16", "given": {"model": trainer.model}}, "a model was passed in"),
    ]:
        with pytest.raises(ConfigError, match=message):
            causal_lm(tiny, PAIRS, **settings)


class OwnDefault(CausalLMConfig):
    packing: bool = True


def test_a_subclass_can_change_a_default(tiny):
    class Theirs(CausalLMTrainer):
        config: OwnDefault

    assert len(texts(Theirs({"model": tiny, "train_file": write_rows(PAIRS)}))) == 2


def test_preview_marks_what_is_learnt_and_loads_no_weights(tiny, capsys, monkeypatch):
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    rows = [{"messages": [say("user", "é\x1b"), say("assistant", "ü")], "id": 7}, *[PAIRS[0]] * 2]
    recipe = {"trainer": "causal-lm", "model": tiny, "train_file": write_rows(rows)}
    Path("recipe.json").write_text(json.dumps(recipe | {"output_dir": "run"}))
    assert main(["preview", "recipe.json", "--examples", "1"]) == 0
    assert capsys.readouterr().out == (
        "What is learnt stands between [[ and ]].\n\n--- example 1: 26 tokens, 3 learnt\n"
        f"<|turn|>user\né\\x1b{END}\n<|turn|>assistant\n[[ü{END}]]\n\n\n"
        "train: 3 sequences of 6 to 26 tokens (median 6); 7 of 38 are learnt\n"
        "Columns that are not tokenised: id\n"
    )
    assert not Path("run").exists()
    assert main(["preview", "recipe.json", "trainer=demo"]) == 2
