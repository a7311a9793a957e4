"""The language trainers on two processes, against one."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from support import started, torchrun
from tiny_lm import PAIRS, make_llama, write_rows

SCRIPT = Path(__file__).with_name("two_processes.py")


@pytest.mark.slow
def test_two_processes_learn_what_one_does_and_tokenise_once():
    make_llama("base", tie_word_embeddings=True)
    write_rows(PAIRS, "pairs.jsonl")
    pairs = [{"prompt": p["prompt"], "chosen": p["completion"], "rejected": "no"} for p in PAIRS]
    write_rows(pairs, "preferences.jsonl")
    write_rows([p | {"label": n % 4 > 0} for n, p in enumerate(PAIRS)], "feedback.jsonl")
    make_llama("terse", hidden_size=24, eos_token_id=list(range(0, 258, 2)))  # answers end unevenly
    with started(*torchrun(2, SCRIPT)) as process:
        script = runpy.run_path(str(SCRIPT))
        alone = {job: script["run"](job, "ddp", 1).train() for job in script["JOBS"]}
        output, _ = process.communicate()
    assert process.returncode == 0, output
    for job, loss, encodings in json.loads(Path("outcomes.json").read_text()):
        assert loss == pytest.approx(alone[job].log_history[-1]["eval_loss"], abs=1e-5), job
        assert encodings == 2  # of the training rows and of the held-out ones
    assert alone["kto"].log_history[-1]["eval_kl"] > 0.01  # so the estimate has counted
    assert "loads the whole" not in output  # also with a head that the files lack
    assert "UserWarning" not in output, output
    for job, auto in [
        ("merged", transformers.AutoModelForCausalLM),
        ("reward", transformers.AutoModelForSequenceClassification),
        ("reward with LoRA", transformers.AutoModelForSequenceClassification),
    ]:
        folders = (next(Path(f"{job} {run}/exports").glob("step-*")) for run in ("ddp 1", "fsdp 2"))
        one, sharded = map(auto.from_pretrained, folders)
        tokens = torch.tensor([[one.config.vocab_size - 1, 3, 4]])  # with any added token
        torch.testing.assert_close(sharded(tokens).logits, one(tokens).logits, atol=1e-4, rtol=1e-4)
