"""GRPO over several turns, in which the model may use a calculator. Needs the `hf` extra.

The calculator's turns are part of an answer, but their tokens are not learnt.

    python examples/grpo_tools.py [MODEL]
"""

import operator
import random
import re
import sys

from callback_trainer import GRPOTrainer, LoRA
from callback_trainer.lm import Completion

SYSTEM = "To use the calculator, write calc(12 * 34) and end your turn. Then give the result."
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class CalculatorTrainer(GRPOTrainer):
    most_turns = 3

    def use_tool(self, text):
        """The calculator's reply, or `None` if the text does not call it."""
        call = re.search(r"calc\((\d{1,9}) *([-+*]) *(\d{1,9})\)", text)
        return call and str(OPERATORS[call[2]](int(call[1]), int(call[3])))

    def sample(self, prompts, count):
        asked = [prompt for prompt in prompts for _ in range(count)]
        answers = [Completion([]) for _ in asked]
        turns = [[] for _ in asked]
        going_on = range(len(asked))
        for turn in range(1, self.most_turns + 1):
            groups = self.generate(
                [asked[n].ids + answers[n].ids for n in going_on],
                self.config.max_completion_length,
                temperature=self.config.temperature,
                top_k=self.config.top_k,
                top_p=self.config.top_p,
                seeds=[(asked[n].seed, n % count, turn) for n in going_on],
            )
            callers = []
            for n, (said,) in zip(going_on, groups, strict=True):
                text = self.tokenizer.decode(said.ids, skip_special_tokens=True)
                answers[n] += said
                turns[n].append({"role": "assistant", "content": text})
                if not said.is_cut and turn < self.most_turns and (reply := self.use_tool(text)):
                    answers[n] += Completion(self.tokens_of_reply(reply), learnt=False)
                    turns[n].append({"role": "tool", "content": reply})
                    callers.append(n)
            going_on = callers
        for answer, content in zip(answers, turns, strict=True):
            answer.content = content
        return [answers[start : start + count] for start in range(0, len(answers), count)]

    def tokens_of_reply(self, reply):
        """All that the template writes from the end of the model's turn to the start of its next.

        Only this is tokenised. The model's own tokens must stay as they were sampled.
        """
        turns = [("user", "?"), ("assistant", "CALL"), ("tool", reply)]
        text = self.tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            tokenize=False,
            add_generation_prompt=True,
        )
        ids = self.tokenizer.encode(text.partition("CALL")[2], add_special_tokens=False)
        return ids[1:]  # the model has written the token that ends its turn


def correct(completions, result):
    pairs = zip(completions, result, strict=True)
    return [re.findall(r"\d+", turns[-1]["content"])[-1:] == [str(n)] for turns, n in pairs]


def used_tool(completions):
    return [any(turn["role"] == "tool" for turn in turns) for turns in completions]


def products(count):
    draw = random.Random(0)
    for _ in range(count):
        a, b = draw.randint(11, 99), draw.randint(11, 99)
        question = {"role": "user", "content": f"What is {a} * {b}?"}
        yield {"prompt": [{"role": "system", "content": SYSTEM}, question], "result": a * b}


def build(model="Qwen/Qwen2.5-0.5B-Instruct", **settings):
    config = {"model": model, "reward_funcs": [correct, used_tool], "reward_weights": [1, 0.2]}
    config |= {"batch_size": 4, "max_completion_length": 32, "learning_rate": 2e-4, "log_every": 5}
    return CalculatorTrainer(config | settings, train_data=[*products(200)], callbacks=[LoRA()])


if __name__ == "__main__":
    build(*sys.argv[1:]).train()
