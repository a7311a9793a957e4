"""The precision checker and `compare`."""

import hashlib
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Regression, net, regression, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

from callback_trainer import ConfigError, NonFiniteError, PrecisionChecker, Skip, build_trainer
from callback_trainer.cli.main import main

SMALL = {
    "trainer": "demo",
    "max_steps": 3,
    "width": 8,
    "context": 8,
    "batch_size": 2,
    "warmup_steps": 0,
}


def read(folder, update=1):
    lines = Path(folder, "rank-0", f"update-{update}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def saved(folder, name, slot, call=0):
    (record,) = (r for r in read(folder) if (r["name"], r["slot"], r["call"]) == (name, slot, call))
    return torch.from_numpy(np.load(Path(folder, "rank-0", record["file"]), allow_pickle=False))


def no_evaluation(trainer):
    raise Skip({"eval_loss": 0.0})


def demo(run, options, *callbacks, **settings):
    checker = [PrecisionChecker(options)] * (options is not None)
    recipe = SMALL | {
        "output_dir": run,
        "progress": False,
        "save_at_end": False,
        "eval_every": None,
    }
    trainer = build_trainer(recipe | settings, callbacks=[*checker, *callbacks])
    trainer.add_callback("pre-evaluate", no_evaluation)
    trainer.train()
    return trainer


class SkewedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.05


def plant(direction, name):
    def change(trainer):
        layer = trainer.model.get_submodule(name)
        forward = layer.forward
        if trainer.current_update == 2 and direction == "forward":
            layer.forward = lambda x: forward(x) * 1.01
        elif trainer.current_update == 2:
            layer.forward = lambda x: forward(SkewedGradient.apply(x))

    return "pre-step", change


@pytest.mark.slow
@pytest.mark.parametrize("name", ["blocks.1.mlp.0", "blocks.0.attention_norm"])
@pytest.mark.parametrize(
    ("direction", "slot"), [("forward", "output"), ("backward", "grad_input.0")]
)
@pytest.mark.parametrize(
    ("options", "method"),
    [("save_tensors=true", "saved tensors"), ("format=md5", "hashes"), ("level=1", "statistics")],
)
def test_a_planted_change_is_the_first_difference(capsys, options, method, direction, slot, name):
    demo("a", options)
    demo("b", options, plant(direction, name), typo_rate=0.010001)
    capsys.readouterr()
    assert main(["compare", "a", "b", "--atol", "1e-9"]) == 1
    printed = capsys.readouterr().out
    assert printed.startswith(f"First difference: {name}, {direction} {slot}, in update 2 ")
    assert f"relative error {'0.0099' if direction == 'forward' else '0.0476'}" in printed
    assert f"by {method}" in printed and "typo_rate: 0.01 against 0.010001" in printed


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("level", [1, 2])
def test_identical_runs_agree_and_training_is_unchanged(level, precision, capsys):
    settings = {"mixed_precision": precision, "gradient_accumulation_steps": 2}
    runs = [demo(run, f"level={level},format=md5", **settings) for run in "ab"]
    assert torch.equal(weights(runs[0]), weights(demo("plain", None, **settings)))
    assert main(["compare", "a/precision", "b/precision"]) == 0
    assert "The tensors agree." in capsys.readouterr().out
    records = read("a/precision", 3)
    assert [r["position"] for r in records] == list(range(len(records)))
    assert {r["micro_batch"] for r in records} == {0, 1}
    assert {r["dtype"] for r in records} >= {
        "int64",
        "float32",
        "bfloat16" if precision == "bf16" else "float32",
    }
    operators = {(r["name"], r["direction"]) for r in records if ":aten." in r["name"]}
    expected = {
        ("blocks.0.mlp.1:aten.gelu.default", "forward"),
        ("blocks.0.mlp.1:aten.gelu_backward.default", "backward"),
    }
    assert operators >= expected if level == 2 else not operators


def test_values_and_gradients_by_hand_with_an_in_place_module_on_a_view():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(inplace=True))
    model[0].weight.data, model[0].bias.data = torch.tensor([[2.0], [-1.0]]), torch.zeros(2)
    x = torch.tensor([[[3.0]]], requires_grad=True)
    with PrecisionChecker(model, save_tensors=True, path="out"):
        (5 * model(x)).sum().backward()
    expected = {
        ("0", "output"): [6, -3],
        ("1", "input.0"): [6, -3],
        ("1", "output"): [6, 0],
        ("1", "grad_output"): [5, 5],
        ("1", "grad_input.0"): [5, 0],
        ("0", "grad_output"): [5, 0],
        ("0", "grad_input.0"): [10],
        ("0.weight", "grad"): [15, 0],
    }
    assert {key: saved("out", *key).flatten().tolist() for key in expected} == expected
    record = next(r for r in read("out") if (r["name"], r["slot"]) == ("0", "output"))
    assert [record[k] for k in ("min", "max", "mean", "first", "shape")] == [
        -3,
        6,
        1.5,
        [6, -3],
        [1, 1, 2],
    ]


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice = nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.twice.weight, 3)

    def forward(self, x, *, ids):
        return {
            "y": [x + self.twice(self.twice(x)), None],
            "none": x[:0],
            "ids": ids,
            "flag": ids > 0,
        }


