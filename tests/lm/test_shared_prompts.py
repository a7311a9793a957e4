"""Rows with one prompt get the scores and gradients of a plain pass, shared or not."""

import pytest
import torch
from tiny_lm import PAIRS, causal_lm, make_llama

# For each model: its settings, the trainer's, and whether it can share prompts.
CASES = {
    "llama": ({"num_key_value_heads": 1}, {}, True),
    "checkpointed": ({}, {"activation_checkpointing": True}, True),
    "gpt2": ({"kind": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, {}, True),
    "wide window": ({"kind": "mistral", "sliding_window": 64}, {}, True),
    "narrow window": ({"kind": "mistral", "sliding_window": 16}, {}, False),
    "eager": ({}, {"model_options": {"attn_implementation": "eager"}}, False),
    "alibi": ({"kind": "bloom"}, {}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_scores_and_gradients_are_those_of_a_plain_pass(case):
    built, settings, shares = CASES[case]
    trainer = causal_lm(make_llama("base", **built), PAIRS, **settings)
    model, draw = trainer.model, torch.Generator().manual_seed(0)
    ids = torch.randint(256, (7, 40), generator=draw)
    ids[[2, 3, 6], :30], ids[4, :20] = ids[0, :30].clone(), ids[1, :20].clone()
    starts = torch.tensor([30, 20, 30, 30, 20, 1, 30])[:, None]
    mask = torch.arange(40) < torch.tensor([40, 25, 31, 36, 33, 9, 30])[:, None]
    labels = ids.where(mask & (torch.arange(40) >= starts), -100)
    labels[0, 33:36] = -100
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    batch = {key: tensor.to(trainer.device) for key, tensor in batch.items()}
    factors, read = torch.randn(7, 39, generator=draw).to(trainer.device), []

    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: read.append(args[0].numel())
    ):
        found = trainer.log_probabilities(batch, per_token=True, temperature=0.8)[:, 1:]
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1] / 0.8
    expected = -torch.nn.functional.cross_entropy(
        logits.transpose(1, 2), batch["labels"][:, 1:], reduction="none"
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    ours, plain = (
        torch.autograd.grad((scores * factors).sum(), [*model.parameters()])
        for scores in (found, expected)
    )
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=1e-3)
    if trainer.device.type == "cpu":  # a GPU shares only where that saves far more
        assert (sum(read) == (29 + 10 + 1 + 6) + (19 + 5 + 13) + 8) == shares
