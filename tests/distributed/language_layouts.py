"""Language models from files into shards and back, on four processes.

`python language_layouts.py FOLDER` takes the models in FOLDER/models, and writes what rank 0 saw.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from tiny_lm import PAIRS, causal_lm
from torch.distributed.tensor import DTensor

from callback_trainer import LoRA
from callback_trainer.distributed import dtensor
from callback_trainer.distributed.placement.lazy_parameters import StoredParameter
from callback_trainer.export import sharded

SIZE, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
FSDP, SPLIT = {"strategy": "fsdp"}, {"strategy": "fsdp", "tensor_parallel": 2}
PREFERENCES = [{"prompt": p["prompt"], "chosen": p["completion"], "rejected": "?"} for p in PAIRS]


def halve_the_norm(trainer, model):
    model.model.norm.weight.data.mul_(0.5001)


# Each is a model, a layout, a function that makes the callbacks, and further settings.
JOBS = {
    "edited": ("llama", SPLIT, lambda: [("post-create-model", halve_the_norm)], {}),
    "tied, with norms per head": ("qwen3", {"tensor_parallel": 4}, list, {"packing": True}),
    "experts": ("mixtral", FSDP | {"shard_size": 2}, list, {}),
    "adapters": ("llama", SPLIT, lambda: [LoRA()], {}),
    "merged": ("llama", SPLIT, lambda: [LoRA(merge=True)], {"activation_checkpointing": True}),
    "preferences": ("llama", FSDP, lambda: [LoRA()], {"trainer": "dpo"}),
}


def train_and_export(name, models, folder):
    kind, layout, callbacks, settings = JOBS[name]
    layout = layout if SIZE > 1 else {}
    settings = settings | layout | {"output_dir": folder / name, "max_steps": 2, "max_length": 48}
    settings |= {"batch_size": 4 * layout.get("tensor_parallel", 1) // SIZE, "optimizer": "sgd"}
    rows = PREFERENCES if settings.get("trainer") == "dpo" else PAIRS
    Path(file := f"rows-{RANK}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    trainer = causal_lm(str(models / kind), file, *callbacks(), **settings)
    trainer.train()
    return trainer.export()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    sharded._FILE_BYTES, dtensor._SLICE_BYTES = 25_000, 3_000
    read_whole, materialize = {}, StoredParameter.materialize
    for name in JOBS:
        with (
            mock.patch.object(StoredParameter, "materialize", autospec=True) as reads,
            mock.patch.object(DTensor, "full_tensor") as gathers,
        ):
            reads.side_effect, gathers.side_effect = materialize, AssertionError
            train_and_export(name, Path("models").absolute(), Path("four"))
        read_whole[name] = reads.call_count
    Path(f"rank-{RANK}.json").write_text(json.dumps(read_whole))
