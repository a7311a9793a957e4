"""What language_layouts.py exports from shards, beside the export of one process."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from devices import launch
from safetensors.torch import load_file
from support import TESTS

SCRIPT = TESTS / "distributed/language_layouts.py"
alone = runpy.run_path(str(SCRIPT))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("language-layouts")
    sizes = {"vocab_size": 258, "hidden_size": 16, "intermediate_size": 24, "head_dim": 4}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    kinds = {"llama": {}, "qwen3": {"tie_word_embeddings": True}, "mixtral": {}}
    for kind, extra in kinds.items():
        config = transformers.AutoConfig.for_model(kind, **sizes, **extra)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.bfloat16().save_pretrained(folder / "models" / kind, max_shard_size="15KB")
        transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(folder / "models" / kind)
    launch(4, "cpu", SCRIPT, folder)
    return folder


def tensors_in(export):
    return {k: v for file in export.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("name", alone["JOBS"])
def test_the_export_of_shards_is_that_of_one_process(folder, name):
    expected = alone["train_and_export"](name, folder / "models", Path("one"))
    export = folder / "four" / name / "exports/step-2"
    torch.testing.assert_close(tensors_in(export), tensors_in(expected), atol=1e-6, rtol=1e-5)
    if (expected / "config.json").exists():
        ours, theirs = map(transformers.AutoModelForCausalLM.from_pretrained, (export, expected))
        assert (export / "model.safetensors.index.json").exists()
        assert ours.generation_config.eos_token_id == theirs.generation_config.eos_token_id
        tokens = torch.arange(9)[None]
        torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits)


def test_only_a_weight_that_a_callback_touches_is_read_whole(folder):
    counts = json.loads((folder / "rank-0.json").read_text())
    assert counts == dict.fromkeys(alone["JOBS"], 0) | {"edited": 1}
