"""The examples for tools and for GRPO."""

import json
import runpy
import sys

import torch
from support import ROOT
from tiny_lm import causal_lm, make_llama

from callback_trainer import build_trainer

GRPO = runpy.run_path(str(ROOT / "examples/grpo.py"))["GRPO"]


def test_the_tools_example_on_a_tiny_model(capsys, monkeypatch):
    settings = [f"model={make_llama('base')}", "max_steps=2", "eval_share=0", "shuffle=false"]
    settings += ["added_tokens=['<call>', '</call>', '<|im_start|>', '<|im_end|>']"]
    trainer = build_trainer(ROOT / "examples/tools.yaml", settings)
    rows = map(json.loads, (ROOT / "examples/data/tool_chats.jsonl").read_text().splitlines())
    for row, example in zip(rows, trainer.train_dataloader.dataset, strict=True):
        calls = [
            call["function"] for turn in row["messages"] for call in turn.get("tool_calls", ())
        ]
        expected = [
            f'<call>{{"name": "{call["name"]}", "arguments": {call["arguments"]}}}</call>'
            for call in calls
        ]
        learnt = trainer.tokenizer.decode(example["labels"][example["labels"] >= 0])
        assert learnt.split("<|im_end|>") == [*expected, row["messages"][-1]["content"], ""]
    trainer.train()
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["tools_ask.py", "runs/tools/exports/step-2", "Hi"])
    runpy.run_path(str(ROOT / "examples/tools_ask.py"))
    assert capsys.readouterr().out.strip()


def test_grpo_takes_the_policy_gradient_of_its_samples():
    class Scripted(GRPO):
        def sample(self, trainer, prompt):
            return [torch.tensor(trainer.tokenizer.encode(text)) for text in ("ab", "xyz")]

    rows = [{"prompt": "q", "completion": "ab"}]
    trainer = causal_lm(make_llama("base"), rows, Scripted(2), optimizer="sgd", learning_rate=1)

    def log_probability(answer):
        ids = torch.tensor([trainer.tokenizer.encode("q" + answer)])
        return -trainer.model(ids, labels=ids).loss * len(answer)

    advantage = 0.5 / (0.5**0.5 + 1e-4)  # of the rewards 1 and 0
    weight = trainer.model.lm_head.weight
    gain = advantage * (log_probability("ab") - log_probability("xyz")) / 5
    expected = weight + torch.autograd.grad(gain, weight)[0]
    assert trainer.train().log_history[-1]["reward"] == 0.5
    torch.testing.assert_close(weight, expected)


def test_grpo_raises_the_reward():
    class Letters(GRPO):
        def reward(self, answer, reference):
            return sum("a" <= letter <= "z" for letter in answer) / 3

    rows = [{"prompt": "q", "completion": "a"}]
    settings = {"max_steps": 30, "log_every": 10, "learning_rate": 0.03}
    first, *_, last = (
        causal_lm(make_llama("base"), rows, Letters(32, 3), **settings).train().log_history
    )
    assert first["reward"] < 0.4 and last["reward"] > 0.7


def test_the_grpo_recipe_runs():
    settings = [f"model={make_llama('base')}", "max_steps=1", "output_dir=run"]
    (record,) = build_trainer(ROOT / "examples/grpo.yaml", settings).train().log_history
    assert 0 < record["reward"] < 1 and "perplexity" not in record
