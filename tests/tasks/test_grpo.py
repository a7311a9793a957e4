"""The `grpo` trainer, against its formulas in plain torch."""

import asyncio
import copy
import functools
import json
import math
import re
import statistics
from pathlib import Path

import pytest
import torch
import transformers
from support import at_step, records, weights
from tiny_lm import causal_lm, make_llama

from callback_trainer import (
    CheckpointError,
    ConfigError,
    GenerateSamples,
    LoRA,
    TrainingError,
    build_trainer,
)
from callback_trainer.lm import Completion, DataError

ROWS = [{"prompt": f"{'so ' * (3 + n % 4)}{n}+{n}=", "sum": 2 * n} for n in range(7)]
STOPS = [256, *range(0, 256, 5)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("base"), eos_token_id=STOPS)


def evens(completion_ids, sum):
    """No answer has an advantage where the sum is 2."""
    pairs = zip(completion_ids, sum, strict=True)
    return [0.1 if n == 2 else statistics.mean(t % 2 == 0 for t in ids) for ids, n in pairs]


def grpo(base, *callbacks, rows=ROWS, **settings):
    defaults = {"trainer": "grpo", "reward_funcs": [evens], "num_generations": 4, "shuffle": False}
    defaults |= {"max_completion_length": 6, "batch_size": 4, "log_every": 1, "optimizer": "sgd"}
    return causal_lm(base, rows, *callbacks, **defaults | {"learning_rate": 0.1} | settings)


def keeping(seen):
    """A callback that notes each prompt with its group."""
    return "pre-rewards", lambda _, prompts, completions: seen.extend(
        zip(prompts, completions, strict=True)
    )


def scores(model, prompt, ids, temperature):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(1)[range(len(ids)), ids]


