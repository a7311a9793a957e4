"""Every built-in callback: named in a recipe, fresh for each trainer, resumed, on 2 ranks."""

import json

import pytest
from support import TESTS, python, torchrun
from tiny_lm import PAIRS, causal_lm

import callback_trainer
from callback_trainer import build_trainer
from callback_trainer.config.registry import BUILT_IN_CALLBACKS

every_built_in = pytest.mark.parametrize("name", BUILT_IN_CALLBACKS)


@pytest.fixture(scope="module")
def found(tmp_path_factory, tiny):
    results = {}
    for size, launcher, strategies in [(1, [], ["ddp"]), (2, torchrun(2), ["ddp", "fsdp"])]:
        folder = tmp_path_factory.mktemp("contract")
        python(*launcher, TESTS / "callbacks/contract.py", folder, tiny, *strategies)
        results[size] = [json.loads((folder / f"rank-{r}.json").read_text()) for r in range(size)]
        results[size, "folder"] = folder
    return results


@pytest.mark.slow
@every_built_in
@pytest.mark.parametrize(("size", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_a_resumed_run_with_a_used_object_equals_a_whole_one(found, name, size, strategy):
    ranks = [rank[name][strategy] for rank in found[size]]
    assert all(rank["same"] for rank in ranks)
    assert len({rank["weights"] for rank in ranks}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_what_each_process_writes(found, strategy):
    def files(name, pattern):
        return [
            path.name
            for path in sorted((found[2, "folder"] / f"{name}-{strategy}-whole").glob(pattern))
        ]

    assert files("NaNGuard", "nan/*") == [f"step-3-rank-1-{n}.pt" for n in (1, 2, 3)]
    assert files("PrecisionChecker", "precision/*") == ["rank-0", "rank-1"]
    # A profile ends at its process's next batch, and rank 1 has none in update 4.
    assert files("Profile", "profile/*.txt") == ["steps-2-3-rank-0.txt", "steps-2-4-rank-1.txt"]
    assert len(files("Track", "tensorboard/events.*")) == 1


@pytest.mark.parametrize("name", sorted(BUILT_IN_CALLBACKS.keys() - {"PrecisionChecker"}))
def test_one_that_was_passed_in_code_is_in_the_dumped_recipe(tiny, name):
    cls = getattr(callback_trainer, name)
    needed = {
        "GenerateSamples": {"prompts": ["no"]},
        "Mirror": {"url": "copy"},
        "TimeLimit": {"seconds": 1e-4},
    }
    given = cls(**needed.get(name, {}))
    causal_lm(tiny, PAIRS, given).dump_config("dumped.yaml")
    assert vars(build_trainer("dumped.yaml").get_callback(cls)) == vars(given)
