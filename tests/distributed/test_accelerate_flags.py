"""The flags of `accelerate launch`, as the variables that it sets."""

import pytest

from callback_trainer import ConfigError, TrainerConfig
from callback_trainer.distributed.launch.accelerate_flags import (
    adopt_launcher_settings,
    compile_options,
)

INDUCTOR = {"DYNAMO_BACKEND": "INDUCTOR"}
NO_FLAGS = {
    "MIXED_PRECISION": "no",
    "USE_CPU": "False",
    "DYNAMO_BACKEND": "NO",
    "DYNAMO_MODE": "default",
    "DYNAMO_USE_FULLGRAPH": "False",
    "DYNAMO_USE_REGIONAL_COMPILATION": "False",
}


@pytest.fixture
def launched(monkeypatch):
    def config_under(flags, **settings):
        for name, value in (NO_FLAGS | flags).items():
            monkeypatch.setenv(f"ACCELERATE_{name}", value)
        config = TrainerConfig(**settings)
        adopt_launcher_settings(config)
        return config

    return config_under


@pytest.mark.parametrize(
    ("flags", "settings", "key", "value"),
    [
        ({}, {"mixed_precision": "bf16"}, "mixed_precision", "bf16"),
        ({"MIXED_PRECISION": "bf16"}, {}, "mixed_precision", "bf16"),
        ({"MIXED_PRECISION": "bf16"}, {"mixed_precision": "bf16"}, "mixed_precision", "bf16"),
        (INDUCTOR, {}, "compile", "inductor"),
        (INDUCTOR, {"compile": True}, "compile", True),
        ({"GRADIENT_ACCUMULATION_STEPS": "4"}, {}, "gradient_accumulation_steps", 4),
        ({"DYNAMO_USE_DYNAMIC": "False"}, {}, "compile", False),
    ],
)
def test_a_flag_fills_an_open_key_or_agrees(launched, flags, settings, key, value):
    assert getattr(launched(flags, **settings), key) == value


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ({"MIXED_PRECISION": "bf16"}, {"mixed_precision": "no"}, "bf16.*config has no"),
        ({"MIXED_PRECISION": "fp8"}, {}, "fp8"),
        (INDUCTOR, {"compile": False}, "inductor.*config has False"),
        ({"DYNAMO_BACKEND": "EAGER"}, {"compile": True}, "eager.*config has True"),
        ({"GRADIENT_ACCUMULATION_STEPS": "4"}, {"gradient_accumulation_steps": 1}, "config has 1"),
        ({"USE_CPU": "True"}, {"device": "cuda"}, "device cpu.*config has cuda"),
        ({"DYNAMO_MODE": "max-autotune"}, {}, r"\(mode\), but nothing is compiled"),
        (INDUCTOR | {"DYNAMO_USE_REGIONAL_COMPILATION": "True"}, {}, "regional"),
    ],
)
def test_a_flag_that_cannot_hold_is_refused(launched, flags, settings, message):
    with pytest.raises(ConfigError, match=message):
        launched(flags, **settings)


def test_the_options_for_compiling_are_passed_on(launched):
    launched(INDUCTOR)
    assert compile_options() == {}
    flags = {"DYNAMO_MODE": "max-autotune", "DYNAMO_USE_FULLGRAPH": "True"}
    launched(INDUCTOR | flags | {"DYNAMO_USE_DYNAMIC": "False"})
    assert compile_options() == {"mode": "max-autotune", "fullgraph": True, "dynamic": False}
