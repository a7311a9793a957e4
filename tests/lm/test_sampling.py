"""The sampler, against passes over whole rows and arithmetic by hand."""

import math

import peft
import pytest
import torch
import transformers
from tiny_lm import make_tokenizer, random_model

from callback_trainer import ConfigError, TrainingError
from callback_trainer.lm import Completion, Sampler
from callback_trainer.lm.sampling.policy import Policy

PROMPTS = [[5, 9, 77, 3, 21, 8, 40], [11], [200, 100, 50], [7, 7, 9]]
MODELS = {
    "llama": lambda: random_model(num_key_value_heads=1),
    "gpt2": lambda: random_model("gpt2"),
    "sliding window": lambda: random_model("mistral", sliding_window=4),
    "recurrent": lambda: random_model("mamba", state_size=4),
    "alibi": lambda: random_model("bloom"),
    "prompt tuning": lambda: peft.get_peft_model(
        random_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
}


def sampler_of(model):
    return Sampler(model, make_tokenizer(), torch.device("cpu"))


def tokens(groups):
    return [[answer.ids for answer in group] for group in groups]


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", MODELS)
def test_each_token_comes_from_the_logits_of_a_plain_pass(kind):
    model, stops = MODELS[kind]().train(), range(0, 258, 6)
    before = torch.get_rng_state()
    groups = sampler_of(model).generate(
        PROMPTS, 6, count=2, temperature=0.7, top_k=3, stop_tokens=stops
    )
    assert model.training and torch.equal(before, torch.get_rng_state())
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for answer in group:
            logits = model.eval()(input_ids=torch.tensor([prompt + answer.ids])).logits
            logits = logits[0, -len(answer.ids) - 1 : -1] / 0.7
            entropies = torch.distributions.Categorical(logits=logits).entropy()
            assert answer.entropies == pytest.approx(entropies.tolist(), abs=1e-4)
            assert (logits.topk(3).indices == torch.tensor(answer.ids)[:, None]).any(1).all()
            assert not set(answer.ids[:-1]) & set(stops)
            assert answer.is_cut == (answer.ids[-1] not in stops)
            assert len(answer.ids) == 6 or not answer.is_cut


def test_an_answer_depends_on_its_seed_alone_and_not_on_the_saved_generation_config():
    model = random_model()
    sampler = sampler_of(model)
    together = tokens(sampler.generate(PROMPTS, 8, count=3, seeds=range(4)))
    assert len({tuple(ids) for group in together for ids in group}) == 12
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0)
    for seed, prompt in enumerate(PROMPTS):
        assert tokens(sampler.generate([prompt], 8, count=2, seeds=[seed])) == [together[seed][:2]]
    model.generation_config.eos_token_id = [together[0][0][2]]
    assert tokens(sampler.generate(PROMPTS[:1], 8, seeds=[0])) == [[together[0][0][:3]]]


def test_a_prompt_is_read_once_and_finished_rows_are_dropped():
    model, shapes = random_model(), []
    sampler = sampler_of(model)
    sampler.generate([[1]], 1)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    (group,) = sampler.generate(PROMPTS[:1], 9, count=8, stop_tokens=range(80))
    unfinished = [sum(len(answer.ids) > step for answer in group) for step in range(1, 9)]
    assert shapes == [(1, 7), *((rows, 1) for rows in unfinished if rows)]


def test_answers_end_with_the_models_positions():
    sampler = sampler_of(random_model("gpt2", max_position_embeddings=10))
    groups = sampler.generate([[1] * 7, [2], [3] * 10], 5, stop_tokens=[])
    assert [(len(one.ids), one.is_cut) for (one,) in groups] == [(3, True), (5, True), (0, True)]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (3, 1), (0, 0.8), (4, 0.6), (99, 0.01)])
def test_tokens_come_as_often_as_transformers_would_draw_them(top_k, top_p):
    logits = torch.tensor([[-math.inf, 0.3, 2.0, -1.0, 1.1, 0.7, -math.inf]])
    scores = transformers.TopKLogitsWarper(top_k or 99)(None, logits / 1.5)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
    drawn, _ = Policy(1.5, top_k, top_p).draw(logits.expand(2000, -1), torch.linspace(0, 1, 2000))
    shares = drawn.bincount(minlength=7) / 2000
    torch.testing.assert_close(shares, expected, atol=1e-3, rtol=0)
    assert torch.equal(shares == 0, expected == 0)


def test_what_cannot_be_sampled_is_refused():
    model = random_model()
    with pytest.raises(ConfigError, match="at least one token"):
        sampler_of(model).generate([[]], 2)
    with pytest.raises(ConfigError, match="top_p above 0"):
        sampler_of(model).generate([[1]], 2, top_p=0)
    model.lm_head.weight.data[3] = math.nan
    with pytest.raises(TrainingError, match="not finite"):
        sampler_of(model).generate([[1]], 2)
    # A log of greedy answers must not end a run that a rollback could save.
    assert len(sampler_of(model).generate([[1]], 2, temperature=0)[0][0].ids) == 2


def test_parts_of_an_answer_add_up():
    call, result = (
        Completion([1], False, log_probabilities=[-1.0]),
        Completion([2, 3], learnt=False),
    )
    whole = call + result + Completion([4], is_cut=True)
    assert (whole.ids, whole.learnt, whole.is_cut) == ([1, 2, 3, 4], [1, 0, 0, 1], True)
    assert whole.log_probabilities == pytest.approx([-1, *[math.nan] * 3], nan_ok=True)
