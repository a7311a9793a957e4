"""`torchrun sharded_adapters.py MODEL`: adapters under fsdp, from a checkpoint of one process."""

import sys

import torch
from support import weights
from tiny_lm import causal_lm

from callback_trainer import LoRA


def unfreeze(trainer):
    trainer.unwrapped_model.get_base_model().transformer.ln_f.bias.requires_grad_()


trainer = causal_lm(
    sys.argv[1], "rows.jsonl", LoRA(rank=2), ("pre-step", unfreeze), strategy="fsdp"
)
trainer.load("start")
at_start = weights(trainer)
trainer.train()
trainer.save("end")
torch.save(weights(trainer), f"weights-{trainer.rank}.pt")
trainer.load("start")
assert torch.equal(weights(trainer), at_start)
