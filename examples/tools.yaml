# Teaches a chat model to call tools, and exports a plain model. Needs the `hf` extra.
#   callback-trainer preview examples/tools.yaml
#   callback-trainer train examples/tools.yaml
#   python examples/tools_ask.py runs/tools/exports/step-27 "What is 12 times 7.5?"
trainer: causal-lm
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: tools.jinja
added_tokens: ["<call>", "</call>"]
train_file: data/tool_chats.jsonl
output_dir: runs/tools
eval_share: 0.1
epochs: 3
batch_size: 4
learning_rate: 2e-3
max_grad_norm: 1.0
callbacks:
  - LoRA: {rank: 8, merge: true}
