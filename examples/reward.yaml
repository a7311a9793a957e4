# Trains a model that scores the plain answer higher. Needs the `hf` extra.
#   callback-trainer train examples/reward.yaml
trainer: reward
model: distilbert/distilgpt2
train_file: data/preferences.jsonl
eval_share: 0.17
epochs: 2
batch_size: 4
learning_rate: 1e-4
log_every: 5
callbacks: [LoRA]
