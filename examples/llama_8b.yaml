# Fine-tunes all weights of an 8B model on one node with eight 80 GB GPUs.
# SIMULATED: this has never run on a GPU. docs/performance.md has its predicted memory.
#   callback-trainer train examples/llama_8b.yaml --processes 8 train_file=your.jsonl
trainer: causal-lm
model: meta-llama/Llama-3.1-8B-Instruct
train_file: data/chats.jsonl
output_dir: runs/llama-8b
max_length: 8192
packing: true

strategy: fsdp
mixed_precision: bf16
activation_checkpointing: true

batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1e-5
scheduler: cosine
warmup_ratio: 0.03
max_grad_norm: 1.0

log_every: 10
save_every: 500
keep_last: 2
