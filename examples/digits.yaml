# callback-trainer train examples/digits.yaml
trainer: digits.py:Digits
epochs: 30
batch_size: 32
learning_rate: 1e-2
scheduler: cosine
noise: 0.1
log_every: 250
eval_every: 250
metric_for_best: accuracy
greater_is_better: true
keep_last: 1
