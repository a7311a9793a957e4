"""Puts questions to the export of tools.yaml, with transformers alone.

python examples/tools_ask.py EXPORT QUESTION...
"""

import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

export, *questions = sys.argv[1:]
rows = Path(__file__).with_name("data").joinpath("tool_chats.jsonl").read_text().splitlines()
tools = json.loads(rows[0])["tools"]
tokenizer = AutoTokenizer.from_pretrained(export)
model = AutoModelForCausalLM.from_pretrained(export)

for question in questions:
    turns = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(
        turns, tools=tools, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]))
