"""Chats with images on two processes. test_images.py launches it and checks the outcomes."""

import json
from pathlib import Path

import pytest
from tiny_lm import causal_lm

from callback_trainer.lm import DataError

outcomes = []
for model in ("llava", "gemma3", "qwen2_vl"):
    for strategy, file in (("ddp", "data/chats.jsonl"), ("fsdp", "data/only_images.jsonl")):
        settings = {"eval_file": file, "epochs": 2, "shuffle": False, "optimizer": "sgd"}
        trainer = causal_lm(model, file, batch_size=2, strategy=strategy, **settings)
        outcomes.append([model, file, settings, trainer.train().log_history[-1]["eval_loss"]])
with pytest.raises(DataError) as refusal:
    causal_lm("llava", "data/chats.jsonl", strategy="fsdp")
if trainer.rank == 0:
    Path("outcomes.json").write_text(json.dumps([*outcomes, str(refusal.value)]))