def plain_updates(base, groups, config):
    """`num_iterations` updates by SGD, an answer at a time. Gives the model and what it logs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    first, logs = copy.deepcopy(model).requires_grad_(False), []
    rewards = [evens([a.ids for a in group], [p.row["sum"]] * 4) for p, group in groups]
    answers = []
    for (prompt, group), own in zip(groups, rewards, strict=True):
        for n, answer in enumerate(group):
            others = own[:n] + own[n + 1 :] if config.baseline == "rloo" else own
            spread = {"group": own, "batch": [r for each in rewards for r in each], "none": None}
            spread = spread[config.scale_rewards]
            scale = statistics.stdev(spread) + 1e-4 if spread else 1
            answers.append((prompt.ids, answer, (own[n] - statistics.mean(others)) / scale))
    for _ in range(config.num_iterations):
        losses, kls = [], []
        for prompt, answer, advantage in answers:
            if config.mask_truncated_completions and answer.ids[-1] not in STOPS:
                continue
            now, reference = (
                scores(m, prompt, answer.ids, config.temperature) for m in (model, first)
            )
            given = answer.log_probabilities
            log_ratios = now - (reference if given is None else torch.tensor(given))
            used = torch.tensor(answer.learnt_by_token())
            now, reference, log_ratios = now[used], reference[used], log_ratios[used]
            by_token = config.importance_sampling_level == "token"
            ratio = (log_ratios if by_token else log_ratios.mean()).exp()
            clipped = ratio.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
            kl = (reference - now).exp() - (reference - now) - 1
            kls.append(kl * log_ratios.exp() if config.use_bias_correction_kl else kl)
            losses.append(config.beta * kls[-1] - torch.min(ratio * advantage, clipped * advantage))
        loss = {
            "dapo": torch.cat(losses).mean(),
            "grpo": sum(each.mean() for each in losses) / len(answers),
            "dr_grpo": torch.cat(losses).sum() / (len(answers) * 6),
        }[config.loss_type]
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        logs.append(
            {"loss": loss.item()} | ({"kl": torch.cat(kls).mean().item()} if config.beta else {})
        )
    return model, logs


SPLIT = {"batch_size": 3, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 20, "num_iterations": 2, "epsilon_high": 0.3, "beta": 0.2},
        {"loss_type": "grpo", "scale_rewards": "batch", "mask_truncated_completions": True} | SPLIT,
        {"loss_type": "dr_grpo", "scale_rewards": False, "baseline": "rloo", "micro_batch_size": 1},
        {"importance_sampling_level": "sequence", "num_iterations": 3, "epsilon": 0.05} | SPLIT,
        {"beta": 0.5, "use_bias_correction_kl": False, "num_iterations": 2, "lean_loss": False},
        {"activation_checkpointing": True, "mask_truncated_completions": True} | SPLIT,
    ],
    ids=lambda settings: " ".join(settings),
)
def test_updates_follow_the_formula(base, settings):
    seen = []
    trainer = grpo(base, keeping(seen), rows=ROWS[:4], **settings)
    history = trainer.train().log_history
    model, logs = plain_updates(base, seen, trainer.config)
    torch.testing.assert_close(weights(trainer).cpu(), weights(model), atol=2e-5, rtol=0)
    assert len(seen) == 4 and trainer.total_steps == len(logs)
    for record, expected in zip(history, logs, strict=True):
        assert {key: record[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert (history[-1]["clip_ratio"] > 0) == (len(logs) > 1)


def test_answers_from_elsewhere_bring_their_probabilities_and_the_tokens_to_leave_out(base):
    def serve(trainer, result, prompts, count):
        return [
            [
                Completion(
                    [n + 1, 8, 9, 256], None, [True, False, True, True], [-6, 0, -5.5, -n - 4]
                )
                for n in range(count)
            ]
            for _ in prompts
        ]

    seen = []
    trainer = grpo(
        base,
        ("post-sample", serve),
        keeping(seen),
        rows=ROWS[:4],
    )
    (record,) = trainer.train().log_history
    model, _ = plain_updates(base, seen, trainer.config)
    torch.testing.assert_close(weights(trainer).cpu(), weights(model), atol=2e-5, rtol=0)
    assert record["completions/mean_length"] == 3 and record["completions/clipped_ratio"] == 0
    assert record["entropy"] == pytest.approx(17 / 3) and record["clip_ratio"] > 0


def test_the_log_and_the_file_of_answers(base):
    def short(completions, **columns):
        return [None if len(text) > 3 else 1 for text in completions]

    seen, given = [], {"eval_data": ROWS[4:]}
    settings = {"reward_funcs": [evens, short], "reward_weights": [2, -1], "batch_size": 2}
    settings |= {"gradient_accumulation_steps": 2, "metric_for_best": "reward", "output_dir": "run"}
    trainer = grpo(base, keeping(seen), rows=ROWS[:4], given=given, **settings)
    untrained = copy.deepcopy(trainer.model).cpu()
    record = trainer.train().log_history[-1]
    for prefix, groups, model in (
        ("", seen[:4], untrained),
        ("eval_", seen[4:], trainer.model.cpu()),
    ):
        answers = [(prompt, answer) for prompt, group in groups for answer in group]
        first = [evens([answer.ids], [prompt.row["sum"]])[0] for prompt, answer in answers]
        total = [2 * r - (len(a.content) <= 3) for r, (_, a) in zip(first, answers, strict=True)]
        logits = [
            model(torch.tensor([p.ids + a.ids])).logits[0, len(p.ids) - 1 : -1] for p, a in answers
        ]
        expected = {
            "reward": statistics.mean(total),
            "reward_std": statistics.stdev(total),
            "rewards/evens/mean": statistics.mean(first),
            "rewards/short/mean": 1,
            "completions/mean_length": statistics.mean(len(a.ids) for _, a in answers),
            "completions/clipped_ratio": statistics.mean(
                a.ids[-1] not in STOPS for _, a in answers
            ),
            "frac_reward_zero_std": statistics.mean(
                len(set(total[n : n + 4])) == 1 for n in range(0, len(total), 4)
            ),
            "entropy": torch.distributions.Categorical(logits=torch.cat(logits))
            .entropy()
            .mean()
            .item(),
        }
        assert {key: record[prefix + key] for key in expected} == pytest.approx(expected, abs=1e-4)
    lines = [json.loads(line) for line in Path("run/completions.jsonl").read_text().splitlines()]
    assert [(line["split"], line["prompt"], line["completion"]) for line in lines] == [
        (split, prompt.row["prompt"], answer.content)
        for split, (prompt, group) in (("train", seen[0]), ("eval", seen[4]))
        for answer in group
    ]


def test_answers_do_not_depend_on_the_split_and_differ_between_epochs_and_equal_rows(base):
    def answers(**settings):
        seen = []
        grpo(base, keeping(seen), rows=ROWS[:1] * 5, epochs=2, learning_rate=0, **settings).train()
        return [str([answer.ids for answer in group]) for _, group in seen]

    whole = answers(batch_size=5)
    assert whole == answers(batch_size=2, gradient_accumulation_steps=2) and len(set(whole)) == 10
    assert not set(whole) & set(answers(seed=1))


def test_an_update_without_any_advantage_or_label_changes_nothing(base):
    def cut(trainer, result):
        return [[Completion(a.ids, is_cut=True) for a in group] for group in result]

    for trainer in (
        grpo(base, rows=ROWS[1:2]),
        grpo(base, ("post-sample", cut), loss_type="grpo", mask_truncated_completions=True),
    ):
        before = weights(trainer)
        assert trainer.train().log_history[-1]["loss"] == 0 and weights(trainer).equal(before)


def test_answers_that_no_function_judges_have_no_advantage_and_no_part_in_the_baseline(base):
    rewards = torch.tensor([[1, math.nan, 3], [math.nan, 5, math.nan], [math.nan] * 3])
    found = grpo(base, baseline="rloo").advantages(rewards) * (2**0.5 + 1e-4)
    assert found.flatten().tolist() == pytest.approx([-2, 0, 2] + [0] * 6)


def stop(trainer):
    raise RuntimeError("killed")


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "iterations"), [(False, 3), (True, 1)])
def test_a_run_that_fails_again_and_again_ends_with_the_same_bits(base, lora, iterations):
    def build(run, *callbacks):
        adapters = [LoRA(dropout=0.1)] if lora else []
        settings = {"batch_size": 2, "gradient_accumulation_steps": 2, "optimizer": "adamw"}
        settings |= {"learning_rate": 0.01, "beta": 0.1, "epochs": 2, "scheduler": "linear"}
        settings |= {"shuffle": True, "save_every": 1, "num_iterations": iterations}
        return grpo(base, *adapters, *callbacks, rows=ROWS[:5], output_dir=run, **settings)

    def timeless(run):
        return [
            {k: v for k, v in r.items() if not re.search("second|memory", k)} for r in records(run)
        ]

    whole = build("whole")
    assert whole.train().global_step == 4 * iterations
    for step in sorted({1, 2 * iterations - 1, 2 * iterations}):
        with pytest.raises(RuntimeError, match="killed"):
            build("parts", at_step(step, stop, "post-backward")).train()
    resumed = build("parts")
    resumed.train()
    assert weights(resumed).equal(weights(whole)) and timeless("parts") == timeless("whole")
    assert (
        Path("parts/completions.jsonl").read_text() == Path("whole/completions.jsonl").read_text()
    )


def test_a_stream_resumes_between_iterations(base):
    def train(run, steps):
        settings = {"streaming": True, "num_iterations": 2, "batch_size": 2, "save_at_end": True}
        trainer = grpo(
            base, output_dir=run, max_steps=steps, gradient_accumulation_steps=2, **settings
        )
        assert trainer.train().global_step == steps
        return weights(trainer)

    train("parts", 3)
    assert train("parts", 5).equal(train("whole", 5))


def test_a_chat_that_ends_with_the_assistant_is_continued_and_none_loses_its_system_message(base):
    turns = [{"role": role, "content": "x"} for role in ("system", "user", "assistant")]
    trainer = grpo(base, rows=[{"prompt": turns}])
    ids = trainer.train_dataloader.dataset[0]["input_ids"]
    assert trainer.tokenizer.decode(ids).endswith("x<|end|>\n<|turn|>assistant\nx")
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    with pytest.raises(DataError, match="leaves out the system message"):
        grpo(base, rows=[{"prompt": turns[:2]}], chat_template=template)


def test_a_template_that_reads_only_parts_gets_the_question(base):
    template = "{% for m in messages %}Q: {% for part in m.content | selectattr('type') %}"
    template += "{{ part.text }}{% endfor %}{% endfor %}{{ ' A:' if add_generation_prompt }}"
    rows, samples = (
        [{"prompt": [{"role": "user", "content": "Why?"}]}],
        GenerateSamples(["Why?"], 8),
    )
    trainer = grpo(base, samples, rows=rows, chat_template=template, output_dir="run")
    ids = trainer.train_dataloader.dataset[0]["input_ids"].tolist()
    assert trainer.tokenizer.decode(ids) == "Q: Why? A:"
    read = []
    trainer.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, x: read.extend(x[0].tolist())
    )
    trainer.save()
    assert ids in read


def test_stored_answers_are_not_dealt_out_to_other_batches(base):
    settings = {"num_iterations": 2, "output_dir": "run", "save_at_end": True}
    grpo(base, max_steps=1, **settings).train()
    with pytest.raises(CheckpointError, match="answers for batch_size 4, gradient_acc"):
        grpo(base, max_steps=3, batch_size=2, **settings).train()
    assert grpo(base, max_steps=3, **settings).train().global_step == 3


def test_reward_functions_get_what_trl_gives_them(base):
    calls, loops = [], set()

    def note(tag, prompts, completions, completion_ids, **columns):
        calls.append((copy.deepcopy(prompts), completions, completion_ids, columns))
        prompts[0].clear()
        return torch.ones(len(prompts))

    async def waits(completions):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [True] * len(completions)

    Path("mine.py").write_text("def two(prompts, **_):\n    return [2] * len(prompts)\n")
    turns = [{"role": "user", "content": "Hi"}]
    rows = [{"prompt": turns, "label": "x", "question": "?", "Gold Answer": [1]}, {"prompt": turns}]
    functions = [functools.partial(note, "tag"), waits, waits, "mine.py:two"]
    seen, settings = [], {"reward_funcs": functions, "batch_size": 1, "epochs": 2}
    trainer = grpo(base, keeping(seen), rows=rows, **settings)

    async def in_a_notebook():
        return trainer.train().log_history[-1]

    record = asyncio.run(in_a_notebook())
    assert record["reward"] == 5 and len(loops) == 1
    assert {"rewards/note/mean", "rewards/waits_2/mean", "rewards/two/mean"} < set(record)
    prompts, completions, ids, columns = calls[2]
    decode = functools.partial(trainer.tokenizer.decode, skip_special_tokens=True)
    assert prompts == [turns] * 4 and ids == [answer.ids for answer in seen[2][1]]
    assert completions == [[{"role": "assistant", "content": decode(each)}] for each in ids]
    assert columns["Gold Answer"] == [[1]] * 4 and calls[3][3]["label"] == [None] * 4
    assert (
        trainer.tokenizer.decode(seen[0][0].ids) == "<|turn|>user\nHi<|end|>\n<|turn|>assistant\n"
    )
    assert f"{Path('mine.py').resolve()}:two" in trainer.dump_config()
    assert [len(group) for group in trainer.predict(rows)] == [4, 4]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([0] * 15, "judge returned 15 rewards for the 16 answers .*rows.jsonl.* 1\\."),
        (1.0, "judge returned 1.0 for the 16 answers"),
        ([0] * 9 + [math.nan] * 7, "judge returned nan for an answer to .*rows.jsonl.* 3\\."),
        ([math.inf] * 16, "judge returned inf"),
        (["1"] * 16, "judge returned '1'"),
    ],
)
def test_a_wrong_reward_names_its_function_and_row(base, result, message):
    def judge(**columns):
        return result

    with pytest.raises(TrainingError, match=message):
        grpo(base, reward_funcs=[evens, judge]).train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_funcs": []}, "Set reward_funcs"),
        ({"reward_funcs": lambda solution: []}, "'solution'.* can ask for .*sum"),
        ({"reward_weights": [1, 2]}, "one weight for each"),
        ({"num_generations": 1}, "num_generations"),
        ({"packing": True}, "Remove packing"),
    ],
)
def test_settings_that_cannot_work_are_refused(base, settings, message):
    with pytest.raises(ConfigError, match=message):
        grpo(base, **settings).train()


@pytest.mark.parametrize(
    ("event", "change", "message"),
    [
        ("post-sample", lambda _, result: result[1:], "a group for each of its 4 prompts"),
        ("post-sample", lambda _, result: [[[1]] * 4] * 4, "a list of 4 Completion"),
        ("post-sample", lambda _, result: [[Completion([999])] * 4] * 4, "not among the model's"),
        ("post-sample", lambda _, result: [[Completion([1], learnt=[])] * 4] * 4, "not as long"),
        ("post-rewards", lambda _, result: {"more": [1.0]}, "more finite values of the shape"),
        ("post-advantages", lambda _, result: result * math.nan, "finite values"),
    ],
)
def test_wrong_results_of_stages_are_refused(base, event, change, message):
    with pytest.raises(TrainingError, match=message):
        grpo(base, (event, change)).train()


def test_max_length_holds_for_prompt_and_answer_together(base):
    seen = []
    grpo(base, keeping(seen), max_length=17).train()
    assert [prompt.row["sum"] for prompt, _ in seen] == [0, 2, 8, 10]
    assert max(len(prompt.ids + answer.ids) for prompt, group in seen for answer in group) == 17
    with pytest.raises(DataError, match="the prompt has 600 tokens"):
        grpo(base, rows=[{"prompt": "x" * 600}])
    with pytest.raises(DataError, match="without its `image`"):
        grpo(base, rows=[{"prompt": "x", "image": "cat.png"}])


@pytest.mark.parametrize("callbacks", [[], ["LoRA"]])
def test_an_exported_reward_model_scores_as_it_did_in_its_own_run(base, callbacks):
    pairs = [{"prompt": ROWS[0]["prompt"], "chosen": "1", "rejected": "no"}]
    recipe = {"trainer": "reward", "model": base, "output_dir": "judge", "progress": False}
    judge = build_trainer(
        recipe | {"callbacks": callbacks, "learning_rate": 0.01}, train_data=pairs
    )
    judge.train()
    trainer = grpo(base, reward_funcs=["judge/exports/step-1"])
    prompts = next(iter(trainer.train_dataloader))["prompts"][:1]
    found = trainer.rewards(prompts, [[Completion([], content=text) for text in ("1", "no", "")]])
    torch.testing.assert_close(found["step-1"][:, :2], judge.predict(pairs))
    with pytest.raises(ConfigError, match="no head that scores"):
        grpo(base, reward_funcs=[base])


def test_the_reward_rises(base):
    settings = {"optimizer": "adamw", "learning_rate": 0.03, "epochs": 20, "log_every": 5}
    first, *_, last = grpo(base, rows=ROWS[:1], num_generations=32, **settings).train().log_history
    assert first["reward"] < 0.7 and last["reward"] > 0.9
