"""The dpo trainer, against the formula and a plain loop."""

import copy
import math

import pytest
import torch
import transformers
from support import ROOT, ask, at_step, weights
from tiny_lm import END, PAIRS, causal_lm, make_model, random_model

from callback_trainer import ConfigError, LoRA, Trainer, TrainingError, build_trainer

SIDES = ("chosen", "rejected")
ROWS = [
    {"prompt": "so " * (n * 7 % 30) + "?", "chosen": "yes" + "!" * n, "rejected": "no" * (6 - n)}
    for n in range(6)
]


def dpo(model, rows, *callbacks, **settings):
    return causal_lm(model, rows, *callbacks, trainer="dpo", shuffle=False, **settings)


def log_probability(model, tokenizer, prompt, answer):
    before, after = tokenizer([prompt, answer + END]).input_ids
    scores = model(torch.tensor([before + after])).logits[0].log_softmax(1)
    return sum(scores[len(before) + n - 1, token] for n, token in enumerate(after))


def by_the_formula(model, reference, tokenizer, rows, beta):
    def gain(row, side):
        ours, theirs = (
            log_probability(m, tokenizer, row["prompt"], row[side]) for m in (model, reference)
        )
        return ours - theirs.detach()

    margins = [beta * (gain(row, "chosen") - gain(row, "rejected")) for row in rows]
    return sum(torch.log(1 + torch.exp(-margin)) for margin in margins) / len(rows)


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        (None, {}),
        (None, {"lean_loss": False}),
        (None, {"batch_size": 4, "gradient_accumulation_steps": 2}),
        (None, {"activation_checkpointing": True}),
        (LoRA(), {"activation_checkpointing": True}),
        (LoRA(options={"bias": "all"}), {}),
    ],
)
def test_training_follows_the_formula(lora, settings):
    base = make_model("base", dropout=0.3)  # which must not be in either pass
    settings = {
        "optimizer": "sgd",
        "learning_rate": 0.05,
        "max_steps": 3,
        "log_every": 1,
    } | settings
    trainer = dpo(base, ROWS, *filter(None, [lora]), beta=0.3, **settings)
    model, reference = copy.deepcopy(trainer.model).eval(), copy.deepcopy(trainer.model).eval()
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(3):
        loss = by_the_formula(model, reference, trainer.tokenizer, ROWS, 0.3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    passes = []
    first_layer = next(m for name, m in trainer.model.named_modules() if name.endswith("0.ln_1"))
    first_layer.register_forward_pre_hook(
        lambda *_: passes.append(torch._C._current_graph_task_id())
    )
    history = trainer.train().log_history
    assert [record["loss"] for record in history] == pytest.approx(expected, abs=1e-5)
    assert expected[0] == pytest.approx(math.log(2)) and expected[2] < expected[0] - 1e-4
    for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    runs_again_in_backward = any(task != -1 for task in passes)
    assert runs_again_in_backward == ("activation_checkpointing" in settings)


def test_one_model_is_loaded_and_a_resume_keeps_the_first_reference(tiny, monkeypatch):
    loads, load = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda *args, **kwargs: loads.append(1) or load(*args, **kwargs),
    )
    settings = {"batch_size": 2, "epochs": 2, "eval_share": 0.34}
    whole = dpo(tiny, ROWS, output_dir="whole", **settings)
    whole.train()
    assert len(loads) == 1
    dpo(tiny, ROWS, at_step(1, ask("pause")), output_dir="run", **settings).train()
    resumed = dpo(tiny, ROWS, output_dir="run", **settings)
    assert resumed.train().log_history[-1]["eval_loss"] == whole.state.log_history[-1]["eval_loss"]
    assert weights(resumed).equal(weights(whole))
    other = [row | {"chosen": "new"} for row in ROWS]
    settings |= {"allow_changes": ["train_data", "eval_data"], "epochs": 3}
    resumed.save()  # at the end of an epoch, where a run can go on with other data
    with pytest.raises(TrainingError, match="no reference for this batch"):
        dpo(tiny, other, output_dir="run", **settings).train()


