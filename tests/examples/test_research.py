"""The research examples, each beside the plain loop that it stands for."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from support import ROOT, ask, at_step, weights

from callback_trainer.config.imports import import_object

QUIET = {"progress": False, "shuffle": False, "device": "cpu"}


def example(name):
    return lambda attribute: import_object(f"{ROOT}/examples/{name}.py:{attribute}")


def test_wgan_gp_has_a_plain_loops_bits_also_after_a_resume():
    part = example("wgan_gp")
    torch.manual_seed(1)
    real = part("ring")(7 * 16)
    settings = QUIET | {"max_steps": 7, "batch_size": 16, "critic_updates": 2, "output_dir": "run"}
    first = part("WGAN")(settings, train_data=real, callbacks=[at_step(4, ask("pause"))])
    model, generators = copy.deepcopy(first.model), torch.get_rng_state()
    first.train()
    trainer = part("WGAN")(settings, train_data=real)
    trainer.train()

    torch.set_rng_state(generators)
    for_critic, for_generator = (
        torch.optim.Adam(network.parameters(), 1e-3, betas=(0.5, 0.9)) for network in model.values()
    )
    for number, batch in enumerate(real.split(16), 1):
        model.zero_grad()
        fake = model.generator(torch.randn(16, 8))
        if number % 3 == 0:
            (-model.critic(fake).mean()).backward()
            for_generator.step()
            continue
        distance = model.critic(batch).mean() - model.critic(fake.detach()).mean()
        between = batch.lerp(fake.detach(), torch.rand(16, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
        (0.1 * (slope.norm(dim=1) - 1).square().mean() - distance).backward()
        for_critic.step()
    assert torch.equal(weights(trainer), weights(model))


def test_distillation_under_accumulation():
    part = example("distillation")
    images, labels = part("digits")()[0][:96]
    torch.manual_seed(0)
    teacher, model = part("mlp")(32), torch.nn.Linear(64, 10)
    settings = QUIET | {"optimizer": "sgd", "learning_rate": 0.5, "gradient_accumulation_steps": 4}
    data = list(zip(images, labels, strict=True))
    student = part("Student")(
        settings, teacher=teacher, model=copy.deepcopy(model), train_data=data
    )
    student.train()

    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x, y in zip(images.split(32), labels.split(32), strict=True):
        wanted = (teacher(x).detach() / 2).softmax(1)
        divergence = (wanted * (wanted.log() - (model(x) / 2).log_softmax(1))).sum(1).mean()
        (2 * divergence + 0.5 * F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.allclose(weights(student), weights(model), atol=1e-6)
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_auroc_on_two_sets_the_best_weights_and_predictions():
    part = example("auroc")
    train, sets = part("splits")()
    settings = {"epochs": 5, "batch_size": 50, "learning_rate": 0.03, "fused_optimizer": False}
    settings |= {"metric_for_best": "noisy_auroc", "load_best_at_end": True}
    trainer = part("Diagnosis")(QUIET | settings, train_data=train, eval_data=sets)
    model = copy.deepcopy(trainer.model)
    history = trainer.train().log_history

    optimizer, epochs = torch.optim.AdamW(model.parameters(), 0.03, weight_decay=0), []
    for _ in range(5):
        for x, y in zip(*(tensor.split(50) for tensor in train.tensors), strict=True):
            F.binary_cross_entropy_with_logits(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        scores = {name: model(data.tensors[0]).sigmoid().detach() for name, data in sets.items()}
        areas = {name: roc_auc_score(sets[name].tensors[1], scores[name]) for name in sets}
        epochs.append((areas, scores["clean"]))
    for name in sets:
        logged = [record[f"eval_{name}_auroc"] for record in history]
        assert logged == pytest.approx([areas[name] for areas, _ in epochs], abs=1e-3)
    best = max(epochs, key=lambda epoch: epoch[0]["noisy"])
    assert best is not epochs[-1]
    assert torch.allclose(trainer.predict(sets["clean"]), best[1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ending"), [("distillation", "%"), ("auroc", "benign.")])
def test_an_example_runs_as_a_program(name, ending, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.strip().endswith(ending)
