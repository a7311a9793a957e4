"""The examples for GRPO, on a tiny model."""

import runpy

import torch
from support import ROOT
from tiny_lm import make_llama

from callback_trainer import build_trainer
from callback_trainer.lm import Completion


def test_the_recipe_scores_held_out_prompts_before_and_after():
    settings = [f"model={make_llama('base')}", "max_steps=1", "output_dir=run", "eval_share=0.03"]
    before, after = build_trainer(ROOT / "examples/grpo.yaml", settings).train().log_history
    assert before["step"] == 0 and "eval_reward" in before and "eval_reward" in after
    correct = runpy.run_path(str(ROOT / "examples/grpo.py"))["correct"]
    answers = [[{"content": text}] for text in ("7 + 5 is 12.", "12 or 13", "112", "")]
    assert correct(answers, [12] * 4) == [True, False, False, False]


def test_the_model_learns_its_own_turns_and_not_the_calculators():
    example = runpy.run_path(str(ROOT / "examples/grpo_tools.py"))
    settings = {"batch_size": 1, "num_generations": 2, "max_steps": 1, "optimizer": "sgd"}
    trainer = example["build"](make_llama("base"), learning_rate=1, shuffle=False, **settings)
    tokenizer, row = trainer.tokenizer, next(example["products"](1))
    call, result = f"calc({row['prompt'][1]['content'][8:-1]})", str(row["result"])
    script, contexts = iter([[call, "no"], [result], []]), []

    def generate(prompts, *args, **options):
        contexts.extend(map(tokenizer.decode, prompts))
        return [[Completion(tokenizer.encode(f"{text}<|end|>"), False)] for text in next(script)]

    def log_probability(context, text):
        ids = torch.tensor([tokenizer.encode(f"{context}{text}<|end|>")], device=trainer.device)
        labels = ids.clone()
        labels[:, : -len(text) - 1] = -100
        return -trainer.model(ids, labels=labels).loss * (len(text) + 1)

    turns = [{"role": "assistant", "content": call}, {"role": "tool", "content": result}]
    first, second = (
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        for chat in (row["prompt"], row["prompt"] + turns)
    )
    gain = log_probability(first, call) + log_probability(second, result)
    gain = (gain - log_probability(first, "no")) / (len(call) + len(result) + 5)
    advantage = 0.6 / (0.6 * 2**0.5 + 1e-4)  # of the rewards 1.2 and 0
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    slopes = torch.autograd.grad(advantage * gain, trained)
    expected = [weight + slope for weight, slope in zip(trained, slopes, strict=True)]

    real, trainer.generate = trainer.generate, generate
    assert trainer.train().log_history[-1]["rewards/correct/mean"] == 0.5
    assert contexts == [first, first, second]
    torch.testing.assert_close(trained, expected, atol=1e-5, rtol=1e-4)
    trainer.generate = real
    assert [len(group) for group in trainer.predict([row])] == [2]
