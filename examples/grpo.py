"""Group relative policy optimisation as a callback on causal-lm. See grpo.yaml.

Each step samples a group of answers to each prompt, and makes those likelier that score above
their group's mean. Every sample serves one update, so the policy ratio is 1 and needs no clipping.
There is no KL term. This file is for one process, or several without FSDP.
"""

import difflib

import torch

from callback_trainer import Skip


class GRPO:
    def __init__(self, group_size=4, max_new_tokens=16):
        self.group_size, self.max_new_tokens = group_size, max_new_tokens

    def reward(self, answer, reference):
        """How alike the two are, from 0 to 1. Put a checker for your task here."""
        return difflib.SequenceMatcher(None, answer, reference).ratio()

    def post_init_callback(self, trainer):
        trainer.loss_is_per_token = False  # so the log has no perplexity

    def pre_step_callback(self, trainer, batch):
        """Swaps the data's answers for the model's own."""
        examples, rewards = [], []
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            counted = labels != -100
            prompt = ids[: counted.nonzero()[0, 0]]
            reference = trainer.tokenizer.decode(labels[counted], skip_special_tokens=True)
            for answer in self.sample(trainer, prompt):
                text = trainer.tokenizer.decode(answer, skip_special_tokens=True)
                rewards.append(self.reward(text, reference))
                targets = torch.cat([torch.full_like(prompt, -100), answer])
                examples.append({"input_ids": torch.cat([prompt, answer]), "labels": targets})
        groups = torch.tensor(rewards).view(-1, self.group_size)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        trainer.record("reward", groups.mean())
        sampled = trainer.train_dataloader.collate_fn(examples) | {
            "advantages": advantages.flatten()
        }
        return {key: tensor.to(trainer.device) for key, tensor in sampled.items()}

    def sample(self, trainer, prompt):
        """Answers from the model's unchanged distribution, each up to the token that stops it."""
        model, prompts = trainer.unwrapped_model, prompt.expand(self.group_size, -1)
        stops = torch.tensor(model.generation_config.eos_token_id, device=prompt.device)
        model.eval()  # it stays so: with dropout, the loss would score another policy
        tokens = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=self.max_new_tokens,
            pad_token_id=trainer.tokenizer.eos_token_id,
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
        )
        for answer in tokens[:, len(prompt) :]:
            is_stop = torch.isin(answer, stops).long()
            yield answer[is_stop.cumsum(0) - is_stop == 0]

    def pre_loss_callback(self, trainer, batch):
        if "advantages" in batch:  # evaluation keeps the usual loss
            tokens = {key: tensor for key, tensor in batch.items() if key != "advantages"}
            gain = (batch["advantages"] * trainer.log_probabilities(tokens)).sum()
            raise Skip(-gain / trainer.batch_weight(batch))