def learnt(trainer):
    return [
        [trainer.tokenizer.decode(side["labels"][side["labels"] >= 0]) for side in pair]
        for pair in trainer.train_dataloader.dataset
    ]


def test_predictions_are_each_pairs_log_probabilities(tiny):
    trainer = dpo(tiny, ROWS, batch_size=4)
    expected = [
        log_probability(trainer.model, trainer.tokenizer, row["prompt"], row[side]).item()
        for row in ROWS
        for side in ("chosen", "rejected")
    ]
    assert trainer.predict(ROWS).flatten().tolist() == pytest.approx(expected, rel=1e-5)


def test_every_form_of_a_pair_gives_the_same_tokens(tiny):
    def say(role, content):
        return {"role": role, "content": content}

    context = [say("user", "a"), say("assistant", "b"), say("user", "c")]
    good, bad = [say("assistant", "good")], [say("assistant", "bad")]
    rows = [
        {"prompt": context, "chosen": good, "rejected": bad},
        {"prompt": context, "chosen": "good", "rejected": "bad"},
        {"chosen": context + good, "rejected": context + bad},
        {"prompt": "c", "chosen": context + good, "rejected": context + bad},
    ]
    trainer = dpo(tiny, rows)
    assert learnt(trainer) == [[f"good{END}", f"bad{END}"]] * 4
    expected = trainer.tokenizer.apply_chat_template(context + bad, return_dict=False)
    assert all(p[1]["input_ids"].tolist() == expected for p in trainer.train_dataloader.dataset)


def test_a_pair_is_cut_to_max_length_or_dropped_whole(tiny, capsys):
    rows = [("a" * 9, "b", "c"), ("a", "b" * 9, "c"), ("a", "", "c"), ("a", "d", "e")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows]
    assert learnt(dpo(tiny, rows, max_length=4)) == [["bbb", f"c{END}"], [f"d{END}", f"e{END}"]]
    assert "4 rows, of which 1 cut to max_length (4), and 1 dropped" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="Remove packing"):
        dpo(tiny, rows, packing=True)


def test_the_name_dpo_is_taken():
    with pytest.raises(ConfigError, match="'dpo' is taken"):

        class Theirs(Trainer):
            name = "dpo"


def test_the_example_on_a_tiny_model(tiny):
    overrides = [f"model={tiny}", "output_dir=run", "learning_rate=1e-2", "log_every=1", "epochs=3"]
    overrides += [f"train_file={ROOT}/examples/data/preferences.jsonl"]
    history = build_trainer(ROOT / "examples/dpo.yaml", overrides).train().log_history
    assert history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert history[-1]["eval_loss"] < 0.6 and history[-1]["eval_preferred"] > 0.7
    assert "perplexity" not in history[-1]


def losses(trainer):
    return [record["loss"] for record in trainer.train().log_history]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("kind", "noise"),
    [
        ("falcon", {"hidden_dropout": 0.3, "attention_dropout": 0.3}),
        ("mixtral", {"router_jitter_noise": 0.3, "num_local_experts": 2}),
        ("opt", {"layerdrop": 0.5, "ffn_dim": 16}),
    ],
)
def test_a_model_that_has_not_moved_has_no_margin(kind, noise, checkpointing):
    sizes = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **sizes | noise)
    model, calls = transformers.AutoModelForCausalLM.from_config(config), []
    settings = {"max_steps": 2, "log_every": 1, "activation_checkpointing": checkpointing}
    trainer = dpo(make_model("base"), ROWS, given={"model": model}, learning_rate=0, **settings)
    norm = next(m for name, m in model.named_modules() if ".0." in name and "norm" in name)
    norm.register_forward_pre_hook(lambda *_: calls.append(torch._C._current_graph_task_id()))
    assert losses(trainer) == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert any(task != -1 for task in calls) == checkpointing
    assert all(getattr(model.config, key) == value for key, value in noise.items())


