"""What the tests of the tasks share: scores of single sequences, and a plain loop to match."""

import copy

import pytest
import torch
from support import ask, at_step, weights
from tiny_lm import END

THREE_STEPS = {"optimizer": "sgd", "learning_rate": 0.05, "max_steps": 3, "log_every": 1}
SPLITS = [{"batch_size": 4, "gradient_accumulation_steps": 2}, {"micro_batch_size": 4}]
"""Ways to divide six rows unevenly within one update."""


def answer_logits(model, prompt, answer):
    """A row for each token of the answer, from the positions that predict them."""
    return model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]


def token_scores(model, tokenizer, prompt, answer):
    before, after = tokenizer([prompt, answer + END]).input_ids
    return answer_logits(model, before, after).log_softmax(1)[range(len(after)), after]


def assert_trains_like(trainer, formula):
    """`formula(model, reference)` gives an update's loss and other metrics. Returns the log."""
    model, reference = copy.deepcopy(trainer.model).eval(), copy.deepcopy(trainer.model).eval()
    reference.requires_grad_(False)
    optimizer, expected = torch.optim.SGD(model.parameters(), trainer.config.learning_rate), []
    for _ in range(trainer.config.max_steps):
        metrics = formula(model, reference)
        optimizer.zero_grad()
        metrics["loss"].backward()
        optimizer.step()
        expected.append({name: torch.as_tensor(value).item() for name, value in metrics.items()})
    history = trainer.train().log_history
    for record, metrics in zip(history, expected, strict=True):
        found = {name: record[name] for name in metrics}
        assert found == pytest.approx(metrics, abs=2e-5, rel=1e-4)
    for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert not weights(model).equal(weights(reference))
    return history


def assert_resumes_exactly(job):
    """`job(*callbacks, output_dir=...)` makes a trainer. Returns the resumed one."""
    whole = job(output_dir="whole")
    whole.train()
    job(at_step(2, ask("pause")), output_dir="run").train()
    resumed = job(output_dir="run")
    resumed.train()
    assert resumed.global_step > 2 and weights(resumed).equal(weights(whole))
    assert resumed.state.log_history[-1]["loss"] == whole.state.log_history[-1]["loss"]
    return resumed
