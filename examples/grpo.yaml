# Teaches a chat model to give the result of a sum or a product within 16 tokens, from rewards
# alone. It takes about four minutes on one core, and needs the `hf` extra.
#   callback-trainer train examples/grpo.yaml
trainer: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: data/arithmetic.jsonl
eval_share: 0.2
reward_funcs: [grpo.py:correct]
num_generations: 8
num_generations_eval: 4
max_completion_length: 16
batch_size: 4
eval_batch_size: 16
max_steps: 20
learning_rate: 5e-4
scheduler: linear
max_grad_norm: 1
log_every: 2
callbacks:
  - LoRA
  - pre-epoch: grpo.py:evaluate_first
