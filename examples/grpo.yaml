# Rewards a chat model for answers that resemble those in the data. Needs the `hf` extra.
#   callback-trainer train examples/grpo.yaml
trainer: causal-lm
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: data/chats.jsonl
epochs: 2
batch_size: 2
learning_rate: 5e-4
log_every: 4
callbacks:
  - LoRA
  - grpo.py:GRPO: {group_size: 4, max_new_tokens: 16}
