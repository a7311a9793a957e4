"""What is measured of a model at the start, and what the trainer then does."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_lm import PAIRS, causal_lm, random_model

from callback_trainer import ConfigError, LoRA
from callback_trainer._compat import saved_tensors, weight_files
from callback_trainer.lm.loss import packed_attention
from callback_trainer.lm.loss.layout import HostBatch
from callback_trainer.lm.loss.lean import FastPaths, LeanLoss
from callback_trainer.lm.sharded_load import MustLoadWhole, open_pretrained

ROWS = PAIRS[:6]
PACKED = {"packing": True, "max_length": 40}


def one_token_at_a_time(model, rows):
    """The mean loss of the labels, each predicted from a sequence that ends before it."""
    losses = []
    for row in rows:
        for place in (row["labels"] != -100).nonzero()[:, 0]:
            logits = model(input_ids=row["input_ids"][None, :place], use_cache=False).logits
            losses.append(F.cross_entropy(logits[0, -1], row["labels"][place]))
    return torch.stack(losses).mean().item()


def expected_loss(trainer, model=None):
    dataset = trainer.train_dataloader.dataset
    return one_token_at_a_time(model or trainer.model, getattr(dataset, "rows", dataset))


def first_loss(trainer):
    return trainer.train().log_history[0]["loss"]


@pytest.mark.parametrize("settings", [{}, PACKED, {"lean_loss": False}])
def test_a_decoder_that_does_not_shift_learns_the_next_token(tiny, settings):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    model = random_model("bart", dropout=0.0, init_std=0.2, **sizes)
    trainer = causal_lm(tiny, ROWS, given={"model": model}, **settings)
    expected = expected_loss(trainer)
    assert first_loss(trainer) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("precision", "spread"), [("no", 0.02), ("bf16", 0.3)])
def test_a_model_that_sees_later_tokens_is_refused(tiny, precision, spread):
    model = random_model("bert", initializer_range=spread)
    with pytest.raises(ConfigError, match="sees the tokens that it is to predict"):
        causal_lm(tiny, ROWS, given={"model": model}, mixed_precision=precision).train()


def needing_an_input(tiny, model):
    """A trainer whose model cannot run on tokens alone."""
    forward = model.forward

    def with_task(task, input_ids, attention_mask=None, labels=None, use_cache=None):
        return forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)

    model.forward = with_task
    trainer = causal_lm(tiny, ROWS, given={"model": model})
    trainer.add_callback("pre-step", lambda trainer, batch: batch | {"task": 0})
    return trainer, forward


def test_a_model_that_needs_other_inputs_is_measured_on_its_first_batch(tiny):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    unshifted = random_model("bart", dropout=0.0, init_std=0.2, **sizes)
    trainer, forward = needing_an_input(tiny, unshifted)
    expected = expected_loss(trainer, forward)
    assert first_loss(trainer) == pytest.approx(expected, rel=1e-5)

    trainer, _ = needing_an_input(tiny, random_model("bert", initializer_range=0.2))
    with pytest.raises(ConfigError, match="sees the tokens that it is to predict"):
        trainer.train()


def test_a_task_that_does_not_use_the_models_own_loss_needs_none_that_runs(tiny):
    model = random_model("llama")
    forward = model.forward

    def without_a_loss(input_ids, attention_mask=None, labels=None, use_cache=None):
        if labels is not None:
            raise ValueError("The loss needs an image.")
        return forward(input_ids=input_ids, attention_mask=attention_mask)

    model.forward = without_a_loss
    pairs = [{"prompt": "Is it?", "chosen": "Yes.", "rejected": "No."}]
    trainer = causal_lm(tiny, pairs, given={"model": model}, trainer="dpo")
    assert first_loss(trainer) == pytest.approx(math.log(2))


@pytest.mark.parametrize("settings", [{}, PACKED])
def test_perplexity_is_that_of_the_tokens_alone(tiny, settings):
    router = {"output_router_logits": True, "router_aux_loss_coef": 0.1, "num_local_experts": 2}
    given = {"model": random_model("mixtral", **router), "eval_data": ROWS}
    trainer = causal_lm(tiny, ROWS, given=given, learning_rate=0, **settings)
    expected, (record,) = expected_loss(trainer), trainer.train().log_history
    assert record["loss"] > expected + 0.1
    found = [record["perplexity"], record["eval_perplexity"]]
    assert found == pytest.approx([math.exp(expected)] * 2, rel=1e-4)


def test_rows_are_kept_apart_in_a_model_that_mixes_tokens_in_a_way_of_its_own(tiny):
    model = random_model()
    model.model.norm.register_forward_hook(lambda *call: call[2] + 0.1 * call[2].cumsum(1))
    trainer = causal_lm(tiny, ROWS, given={"model": model}, **PACKED)
    expected = expected_loss(trainer)
    assert first_loss(trainer) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("settings", [{}, PACKED])
def test_a_model_that_padding_changes_gets_none(tiny, settings):
    model = random_model()
    model.model.norm.register_forward_hook(lambda *call: call[2] * call[2].shape[1] / 10)
    trainer = causal_lm(tiny, ROWS, given={"model": model}, **settings)
    (batch,), dataset = trainer.train_dataloader, trainer.train_dataloader.dataset
    total = sum(
        model(row["input_ids"][None], labels=row["labels"][None]).loss * (row["labels"] >= 0).sum()
        for row in getattr(dataset, "rows", dataset)
    )
    torch.testing.assert_close(trainer.loss(batch) * trainer.count_labels(batch), total)
    torch.testing.assert_close(-trainer.log_probabilities(batch).sum(), total)


def test_a_quantised_model_trains_only_with_adapters(tiny):
    def job(*callbacks):
        model = random_model()
        model.is_quantized = True
        return causal_lm(tiny, ROWS, *callbacks, given={"model": model})

    with pytest.raises(ConfigError, match="quantised weights cannot learn"):
        job().train()
    assert job(LoRA()).train().global_step == 1


@pytest.mark.parametrize("task", ["causal-lm", "dpo"])
def test_probes_leave_no_trace(tiny, task):
    model, seen = random_model(attention_dropout=0.5), {}
    model.model.norm.eval()
    model.register_buffer("passes", torch.zeros(()))

    @model.register_forward_pre_hook
    def count(module, args):
        module.passes += module.training

    def before(trainer):
        seen["generator"] = torch.get_rng_state()

    callbacks = [("post-create-scheduler", before), ("pre-loss", lambda trainer: seen.clear())]
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}] if task == "dpo" else ROWS
    causal_lm(tiny, rows, *callbacks, given={"model": model}, trainer=task)
    assert seen["generator"].equal(torch.get_rng_state()) and model.passes == 0
    assert [module for module in model.modules() if not module.training] == [model.model.norm]


def rows_apart(query, key, value, bounds, scale):
    """Causal attention within each row of tensors that are (tokens, heads, width)."""
    parts = (
        F.scaled_dot_product_attention(
            *(part[start:end].transpose(0, 1) for part in (query, key, value)),
            is_causal=True,
            scale=scale,
        )
        for start, end in itertools.pairwise(bounds.tolist())
    )
    return torch.cat([part.transpose(0, 1) for part in parts])


def as_on_a_gpu(trainer):
    (batch,), paths = trainer.train_dataloader, FastPaths(True, True)
    lean = LeanLoss(trainer.model, paths, trainer.device, sharded=True, checkpointed=False)
    assert len(batch["input_ids"]) > 1
    loss = lean.mean(HostBatch(batch, trainer.on_host))
    assert paths == FastPaths(True, True)
    return loss.item()


def test_flash_attention_is_told_where_rows_begin(tiny):
    def flash(module, query, key, value, mask, scaling, cu_seq_lens_q=None, **_):
        sequences, _, length, _ = query.shape
        bounds = torch.arange(sequences + 1) * length if cu_seq_lens_q is None else cu_seq_lens_q
        tokens = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
        return rows_apart(*tokens, bounds, scaling).unflatten(0, (sequences, -1)), None

    transformers.AttentionInterface.register("flash_on_the_cpu", flash)
    transformers.AttentionMaskInterface.register("flash_on_the_cpu", lambda **_: None)
    model = random_model()
    model.config._attn_implementation = "flash_on_the_cpu"
    trainer = causal_lm(tiny, ROWS, given={"model": model}, **PACKED)
    assert trainer.scores_in_one_pass
    assert as_on_a_gpu(trainer) == pytest.approx(expected_loss(trainer, random_model()), rel=1e-5)


@pytest.mark.parametrize("has_kernel", [False, True])
def test_packed_rows_need_no_dense_mask(tiny, monkeypatch, has_kernel):
    def varlen_attn(query, key, value, bounds, same, longest, also, *, scale, window_size):
        assert window_size == (-1, 0) and longest == bounds.diff().max()
        calls.append("varlen")
        return rows_apart(query, key, value, bounds, scale)

    trainer, calls = causal_lm(tiny, ROWS, given={"model": random_model()}, **PACKED), []
    expected = expected_loss(trainer)
    monkeypatch.setattr(packed_attention, "_has_varlen_kernel", lambda *_: has_kernel)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", None)
    assert as_on_a_gpu(trainer) == pytest.approx(expected, rel=1e-5)
    assert calls == ["varlen"] * 2 * has_kernel


@pytest.mark.gpu
def test_float32_on_a_gpu_does_not_ask_for_grouped_attention(tiny, monkeypatch):
    model, attend, asked = random_model(num_key_value_heads=1), F.scaled_dot_product_attention, []
    trainer = causal_lm(tiny, ROWS, given={"model": model}, device="cuda")
    expected = expected_loss(trainer, random_model(num_key_value_heads=1))

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is attend:
                asked.append(args[0].shape == args[1].shape)
            return func(*args, **kwargs or {})

    (batch,) = trainer.train_dataloader
    with Watch():
        loss = trainer.loss({key: tensor.cuda() for key, tensor in batch.items()})
    assert asked and all(asked) and loss.item() == pytest.approx(expected, rel=1e-4)


def test_a_renamed_private_name_costs_only_a_shortcut(tiny, monkeypatch):
    monkeypatch.setattr(saved_tensors, "_CHEAP", {"RenamedBackward": (torch.mul, ("self",))})
    monkeypatch.setattr(saved_tensors, "_hooks_getter", saved_tensors._hooks_getter.__wrapped__)
    monkeypatch.setattr("callback_trainer._compat.language_models.find", lambda path: None)
    trainer = causal_lm(tiny, ROWS, given={"model": random_model()}, **PACKED)
    expected = expected_loss(trainer)
    assert not trainer.scores_in_one_pass
    assert first_loss(trainer) == pytest.approx(expected, rel=1e-5)
    monkeypatch.setattr(weight_files, "_RULES", ("core_model_loading:Renamed",))
    with pytest.raises(MustLoadWhole, match="this version of transformers"):
        open_pretrained(transformers.AutoModelForCausalLM, tiny)
