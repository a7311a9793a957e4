"""A simulated step of `causal-lm` as rank 0 of many, beside a hand-written FSDP2 loop.

Nothing is computed or sent. It predicts the memory of tensors and counts collectives.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers.initialization import no_init_weights

from callback_trainer import build_trainer
from callback_trainer.config.recipes import Recipe
from callback_trainer.distributed.comm import Ranks
from callback_trainer.lm.loss.lean import FastPaths
from callback_trainer.lm.loss.log_probs import Traits

from .dry_run import DryRun, pretend_to_be_one_of
from .timing import in_new_process

EXAMPLES = Path(__file__).parent.parent / "examples"
VOCABULARY, TOKENS, GIB = 128256, 8192, 2**30
MODELS = {
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
}
LAYERS = {"70b": 80, "8b": 32}


def run(options):
    def simulate(side, size, processes):
        return in_new_process("-m", __spec__.name, options.folder, side, size, processes)

    theirs, ours = (simulate(side, "70b", 512) for side in ("by_hand", "ours"))
    print("\nAn update of a 70B Llama on rank 0 of 512 (simulated)")
    describe("hand-written FSDP2", theirs)
    describe("ours", ours)
    ratio = ours["peak"] / theirs["peak"]
    print(f"  memory {ratio:.2f}  target 1.05: {'met' if ratio <= 1.05 else 'MISSED'}")
    no_larger = all(size <= theirs["bytes"].get(op, 0) for op, size in ours["bytes"].items())
    same = ours["calls"] == theirs["calls"] and no_larger
    print(f"  the same device collectives: {'met' if same else 'MISSED'}")
    print("\nThe recipes (simulated)")
    describe("8B on 8", simulate("recipe", "8b", 8))
    describe("70B on 64", simulate("recipe", "70b", 64))


def describe(name, found):
    sent = [f"{n} {op} ({found['bytes'][op] / GIB:.1f} GiB)" for op, n in found["calls"].items()]
    print(f"  {name:<20}peak {found['peak'] / GIB:.1f} GiB; {', '.join(sent)}")
    print(f"  {'':<20}{found['on_host']} host collectives, of {found['host_bytes']} bytes in all")


def llama(size, layers):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_key_value_heads=8,
        num_hidden_layers=int(layers or LAYERS[size]),
        max_position_embeddings=TOKENS,
        **MODELS[size],
    )
    with no_init_weights():
        return transformers.LlamaForCausalLM(config)


def by_hand(model, after_update):
    model.activation_checkpointing_enable({"use_reentrant": False})
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.register_step_post_hook(after_update)
    tokens = torch.randint(VOCABULARY, (1, TOKENS))
    for _ in range(2):
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def ours(model, after_update, folder, size, packing):
    """The shipped recipe, on made-up tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="end")
    tokenizer.save_pretrained(folder)
    model.config.save_pretrained(folder)
    tokens = torch.randint(VOCABULARY, (TOKENS,))
    row = {"input_ids": tokens, "labels": tokens}
    if packing:
        row["position_ids"] = torch.arange(TOKENS) % 1024
    else:
        row["attention_mask"] = torch.ones_like(tokens)
    settings = [f"model={folder}", f"output_dir={tempfile.mkdtemp(dir=folder)}", "device=cpu"]
    settings += [f"{key}=false" for key in ("save_at_end", "export_at_end", "progress", "packing")]
    recipe = Recipe.read(EXAMPLES / f"llama_{size}.yaml").values
    trainer = build_trainer(
        recipe | {"train_file": None},
        [*settings, "max_steps=2", "log_every=null", "save_every=null"],
        model=model,
        train_data=DataLoader([row] * 8 * dist.get_world_size()),
    )
    trainer.optimizer.register_step_post_hook(after_update)  # a callback would add a collective
    trainer.train()


def main(folder, side, size, processes, layers=None):
    """Prints the second update. The first has made the optimizer's state."""
    pretend_to_be_one_of(int(processes))
    dry, updates = DryRun(), []

    def after_update(*args):
        host_bytes = dry.bytes.pop("host", 0)
        dry.calls.pop("host", None)
        found = {"peak": dry.peak, "calls": dry.calls, "bytes": dry.bytes}
        updates.append(found | {"on_host": reduce.call_count, "host_bytes": host_bytes})
        reduce.reset_mock()
        dry.start_counting()

    counting = mock.patch.object(Ranks, "reduce", autospec=True, side_effect=Ranks.reduce)
    # The probes need values, so they are told what they find for any Llama.
    traits = Traits(paths=FastPaths(headless=True, shared_sequences=True))
    probes = mock.patch("callback_trainer.lm.runner.measure", return_value=traits)
    with dry.running(), counting as reduce, probes:
        if side == "by_hand":
            by_hand(llama(size, layers), after_update)
        else:
            ours(llama(size, layers), after_update, folder, size, packing=side == "recipe")
    print(json.dumps(updates[1], sort_keys=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
