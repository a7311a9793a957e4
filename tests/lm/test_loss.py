"""The lean loss and packing, against each model's own loss and gradients."""

import random

import peft
import pytest
import torch
from support import weights
from tiny_lm import causal_lm, make_llama, random_model
from torch.multiprocessing.reductions import StorageWeakRef

from callback_trainer import LoRA, PrecisionChecker
from callback_trainer._compat.saved_tensors import fewer_activations
from callback_trainer.lm.data.packing import best_fit
from callback_trainer.lm.loss import chunked_ce
from callback_trainer.lm.loss.layout import HostBatch
from callback_trainer.lm.loss.lean import FastPaths, LeanLoss

ROWS = [{"prompt": "ab" * n, "completion": "cdefg"[: 1 + n % 5]} for n in (1, 40, 2, 3, 17, 3)]
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [9.0] * 4,
    "original_max_position_embeddings": 32,
}


def with_peft(config):
    return peft.get_peft_model(random_model(), config)


def with_extra_loss():
    def add(module, args, output):
        if output.loss is not None:
            output.loss += 1

    model = random_model()
    model.register_forward_hook(add)
    return model


def with_banned_token():
    model = random_model()
    model.lm_head.register_forward_hook(lambda *a: a[2].index_fill(2, torch.tensor([0]), -1e4))
    return model


# For each: how to make it, and whether the lean loss takes it.
MODELS = {
    "tied": (lambda: random_model(tie_word_embeddings=True, num_key_value_heads=1), True),
    "eager attention": (lambda: random_model(attn_implementation="eager"), True),
    "soft cap": (lambda: random_model("gemma3_text", final_logit_softcapping=0.5), True),
    "logit scale": (lambda: random_model("cohere", logit_scale=0.3), True),
    "logit divisor": (lambda: random_model("granite", logits_scaling=3.0), True),
    "head with a bias": (lambda: random_model("phi"), True),
    "sliding window": (lambda: random_model("mistral", sliding_window=8), True),
    "convolutions": (lambda: random_model("lfm2", layer_types=["conv", "full_attention"]), True),
    "rope by length": (
        lambda: random_model(
            "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=32
        ),
        True,
    ),
    "positions from 257": (lambda: random_model("roberta", is_decoder=True, **NO_DROPOUT), True),
    "experts": (lambda: random_model("mixtral", **EXPERTS), True),
    "adapter on the head": (
        lambda: with_peft(peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)),
        True,
    ),
    "router loss": (lambda: random_model("mixtral", output_router_logits=True, **EXPERTS), False),
    "prompt tuning": (
        lambda: with_peft(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        False,
    ),
    "more than cross-entropy": (with_extra_loss, False),
    "logits changed by index": (with_banned_token, False),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_ce, "_CPU_CHUNK", 0)
    monkeypatch.setattr(chunked_ce, "_FEWEST_ROWS", 5)


def assert_same_gradients(model, ours, own, tolerance=1e-5):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    torch.testing.assert_close(ours, own, atol=tolerance, rtol=tolerance)
    found, expected = (torch.autograd.grad(3 * loss, trained) for loss in (ours, own))
    torch.testing.assert_close(found, expected, atol=10 * tolerance, rtol=10 * tolerance)


def each_row_alone(model, rows):
    return [model(row["input_ids"][None], labels=row["labels"][None]).loss for row in rows]


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradients_are_the_models_own(llama, name):
    make, is_lean = MODELS[name]
    trainer = causal_lm(llama, ROWS, given={"model": make()})
    batch, widths = next(iter(trainer.train_dataloader)), []
    with trainer.model.get_output_embeddings().register_forward_hook(
        lambda module, args, logits: widths.append(logits.shape[1])
    ):
        loss = trainer.loss(batch)
    assert (max(widths) == 1) == is_lean
    assert_same_gradients(trainer.model, loss, trainer.model(**batch).loss)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "router loss"])
@pytest.mark.parametrize("lean_loss", [True, False])
def test_a_packed_row_has_its_unpacked_loss(llama, name, lean_loss):
    settings = {"packing": True, "max_length": 96, "lean_loss": lean_loss}
    trainer = causal_lm(llama, ROWS, given={"model": MODELS[name][0]()}, **settings)
    (batch,), rows = trainer.train_dataloader, trainer.train_dataloader.dataset.rows
    counts = [(row["labels"] != -100).sum() for row in rows]
    losses = each_row_alone(trainer.model, rows)
    expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert len(batch["input_ids"]) == 2 and trainer.batch_weight(batch) == sum(counts)
    assert_same_gradients(trainer.model, trainer.loss(batch), expected)


