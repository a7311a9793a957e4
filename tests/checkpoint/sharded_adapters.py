"""`torchrun sharded_adapters.py MODEL`: adapters under fsdp, from a checkpoint of one process.

It then trains and exports the mixture of experts in `experts/`, in several ways.
"""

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


DORA = {"target_modules": ["q_proj"], "options": {"use_dora": True}}
for name, (model, lora) in {
    "adapters": ("experts", LoRA(rank=2)),
    "continued": ("adapters", LoRA(merge=True)),
    "dora": ("experts", LoRA(rank=2, merge=True, **DORA)),
}.items():
    trainer = causal_lm(model, "rows.jsonl", lora, strategy="fsdp", output_dir=f"{name}-run")
    trainer.train()
    trainer.export(name)
    with torch.no_grad():
        logits = trainer.model.eval()(torch.tensor([[5, 6, 7]])).logits
    torch.save(logits, f"{name}-{trainer.rank}.pt")
