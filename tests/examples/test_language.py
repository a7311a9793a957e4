"""The example for tools."""

import json
import runpy
import sys

from support import ROOT
from tiny_lm import make_llama

from callback_trainer import build_trainer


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
