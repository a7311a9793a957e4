"""The causal-lm trainer, on a tiny random model."""

import math
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
import transformers
from support import ROOT, ask, at_step, weights
from tiny_lm import END, PAIRS, causal_lm, write_rows
from torch.utils.data import DataLoader

from callback_trainer import ConfigError, GenerateSamples, LoRA, Trainer, build_trainer
from callback_trainer.lm.loss.unpadding import group_by_length


def texts(trainer):
    """For each sequence, all of it and the part that counts."""
    decode = trainer.tokenizer.decode
    return [
        (decode(x["input_ids"]), decode(x["labels"][x["labels"] >= 0]))
        for x in trainer.train_dataloader.dataset
    ]


def test_texts_can_be_joined_into_full_sequences(tiny):
    rows = [{"text": "abcde"}, {"text": "fg"}, {"text": "h"}]
    trainer = causal_lm(tiny, rows, max_length=4, join_texts=True)
    assert [whole for whole, _ in texts(trainer)] == ["abcd", f"e{END}fg", f"{END}h{END}"]


def test_only_the_completion_and_its_end_count_also_where_the_end_is_padding(tiny):
    trainer = causal_lm(
        tiny,
        [{"prompt": "Q:", "completion": " yes"}, {"prompt": "Q", "completion": "a"}],
        shuffle=False,
    )
    assert texts(trainer)[0] == (f"Q: yes{END}", f" yes{END}")
    (batch,) = trainer.train_dataloader
    assert batch["input_ids"][1, 2:].tolist() == [256] * 5
    assert batch["labels"][1, 2:].tolist() == [256] + [-100] * 4
    assert trainer.batch_weight(batch) == 7


CHAT = [
    ("system", "Be brief."),
    ("user", "assistant"),
    ("assistant", "a"),
    ("user", "a"),
    ("assistant", "b c"),
]
MESSAGES = [{"messages": [{"role": role, "content": content} for role, content in CHAT]}]


@pytest.mark.parametrize(
    ("template", "counted"),
    [
        (None, f"a{END}b c{END}"),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }} <|end|>{% endfor %}",
            f"a {END}b c {END}",
        ),
        ("{% for m in messages %}\n{{ m.role }}: {{ m.content }}{% endfor %}", f"ab c{END}"),
    ],
)
def test_only_the_assistants_turns_count(tiny, template, counted):
    def change(trainer, tokenizer):
        tokenizer.chat_template = template or tokenizer.chat_template

    trainer = causal_lm(tiny, MESSAGES, ("post-create-tokenizer", change))
    assert texts(trainer)[0][1] == counted
    ids, labels = trainer.train_dataloader.dataset[0].values()
    first = int((labels >= 0).nonzero()[0])
    assert trainer.tokenizer.decode(ids[:first]).endswith(("assistant\n", "assistant: "))


def test_truncated_and_empty_examples_are_counted_aloud(tiny, capsys):
    rows = [("a", "b"), ("a", "b" * 9), ("a" * 9, "b"), ("a", " "), ("a", "")]
    trainer = causal_lm(tiny, [{"prompt": p, "completion": c} for p, c in rows], max_length=6)
    assert len(trainer.train_dataloader.dataset) == 2
    assert (
        "5 rows, of which 1 cut to max_length (6), and 1 dropped because the prompt alone "
        "fills max_length, and 2 dropped" in capsys.readouterr().err
    )


def test_data_stages_have_events(tiny):
    callbacks = [
        ("pre-process-data", lambda trainer, rows: (row for row in rows if row["text"] != "no")),
        ("pre-tokenize", lambda trainer, rows: [{"text": row["text"].upper()} for row in rows]),
        (
            "post-create-tokenizer",
            lambda trainer, tokenizer: tokenizer.add_tokens(["NEW"]) and None,
        ),
    ]
    trainer = causal_lm(tiny, [{"text": "no"}, {"text": "new"}], *callbacks)
    assert texts(trainer)[0][0] == f"NEW{END}"
    assert trainer.train().global_step == 1


def test_a_bad_row_is_reported_before_the_model_loads(tiny, monkeypatch):
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    with pytest.raises(ConfigError, match="bad.jsonl, line 2"):
        causal_lm(tiny, PAIRS, eval_file=write_rows([PAIRS[0], {"promt": "a"}], "bad.jsonl"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 999}, "256 tokens at most"),
        ({"eval_share": 0.01}, "Raise eval_share"),
        ({"eval_share": 0.1, "eval_file": "rows.jsonl"}, "not both"),
        ({"train_file": "missing.csv"}, "Cannot read .*missing.csv"),
        ({"model": "."}, "Cannot load the model"),
    ],
)
def test_bad_settings(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        causal_lm(settings.pop("model", tiny), PAIRS, **settings)


def test_a_missing_extra_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match="'hf' extra"):
        causal_lm(tiny, PAIRS)


def test_a_share_is_held_out_and_the_log_has_tokens_and_perplexity(tiny):
    trainer = causal_lm(tiny, PAIRS, eval_share=0.25, eval_split="random", batch_size=5)
    held_out = trainer.eval_dataloader.dataset
    assert (len(trainer.train_dataloader.dataset), len(held_out)) == (18, 6)
    (record,) = trainer.train().log_history
    model = trainer.model.eval()
    sums = [
        model(x["input_ids"][None], labels=x["labels"][None]).loss.item() * (x["labels"] >= 0).sum()
        for x in held_out
    ]
    assert record["eval_loss"] == pytest.approx(
        sum(sums) / sum((x["labels"] >= 0).sum() for x in held_out)
    )
    assert (record["perplexity"], record["eval_perplexity"]) == (
        math.exp(record["loss"]),
        math.exp(record["eval_loss"]),
    )
    tokens = trainer.train_dataloader.dataset.counts["tokens"]
    assert record["tokens_per_second"] / record["samples_per_second"] == pytest.approx(tokens / 18)


