"""The distill trainer, against the formula and a plain loop."""

import functools

import pytest
import torch
import transformers
from formulas import SPLITS, THREE_STEPS, answer_logits, assert_resumes_exactly, assert_trains_like
from support import ROOT
from tiny_lm import END, PAIRS, causal_lm, make_llama, make_model, make_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from callback_trainer import ConfigError, LoRA, build_trainer
from callback_trainer.lm import Sampler
from callback_trainer.lm.loss import chunked_ce

ROWS = PAIRS[3:9]
SOFT_CAP = {"kind": "gemma2", "final_logit_softcapping": 2.0}
ROUTER_LOSS = {"kind": "mixtral", "num_local_experts": 2, "output_router_logits": True}


def distill(rows, *callbacks, **settings):
    settings = {"trainer": "distill", "teacher": "teacher"} | settings
    return causal_lm("base", rows, *callbacks, **settings)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_ce, "_CPU_CHUNK", 0)
    monkeypatch.setattr(chunked_ce, "_FEWEST_ROWS", 5)


@pytest.fixture
def models():
    make_model("base")
    make_llama("teacher", hidden_size=24)


def mean_divergence(config, student, teacher, sequences):
    def predictions(model):
        logits = torch.cat([answer_logits(model, *sequence) for sequence in sequences])
        return torch.distributions.Categorical(logits=logits[:, :258] / config.temperature)

    pair = predictions(teacher), predictions(student)
    pair = pair if config.divergence == "forward_kl" else pair[::-1]
    return {"loss": torch.distributions.kl_divergence(*pair).mean()}


@pytest.mark.parametrize(
    ("teacher", "callbacks", "settings"),
    [
        ({}, [], SPLITS[0]),
        ({}, [], SPLITS[1] | {"divergence": "reverse_kl", "temperature": 2.0}),
        ({}, [], {"lean_loss": False, "temperature": 0.5}),
        ({}, [], {"lean_loss": False, "packing": True, "max_length": 64}),
        ({}, [], {"packing": True, "max_length": 64}),
        ({"vocab_size": 300}, [LoRA()], {"activation_checkpointing": True}),
        (SOFT_CAP, [LoRA()], {"divergence": "reverse_kl"}),
        (ROUTER_LOSS, [], {}),
    ],
)
def test_training_follows_the_formula(teacher, callbacks, settings):
    make_model("base", dropout=0.3)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(
        make_llama("teacher", hidden_size=24, **teacher)
    )
    trainer = distill(ROWS, *callbacks, **THREE_STEPS | settings)
    sequences = [trainer.tokenizer([r["prompt"], r["completion"] + END]).input_ids for r in ROWS]
    assert_trains_like(
        trainer, lambda model, _: mean_divergence(trainer.config, model, teacher, sequences)
    )


@pytest.mark.parametrize(
    ("rows", "callbacks", "split"),
    [(ROWS, [], SPLITS[0]), ([{"prompt": row["prompt"]} for row in ROWS], [LoRA()], SPLITS[1])],
)
def test_on_policy_follows_the_formula_on_the_students_samples(models, rows, callbacks, split):
    settings = {"on_policy": True, "max_completion_length": 5, "max_length": 24, "seed": 7}
    settings |= {"divergence": "reverse_kl", "temperature": 0.8}
    trainer = distill(rows, *callbacks, **THREE_STEPS | settings | split)
    teacher = transformers.AutoModelForCausalLM.from_pretrained("teacher")
    prompts, steps = trainer.tokenizer([row["prompt"] for row in ROWS]).input_ids, iter(range(3))

    def formula(model, _):
        sampler, step, sequences = Sampler(model, trainer.tokenizer, model.device), next(steps), []
        for prompt in prompts:
            seeds, room = [(7, step, *prompt)], min(5, 24 - len(prompt))
            ((answer,),) = sampler.generate([prompt], room, temperature=0.8, seeds=seeds)
            sequences.append((prompt, answer.ids))
        return mean_divergence(trainer.config, model, teacher, sequences)

    assert_trains_like(trainer, formula)


def test_on_policy_answers_a_chats_last_question_also_in_evaluation(models):
    turns = [{"role": role, "content": "hi"} for role in ("user", "assistant") * 2]
    rows, seen = [{"messages": turns}, {"prompt": turns[:3]}], []
    note = "pre-loss", lambda trainer, batch: seen.append(batch)
    settings = {"on_policy": True, "max_completion_length": 1, "given": {"eval_data": rows}}
    trainer = distill(rows, note, **settings)
    trainer.evaluate()
    options = {"add_generation_prompt": True, "return_dict": False}
    prompt = trainer.tokenizer.apply_chat_template(turns[:3], **options)
    assert seen[0]["input_ids"][:, :-1].tolist() == [prompt] * 2
    assert (seen[0]["labels"] >= 0).sum(1).tolist() == [1, 1]


@pytest.mark.parametrize("settings", [{}, {"on_policy": True, "max_completion_length": 3}])
def test_a_resume_is_exact(models, settings):
    settings = settings | {"batch_size": 2, "epochs": 2, "log_every": 1}
    assert_resumes_exactly(functools.partial(distill, ROWS, **settings))


class Logits(TorchDispatchMode):
    """Notes the most rows of logits in one tensor, of those with the tests' vocabulary."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (258,):
            self.most = max(self.most, result.numel() // 258)
        return result


@pytest.mark.parametrize("lean", [True, False])
def test_neither_models_logits_are_held_whole(models, lean):
    trainer = distill([row | {"completion": "a" * 50} for row in ROWS], lean_loss=lean)
    (batch,), kept = trainer.train_dataloader, []

    def keep(tensor):
        kept.append(tensor.numel() // 258 if tensor.shape[-1:] == (258,) else 0)
        return tensor

    with Logits() as logits:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = trainer.loss(batch)
        loss.backward()
    widest_head = 24  # whose weight has the same shape as that many rows of logits
    assert (max(logits.most, sum(kept)) <= widest_head) == lean


def test_a_teacher_with_another_vocabulary_is_refused(models):
    with pytest.raises(ConfigError, match="another vocabulary .* '<new>'"):
        distill(ROWS, added_tokens=["<new>"])
    make_tokenizer(markers=("<|other|>",)).save_pretrained("teacher")  # of the same size
    with pytest.raises(ConfigError, match="another vocabulary"):
        distill(ROWS)


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        ([{"text": "abc"}], {"on_policy": True}, "line 1: on_policy needs a prompt"),
        ([{"prompt": "abc"}], {}, "a row needs"),
        (ROWS, {"on_policy": True, "packing": True}, "Remove packing"),
        (ROWS, {"max_completion_length": 3}, "is for `on_policy: true`"),
        (ROWS, {"teacher": "./missing"}, "Cannot load .*missing"),
    ],
)
def test_mistakes_are_refused(models, rows, settings, words):
    with pytest.raises(ConfigError, match=words):
        distill(rows, **settings)


def test_the_example_on_tiny_models(models):
    overrides = ["model=teacher", "teacher=base", "output_dir=run", "learning_rate=1e-2"]
    overrides += ["log_every=1", "max_completion_length=4"]
    first, *_, last = build_trainer(ROOT / "examples/distill.yaml", overrides).train().log_history
    assert last["eval_loss"] < first["loss"] and "perplexity" not in last