def test_a_model_that_is_random_in_any_mode_is_refused(tiny):
    model = random_model()
    model.model.norm.register_forward_hook(lambda *call: call[2] + torch.randn_like(call[2]))
    with pytest.raises(ConfigError, match="random even in evaluation"):
        dpo(tiny, ROWS, given={"model": model})


def test_loaded_adapters_are_part_of_the_reference_also_after_a_resume(tiny):
    tuned = causal_lm(tiny, PAIRS, LoRA(), learning_rate=0.05)
    tuned.train()
    export = tuned.export()

    def job(run, *callbacks):
        return dpo(tiny, ROWS, LoRA(), *callbacks, output_dir=run, max_steps=3, log_every=1)

    whole, paused = job("whole"), job("run", at_step(1, ask("pause")))
    for trainer in (whole, paused):
        trainer.load_weights(export)
    expected = losses(whole)
    assert expected[0] == pytest.approx(math.log(2), abs=1e-5)
    paused.train()
    assert losses(job("run")) == expected


def test_a_base_that_thaws_is_no_reference_any_more(tiny):
    def thaw(trainer):
        trainer.model.transformer.ln_f.requires_grad_(True)

    with pytest.raises(TrainingError, match="other weights have been thawed"):
        dpo(tiny, ROWS, LoRA(), at_step(1, thaw), max_steps=2).train()


def test_adapters_that_the_user_froze_stay_frozen(tiny):
    trainer = dpo(tiny, ROWS, LoRA(), max_steps=3)
    frozen = [weight for name, weight in trainer.model.named_parameters() if "lora_A" in name]
    before = [weight.requires_grad_(False).clone() for weight in frozen]
    trainer.train()
    assert all(map(torch.equal, frozen, before))


@pytest.mark.parametrize("callbacks", [[], [LoRA()]])
def test_loaded_weights_are_not_scored_against_themselves(tiny, callbacks):
    def job():
        return dpo(tiny, ROWS, *callbacks, given={"eval_data": ROWS}, max_steps=3)

    trained, unprepared, prepared = job(), job(), job()
    margin, export = trained.train().log_history[-1]["eval_margin"], trained.export()
    unprepared.load_weights(export)
    with pytest.raises(TrainingError, match="reference of the loaded weights"):
        unprepared.evaluate()
    prepared.score_reference()
    prepared.load_weights(export)
    assert margin > 0.01 and prepared.evaluate()["eval_margin"] == pytest.approx(margin, abs=1e-5)


def test_pairs_that_do_not_differ_are_dropped_but_still_predicted(tiny, capsys):
    rows = [("a", "b", "c"), ("a", "b", "b"), ("a", "bbbbbx", "bbbbby")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows]
    trainer = dpo(tiny, rows, max_length=4)
    assert learnt(trainer) == [[f"b{END}", f"c{END}"]]
    assert "2 dropped because the two answers do not differ" in capsys.readouterr().err
    assert len(trainer.predict(rows)) == 3
    with pytest.raises(ConfigError, match="Row 2 cannot be scored"):
        trainer.predict([rows[0], rows[0] | {"prompt": "long"}])


def test_a_prompt_that_whole_chats_lack_is_kept_or_refused(tiny):
    system, question = {"role": "system", "content": "Rhyme."}, {"role": "user", "content": "Hi"}
    chats = {side: [question, {"role": "assistant", "content": side}] for side in SIDES}
    trainer = dpo(tiny, [chats | {"prompt": [system]}, chats | {"prompt": [system, question]}])
    expected = trainer.tokenizer.apply_chat_template([system, *chats["chosen"]], return_dict=False)
    assert [p[0]["input_ids"].tolist() for p in trainer.train_dataloader.dataset] == [expected] * 2
    with pytest.raises(ConfigError, match="line 1: .* lack the `prompt`"):
        dpo(tiny, [chats | {"prompt": "Another question"}])