def test_each_set_has_its_perplexity(tiny):
    scores = causal_lm(tiny, PAIRS).evaluate({"few": PAIRS[:2], "more": PAIRS[2:]})
    for name in ("few", "more"):
        assert scores[f"eval_{name}_perplexity"] == math.exp(scores[f"eval_{name}_loss"])


LONG_AND_SHORT = [
    {"prompt": "q" * (n * 37 % 190), "completion": "a" * (1 + n % 9)} for n in range(1, 17)
]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation_checkpointing": True},
        {"batch_size": 2, "gradient_accumulation_steps": 4},
        {"num_workers": 1},
    ],
)
def test_lean_loss_checkpointing_and_accumulation_keep_the_models_own_result(tiny, settings):
    plain, trainer = (
        causal_lm(tiny, LONG_AND_SHORT, optimizer="sgd", **s)
        for s in ({"lean_loss": False}, settings)
    )
    passes, block = [], trainer.model.transformer.h[0]
    trainer.model.register_forward_pre_hook(lambda *_: passes.append("model"))
    block.ln_1.register_forward_pre_hook(lambda *_: passes.append("block"))
    losses = [t.train().log_history[0]["loss"] for t in (plain, trainer)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)
    assert torch.allclose(weights(plain), weights(trainer), atol=1e-6)
    repeats = passes.count("block") / passes.count("model")
    assert repeats == (2 if "activation_checkpointing" in settings else 1)


def test_a_mask_that_a_callback_changed_is_obeyed(tiny):
    trainer = causal_lm(tiny, PAIRS)
    batch = next(iter(trainer.train_dataloader))
    batch["attention_mask"][:, 1] = 0
    assert trainer.loss(batch) == trainer.model(**batch).loss


def test_rows_are_grouped_to_save_padding():
    assert group_by_length([100, 10, 0, 11, 99], pass_cost=20) == [[4, 0], [1, 3]]
    assert group_by_length([100, 10, 0, 11, 99], pass_cost=500) == [[1, 3, 4, 0]]


def test_the_plain_trainer_weighs_a_language_model_by_label_tokens(tiny):
    made = causal_lm(tiny, PAIRS)
    batch = next(iter(made.train_dataloader))
    assert Trainer(model=made.model).batch_weight(batch) == (batch["labels"] != -100).sum()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(tiny):
    def peak(rows):
        file = write_rows([{"text": "word " * 200}] * rows)
        tracemalloc.start()
        try:
            causal_lm(tiny, file)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(2500) < 1.2 * peak(500)


@pytest.mark.slow
def test_tokens_reach_workers_that_are_spawned(tiny):
    dataset = causal_lm(tiny, PAIRS).train_dataloader.dataset
    loaded = list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn"))
    assert torch.equal(loaded[5]["input_ids"], dataset[5]["input_ids"])


@pytest.mark.parametrize("callbacks", [[], [LoRA(rank=2)]])
def test_an_export_loads_with_from_pretrained(tiny, callbacks):
    trainer = causal_lm(tiny, PAIRS, *callbacks, export_at_end=True, output_dir="run", epochs=2)
    trainer.train()
    ids = transformers.AutoTokenizer.from_pretrained("run/exports/step-6")(
        "1+1=", return_tensors="pt"
    ).input_ids
    loaded, base = (
        transformers.AutoModelForCausalLM.from_pretrained(f) for f in ("run/exports/step-6", tiny)
    )
    assert torch.allclose(loaded(ids).logits, trainer.model(ids).logits, atol=1e-6)
    assert not torch.allclose(loaded(ids).logits, base(ids).logits, atol=1e-3)
    trained = [name for name, p in trainer.model.named_parameters() if p.requires_grad]
    assert all("lora_" in name for name in trained) == bool(callbacks)
    assert all(module.training for module in trainer.model.modules())


def test_samples_are_one_escaped_row_per_save_and_match_generate(tiny):
    rows = [{"prompt": "a\tb", "completion": "x\ny\\"}] * 8

    def job(*callbacks, **more):
        sampler = GenerateSamples(["a\tb", "other"], max_new_tokens=6)
        return causal_lm(
            tiny, rows, sampler, *callbacks, output_dir="run", max_steps=60, save_every=20, **more
        )

    job(at_step(45, ask("stop"))).train()
    trainer = job(resume="run/checkpoints/step-20")
    trainer.train()
    lines = [line.split("\t") for line in Path("run/experiments.log").read_text().splitlines()]
    assert [line[0] for line in lines] == ["20", "40", "60"]
    assert lines[-1][1:4] == [r"a\tb", "x\\ny\\\\", "other"]
    ids = trainer.tokenizer("a\tb", return_tensors="pt").input_ids
    assert (
        trainer.tokenizer.decode(trainer.model.generate(ids, max_new_tokens=6, pad_token_id=256)[0])
        == f"a\tbx\ny\\{END}"
    )


def test_the_chat_example_on_a_tiny_model(tiny):
    trainer = build_trainer(
        ROOT / "examples/chat_lora.yaml",
        [f"model={tiny}", "output_dir=run", "max_length=256", "epochs=2"],
    )
    losses = [
        record["eval_loss"] for record in trainer.train().log_history if "eval_loss" in record
    ]
    assert losses[-1] < losses[0]
    assert Path("run/experiments.log").exists() and list(
        Path("run/exports").glob("*/adapter_model.safetensors")
    )
