# Teaches a chat model to answer like a pirate. Needs the `hf` extra.
#   callback-trainer train examples/chat_lora.yaml
trainer: causal-lm
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: data/chats.jsonl
eval_share: 0.17
epochs: 4
batch_size: 4
learning_rate: 1e-3
log_every: 5
save_every: 10
keep_last: 1
callbacks:
  - LoRA: {rank: 8}
  - NaNGuard
  - GenerateSamples:
      prompts: ["What is the capital of Sweden?"]
      max_new_tokens: 16