def test_nested_outputs_odd_tensors_and_a_module_called_twice_without_a_model():
    with PrecisionChecker("save_tensors=true,format=md5") as checker:
        model = Odd()
        for _ in range(2):
            model(torch.ones(1, requires_grad=True), ids=torch.tensor([2**60]))["y"][0].backward()
            checker.step()
    assert checker.path.name.startswith("precision-20")
    assert [saved(checker.path, "twice", "output", call).item() for call in (0, 1)] == [3, 9]
    assert [saved(checker.path, "twice", "grad_input.0", call).item() for call in (0, 1)] == [9, 3]
    assert saved(checker.path, "(model)", "grad_input.0") == 10
    assert saved(checker.path, "(model)", "output.ids") == 2**60
    assert saved(checker.path, "(model)", "output.none").shape == (0,)
    assert {r["call"] for r in read(checker.path, 2)} == {0, 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_records(reentrant):
    def run(path, call):
        model = net()
        with PrecisionChecker(model, format="md5", path=path):
            call(model, torch.ones(2, 4, requires_grad=True)).sum().backward()

    run("plain", lambda model, x: model(x))
    run("checkpointed", lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    assert main(["compare", "plain", "checkpointed"]) == 0


def test_md5_rounds_to_the_tolerance_and_counts_nan_and_inf():
    def record(values, **options):
        model = nn.Identity()
        with PrecisionChecker(model, format="md5", path="out", **options):
            model(torch.tensor(values))
        return read("out")[0]

    assert record([-0.0, 1.0])["md5"] == hashlib.md5(np.array([0.0, 1.0]).tobytes()).hexdigest()
    hashes = [
        record(v, md5_tolerance=1e-3)["md5"] for v in ([-1e-4, 1.0], [1e-4, 1.0002], [0, 1.002])
    ]
    assert hashes[0] == hashes[1] != hashes[2]
    assert [record([math.nan, math.inf, -math.inf, 2])[k] for k in ("nan", "inf", "mean")] == [
        1,
        2,
        2,
    ]


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.parametrize("level", ["module", "function"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1.0, r"output of 1\b.*1 made it"),
        (0.0, r"(grad_input.0|output) of 1\b.*1 made it"),
        (math.nan, "in the batch"),
    ],
)
def test_it_stops_at_the_first_nan_and_leaves_no_hook(level, value, message):
    model, x = (
        nn.Sequential(nn.ReLU() if value == 0 else nn.Identity(), Root()),
        torch.tensor([value], requires_grad=True),
    )
    with (
        pytest.raises(NonFiniteError, match=message),
        PrecisionChecker(level=level, stop_on_nonfinite=True),
    ):
        (0 * model(x)).backward() if level == "function" else model(x).backward()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not (x._backward_hooks or nn.modules.module._global_forward_pre_hooks)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_steps_modules_and_keep_last_bound_the_work():
    regression(PrecisionChecker(), output_dir="default", batch_size=1).train()
    assert len(list(Path("default/precision/rank-0").iterdir())) == 10
    regression(
        PrecisionChecker("steps=2,4-5,modules=0,3,save_tensors=yes,keep_last=1"),
        output_dir="run",
        batch_size=2,
    ).train()
    names = sorted(path.name for path in Path("run/precision/rank-0").iterdir())
    assert names == ["update-2.jsonl", "update-4.jsonl", "update-5", "update-5.jsonl"]
    assert {r["name"] for r in read("run/precision", 5)} == {
        "0",
        "0.weight",
        "0.bias",
        "3",
        "3.weight",
        "3.bias",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fromat=md5", "Did you mean 'format'"),
        ("level=3", "level: .*'module'"),
        ("md5", "key=value"),
        ("format=md5,format=simple", "twice"),
        ("steps=0", "count from 1"),
        ("md5_tolerance=1e-3", "needs format=md5"),
        ("modules=haed", "No module matches"),
    ],
)
def test_bad_options(text, message):
    with pytest.raises(ConfigError, match=message):
        regression(PrecisionChecker(text), cls=Regression).train()


def test_a_tensor_on_one_side_differs_and_unusable_input_is_code_2(capsys):
    for run, steps in [("a", 2), ("b", 3)]:
        assert (
            main(
                [
                    "demo",
                    "width=8",
                    f"max_steps={steps}",
                    "scheduler=constant",
                    f"output_dir={run}",
                    "--precision-check",
                    "save_tensors=true",
                ]
            )
            == 0
        )

    def compare(*arguments):
        capsys.readouterr()
        code = main(["compare", *arguments])
        return code, "".join(capsys.readouterr())

    code, text = compare("a", "b", "--verbose")
    assert code == 1 and "in update 3" in text and text.count("it is only in b") > 50
    assert compare("a", ".")[0] == 2 and "no records" in compare("a", ".")[1]
    last = Path("b/precision/rank-0/update-2.jsonl")
    Path("b/precision/rank-0/update-3.jsonl").unlink()
    last.write_bytes(last.read_bytes()[:-900])
    code, text = compare("a", "b")
    assert code == 2 and "half-written" in text
    np.save(min(Path("a/precision/rank-0/update-1").iterdir()), np.array([print], dtype=object))
    code, text = compare("a", "b")
    assert code == 2 and "not a plain array" in text


def record_passes(path, x, layers):
    model = nn.Sequential(*(nn.Identity() for _ in range(layers)))
    with PrecisionChecker(model, path=path, save_tensors=True):
        model(x)


@pytest.mark.parametrize(
    ("options", "code"), [([], 1), (["--atol", "0.02"], 0), (["--rtol", "0.02"], 0)]
)
def test_the_tolerances_decide(options, code):
    record_passes("a", torch.tensor([1.0]), layers=1)
    record_passes("b", torch.tensor([1.01]), layers=1)
    assert main(["compare", "a", "b", *options]) == code


def test_compare_holds_one_pair_of_tensors_at_a_time():
    def peak(layers):
        for side in "ab":
            record_passes(f"{side}{layers}", torch.ones(250_000), layers)
        tracemalloc.start()
        try:
            assert main(["compare", f"a{layers}", f"b{layers}"]) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Ten more layers are twenty more pairs of 1 MB each.
    few, many = peak(1), peak(11)
    assert many > 2e6 and many - few < 1e6
