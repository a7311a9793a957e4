# A small model answers the chats' questions, and a larger one corrects each token. Needs the `hf` extra.
#   callback-trainer train examples/distill.yaml
trainer: distill
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
train_file: data/chats.jsonl
eval_share: 0.17
on_policy: true
divergence: reverse_kl
max_completion_length: 32
epochs: 2
batch_size: 4
learning_rate: 1e-4
log_every: 5
callbacks: [LoRA]
