# Fine-tunes all weights of a 70B model on eight nodes, each with eight 80 GB GPUs.
# SIMULATED: this has never run on a GPU. docs/performance.md has its predicted memory.
# Start it on each node, as in the Slurm script of docs/processes.md:
#   torchrun --nnodes 8 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST:29500 \
#       -m callback_trainer train examples/llama_70b.yaml train_file=your.jsonl
# On more nodes, `shard_size: 64` keeps the gathering of weights within groups of eight nodes.
trainer: causal-lm
model: meta-llama/Llama-3.1-70B-Instruct
train_file: data/chats.jsonl
output_dir: runs/llama-70b
max_length: 8192
packing: true

strategy: fsdp
mixed_precision: bf16
activation_checkpointing: true

batch_size: 1
learning_rate: 5e-6
scheduler: cosine
warmup_ratio: 0.03
max_grad_norm: 1.0

log_every: 10
save_every: 200
keep_last: 2
