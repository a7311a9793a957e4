"""Direct preference optimisation as a subclass. See dpo.yaml."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from callback_trainer import CausalLMConfig, CausalLMTrainer


class DPOConfig(CausalLMConfig):
    beta: float = 0.1


class DPOTrainer(CausalLMTrainer):
    """The reference is the model without its adapters, so this needs the LoRA callback."""

    config: DPOConfig
    row_forms = [("prompt", "chosen", "rejected")]
    loss_is_per_token = False

    def process_data(self, rows, split):
        def encode(row, column):
            (example,) = self.tokenize([{"prompt": row["prompt"], "completion": row[column]}])
            return {"input_ids": example.input_ids, "labels": example.labels}

        return [(encode(row, "chosen"), encode(row, "rejected")) for row in rows]

    def post_create_dataloader_callback(self, loader):
        def chosen_then_rejected(pairs):
            return loader.collate_fn([pair[side] for side in (0, 1) for pair in pairs])

        return DataLoader(
            loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=chosen_then_rejected
        )

    def batch_weight(self, batch):
        return len(batch["input_ids"]) // 2

    def loss(self, batch):
        with torch.no_grad(), self.unwrapped_model.disable_adapter():
            reference = self.log_probabilities(batch)
        chosen, rejected = (self.log_probabilities(batch) - reference).chunk(2)
        self.record("preferred", (chosen > rejected).float().mean())
        return -F.logsigmoid(self.config.beta * (chosen - rejected)).mean()

    def log_probabilities(self, batch):
        self.model.eval()  # dropout would make the two passes differ
        logits = self.model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        losses = F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
        return -losses.sum(1)
