"""Checkpoints of models with changing buffers, sparse tensors, or adapters."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import (
    TESTS,
    Regression,
    ask,
    at_step,
    config,
    net,
    points,
    python,
    regression,
    torchrun,
    weights,
)
from tiny_lm import PAIRS, causal_lm, make_llama
from torch import nn

from callback_trainer import CheckpointError, LoRA, Trainer

IDS = torch.tensor([[5, 6, 7]])


def assert_same_state(one, other):
    ours, theirs = (getattr(x, "unwrapped_model", x).state_dict() for x in (one, other))
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def assert_resumes(make):
    whole = make(output_dir="whole")
    whole.train()
    make(at_step(2, ask("pause")), output_dir="run").train()
    resumed = make(output_dir="run")
    assert resumed.train().global_step == whole.global_step > 2
    assert_same_state(resumed, whole)
    return resumed


class Remembering(nn.Linear):
    """Has a buffer that grows, one that starts as None, one that appears, and one that goes."""

    def __init__(self, width=1):
        torch.manual_seed(0)
        super().__init__(4, 1)
        self.register_buffer("queue", torch.empty(0))
        self.register_buffer("first", None)
        self.register_buffer("warm_up", torch.ones(2))
        self.register_buffer("fixed", torch.zeros(width))

    def forward(self, x):
        self.queue = torch.cat([self.queue.double(), x[0].double()])
        if self.first is None:
            self.first = x.clone()
        if not hasattr(self, "late"):
            self.register_buffer("late", x.sum().long())
        shift = self.queue.mean() + self.first.mean() + self.late + (self.warm_up is not None)
        self.warm_up = None
        return super().forward(x + shift.float())


def test_buffers_that_change_size_resume_and_export():
    trainer = assert_resumes(lambda *c, **s: regression(*c, model=Remembering(), **s))
    assert load_file(trainer.export() / "model.safetensors")["queue"].shape == (12,)


def test_going_back_takes_buffers_back_to_what_they_were():
    trainer = regression(model=Remembering())
    start = trainer.save("start")
    trainer.train()
    trainer.load(start)
    assert_same_state(trainer, Remembering())


def test_a_buffer_that_was_built_with_another_size_means_another_model():
    regression(model=Remembering(), output_dir="run", save_at_end=True).train()
    with pytest.raises(CheckpointError, match=r"fixed has shape \(1,\) there and \(2,\) here"):
        regression(model=Remembering(2), output_dir="run", epochs=2).train()


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda matrix: matrix.to_sparse_bsr(2),
    "bsc": lambda matrix: matrix.to_sparse_bsc(2),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_buffers_resume_and_export(layout):
    class Rewiring(nn.Linear):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(4, 1)
            self.register_buffer("edges", LAYOUTS[layout](torch.eye(4)))

        def forward(self, x):
            self.edges = LAYOUTS[layout](self.edges.to_dense() + x[:4].relu())
            return super().forward(x @ self.edges.to_dense())

    trainer = assert_resumes(lambda *c, **s: regression(*c, model=Rewiring(), **s))
    file = load_file(trainer.export() / "model.safetensors")
    edges = torch.zeros(file["edges.size"].tolist())
    edges[tuple(file["edges.indices"])] = file["edges.values"]
    assert torch.equal(edges, trainer.model.edges.to_dense())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_sparse_parameters_resume(layout):
    class Sparse(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(LAYOUTS[layout](torch.tensor([[1.0, 0, 2, 0]])))

        def forward(self, x):
            return torch.sparse.mm(self.weight, x.T).T

    def make(*callbacks, **settings):
        return Regression(
            config(**settings),
            model=Sparse(),
            train_data=points(),
            optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.5),
            callbacks=callbacks,
        )

    assert_resumes(make)


def test_a_sparse_tensor_is_never_made_dense():
    model = net()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        huge = torch.sparse_coo_tensor([[0, 0], [5, 5]], [1.0, 2.0], (10**8, 10**8))
    model.register_buffer("edges", huge)
    trainer = regression(model=model)
    trainer.export()
    trainer.load(trainer.save())
    assert model.edges._values().tolist() == [1.0, 2.0]


def stored_weights(folder):
    return set(json.loads(Path(folder, "state.json").read_text())["model"])


def adapted(tiny, *callbacks, **settings):
    return causal_lm(tiny, PAIRS, LoRA(rank=2), *callbacks, batch_size=6, **settings)


def final_norm(trainer):
    return trainer.unwrapped_model.get_base_model().transformer.ln_f


def test_with_adapters_a_checkpoint_holds_only_them(tiny):
    trainer = assert_resumes(lambda *c, **s: adapted(tiny, *c, **s))
    trained = {name for name, p in trainer.model.named_parameters() if p.requires_grad}
    assert stored_weights("run/checkpoints/step-2") == trained


def test_another_base_is_refused(tiny):
    saved = adapted(tiny).save("saved")

    def other_base(trainer, model):
        model.get_base_model().transformer.ln_f.bias.data[3] += 1e-6

    other = adapted(tiny, ("post-create-model", other_base))
    with pytest.raises(CheckpointError, match="another base model: 1 of .*ln_f.bias"):
        other.load(saved)


def unfreeze_for_one_update(trainer):
    final_norm(trainer).bias.requires_grad_(trainer.global_step == 0)


def edit(trainer):
    if trainer.global_step == 0:
        final_norm(trainer).bias.data += 0.1


@pytest.mark.parametrize("change", [unfreeze_for_one_update, edit])
def test_a_base_tensor_that_has_changed_is_stored(tiny, change):
    assert_resumes(lambda *c, **s: adapted(tiny, ("pre-step", change), *c, **s))
    stored = stored_weights("run/checkpoints/step-2")
    assert [name for name in stored if "lora" not in name] == [
        "base_model.model.transformer.ln_f.bias"
    ]


def test_going_back_restores_a_base_tensor_that_was_trained_since(tiny):
    trainer = adapted(tiny, ("pre-step", unfreeze_for_one_update))
    start = trainer.save("start")
    trainer.train()
    later = adapted(tiny)
    later.load(trainer.save("end"))
    assert_same_state(later, trainer)
    for each in (trainer, later):
        each.load(start)
        assert_same_state(each, adapted(tiny))


def test_going_back_past_an_edit_of_the_base_is_refused(tiny):
    trainer = adapted(tiny, ("pre-step", edit))
    start = trainer.save("start")
    trainer.train()
    with pytest.raises(CheckpointError, match="does not hold .*ln_f.bias.*new trainer"):
        trainer.load(start)


def test_what_the_next_start_would_draw_anew_is_stored(tiny):
    def classifier(seed):
        torch.manual_seed(seed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny)
        return Trainer(config(), model=model, callbacks=[LoRA(target_modules=["c_attn"])])

    def plain(seed):
        return regression(LoRA(target_modules=["0"]), model=net(seed=seed))

    for make in (classifier, plain):
        first, second = make(1), make(2)
        second.load(first.save(make.__name__))
        assert_same_state(first, second)
    assert not any("wte" in name for name in stored_weights("classifier"))


@pytest.mark.slow
def test_adapters_move_between_one_process_and_a_sharded_model(tiny):
    trainer = adapted(tiny)
    trainer.save("start")
    make_llama("experts", kind="granitemoe", num_local_experts=4)
    python(*torchrun(2), TESTS / "checkpoint/sharded_adapters.py", tiny)
    assert len([name for name in stored_weights("end") if "lora" not in name]) == 1
    trainer.load("end")
    assert torch.equal(weights(trainer), torch.load("weights-1.pt"))
    for export in ("adapters", "continued", "dora"):
        logits = transformers.AutoModelForCausalLM.from_pretrained(export)(IDS).logits
        torch.testing.assert_close(logits, torch.load(f"{export}-1.pt"), atol=1e-4, rtol=1e-4)


def test_a_checkpoint_of_adapters_with_another_scale_is_refused(tiny):
    saved = causal_lm(tiny, PAIRS, LoRA(rank=2, alpha=64)).save("saved")
    with pytest.raises(CheckpointError, match="trained at the scale 32, and this model's have 8"):
        adapted(tiny).load_weights(saved)
