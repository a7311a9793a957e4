# Teaches a model the plain answer, from answers that are each marked good or bad. Needs the `hf` extra.
#   callback-trainer train examples/kto.yaml
trainer: kto
model: distilbert/distilgpt2
train_file: data/feedback.jsonl
eval_share: 0.2
epochs: 2
batch_size: 4
learning_rate: 1e-4
log_every: 5
beta: 0.1
callbacks: [LoRA]
