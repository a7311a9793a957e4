# Teaches a model to prefer the plain answer. Needs the `hf` extra.
#   callback-trainer train examples/dpo.yaml
trainer: dpo.py:DPOTrainer
model: distilbert/distilgpt2
train_file: data/preferences.jsonl
eval_share: 0.17
epochs: 2
batch_size: 4
learning_rate: 1e-4
log_every: 5
beta: 0.1
callbacks: [LoRA]
