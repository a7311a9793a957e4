"""The `grpo` trainer on two processes, against one."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers
from devices import launch
from tiny_lm import make_llama, make_tokenizer

SCRIPT = Path(__file__).with_name("grpo_processes.py")


@pytest.mark.slow
def test_two_processes_sample_and_learn_what_one_does_and_resume_between_iterations():
    make_llama("base", eos_token_id=[256, *range(0, 256, 3)])
    judge = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=1)
    judge.config.pad_token_id = 257
    judge.save_pretrained("judge")
    make_tokenizer().save_pretrained("judge")
    launch(2, "cpu", SCRIPT)
    script, outcomes = runpy.run_path(str(SCRIPT)), torch.load("outcomes.pt")
    alone = {
        job: script["outcome"](script["build"](job, "ddp", "alone", 1)) for job in script["JOBS"]
    }
    for (job, _), found in outcomes.items():
        torch.testing.assert_close(found, alone[job], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        outcomes["whole", "resumed"], outcomes["whole", "fsdp"], atol=0, rtol=0
    )
    samples = {Path(f"whole {run}/experiments.log").read_text() for run in ("alone", "fsdp")}
    assert len(samples) == 1
