"""`SWA` and `Profile`."""

import json
from pathlib import Path

import pytest
import torch
from support import Stream, ask, at_step, floats, hard_job, linear, outcome, regression

from callback_trainer import EMA, SWA, ConfigError, Profile


@pytest.mark.parametrize(
    ("swa", "steps"),
    [(SWA(), [7, 8]), (SWA(start=2, every=3), [2, 5, 8]), (SWA(start=1), range(1, 9))],
)
@pytest.mark.parametrize("pause", [3, 7, None])
def test_the_average_is_the_plain_mean_and_is_what_is_evaluated(swa, steps, pause):
    seen = []

    def job(*callbacks):
        look = ("pre-eval-step", lambda trainer: seen.append(trainer.model.w.item()))
        return linear(range(1, 9), swa, look, *callbacks, eval_data=floats([1]), output_dir="run")

    if pause:
        job(at_step(pause, ask("pause"))).train()
    trainer = job()
    trainer.train()
    after = [-0.1 * step * (step + 1) / 2 for step in steps]
    assert seen == [pytest.approx(sum(after) / len(after))]
    assert trainer.model.w.item() == pytest.approx(-3.6)


def test_a_start_that_is_not_reached_leaves_the_weights_and_says_so(capsys):
    swa = SWA(start=5)
    trainer = linear([1, 1], swa)
    trainer.train()
    with swa.swapped_in(trainer):
        assert trainer.model.w.item() == pytest.approx(-0.2)
    assert "SWA has no average yet" in capsys.readouterr().err


def test_what_swa_refuses():
    with pytest.raises(ConfigError, match="how long"):
        regression(SWA(), data=Stream()).train()
    with pytest.raises(ConfigError, match="not both"):
        regression(SWA(), EMA()).train()


def rows_of(file):
    lines = Path(file).read_text().splitlines()[1:]
    return {line[26:]: line[17:24].strip() for line in lines}


def test_a_profile_has_data_stages_and_callbacks_and_changes_no_bit():
    plain = hard_job("plain")
    plain.train()
    trainer = hard_job("run", Profile(start=3, steps=2))
    trainer.train()
    assert outcome(trainer) == outcome(plain)
    rows = rows_of("run/profile/steps-3-4-rank-0.txt")
    assert (rows["step"], rows["pre-step Drift.pre_step_callback"]) == ("4", "4")
    assert (rows["optimizer-step"], rows["evaluate"], rows["data"]) == ("2", "1", "")
    events = json.loads(Path("run/profile/steps-3-4-rank-0.json").read_text())["traceEvents"]
    assert {"backward", "aten::addmm"} <= {event["name"] for event in events}


def test_a_profile_ends_with_its_run_and_goes_on_after_a_resume():
    with pytest.raises(ZeroDivisionError):
        hard_job("run", Profile(start=1), at_step(2, lambda t: 1 / 0, "post-log")).train()
    hard_job("run", Profile(start=1)).train()
    names = sorted(file.stem for file in Path("run/profile").glob("*.json"))
    assert names == ["steps-1-2-rank-0", "steps-3-3-rank-0"]
    assert not torch.autograd.profiler._is_profiler_enabled