@pytest.mark.parametrize("name", ["tied", "sliding window", "convolutions", "soft cap"])
def test_packing_as_a_gpu_or_fsdp_runs_it(llama, name):
    trainer = causal_lm(
        llama, ROWS, given={"model": MODELS[name][0]()}, packing=True, max_length=96
    )
    (batch,), shapes = trainer.train_dataloader, []
    paths = FastPaths(headless=True, shared_sequences=name != "convolutions")
    lean = LeanLoss(trainer.model, paths, trainer.device, sharded=True, checkpointed=False)
    with trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda module, args: shapes.append(args[0].shape)
    ):
        loss = lean.mean(HostBatch(batch, trainer.on_host))
    assert (shapes == [batch["input_ids"].shape]) == (name != "convolutions")
    assert_same_gradients(trainer.model, loss, trainer.loss(batch))


def test_packed_texts_stay_apart_and_long_ones_go_on(llama):
    rows = [{"text": text} for text in ("abcdefghij", "kl", "mno", "p")]
    trainer = causal_lm(llama, rows, packing=True, max_length=7, log_every=1)
    found = {
        trainer.tokenizer.decode(x["input_ids"]).replace("<|end|>", "$"): x["position_ids"].tolist()
        for x in trainer.train_dataloader.dataset
    }
    assert found == {
        "abcdefg": [0, 1, 2, 3, 4, 5, 6],
        "hij$p$": [0, 1, 2, 3, 0, 1],
        "kl$mno$": [0, 1, 2, 0, 1, 2, 3],
    }
    (record,) = trainer.train().log_history
    assert record["tokens_per_second"] / record["samples_per_second"] == pytest.approx(20 / 3)


def test_best_fit_gives_each_row_the_fullest_sequence_with_room():
    draw = random.Random(0)
    for _ in range(50):
        lengths, fills = [draw.randint(1, 20) for _ in range(30)], []
        for length in sorted(lengths, reverse=True):
            fitting = [fill for fill in fills if fill + length <= 20]
            fills.append(length + (fills.pop(fills.index(max(fitting))) if fitting else 0))
        found = torch.bincount(torch.tensor(best_fit(lengths, 20)), torch.tensor(lengths))
        assert sorted(found.tolist()) == sorted(fills)


@pytest.mark.parametrize("callbacks", [[], [LoRA()]], ids=["head trained", "head frozen"])
def test_log_probabilities_may_be_weighted_and_used_twice(llama, callbacks):
    trainer = causal_lm(llama, ROWS, *callbacks, shuffle=False)
    (batch,), factors = trainer.train_dataloader, torch.linspace(-1, 2, len(ROWS))
    own = torch.stack(each_row_alone(trainer.model, trainer.train_dataloader.dataset))
    own = -own * (batch["labels"] != -100).sum(1)
    ours = trainer.log_probabilities(batch)
    ours.sum().backward(retain_graph=True)
    assert_same_gradients(trainer.model, ours @ factors, own @ factors, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_it_is_as_close_to_float32_as_the_models_own(llama, dtype):
    trainer = causal_lm(llama, ROWS)
    (batch,), model = trainer.train_dataloader, trainer.model

    def gradient(loss):
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])

    exact = gradient(model(**batch).loss)
    with torch.autocast("cpu", dtype):
        ours, own = trainer.loss(batch), model(**batch).loss
    assert (gradient(ours) - exact).norm() < 1.5 * (gradient(own) - exact).norm()


def test_no_tensor_holds_all_the_logits(llama):
    trainer = causal_lm(
        llama, [{"text": "abc" * 100}], given={"model": random_model(vocab_size=9000)}
    )
    (batch,), largest = trainer.train_dataloader, [0]

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        trainer.loss(batch).backward()
    assert max(largest) == trainer.model.lm_head.weight.numel() < 300 * 9000


def test_products_are_made_again_and_not_kept():
    inputs, weight = torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)

    def forward():
        gate = torch.nn.functional.silu(inputs)
        product = gate * inputs.sin()
        loss = torch.nn.functional.linear(product, weight).square().sum()
        return loss, [StorageWeakRef(tensor.untyped_storage()) for tensor in (gate, product)]

    plain, kept = forward()
    with fewer_activations():
        (lean, freed), (spoilt, _) = forward(), forward()
    assert [storage.expired() for storage in kept + freed] == [False, False, True, True]
    found, expected = (torch.autograd.grad(loss, (inputs, weight)) for loss in (lean, plain))
    assert all(map(torch.equal, found, expected))
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        spoilt.backward()


@pytest.mark.parametrize("level", [1, 2])
def test_the_precision_checker_changes_no_bit_of_it(level):
    folder = make_llama("model")
    plain, watched = (
        causal_lm(folder, ROWS, *callbacks, batch_size=3)
        for callbacks in ([], [PrecisionChecker(level=level)])
    )
    plain.train()
    watched.train()
    assert torch.equal(weights(plain), weights(watched))
