"""`torchrun on_processes.py`: fingerprints and appended rows, from one process to two."""

import torch
import torch.distributed as dist
from test_resuming import read, resumed, source_of

from callback_trainer.data.fingerprint import difference

if __name__ == "__main__":
    alone = source_of(torch.arange(30), batch_size=4)
    whole, seen = alone.fingerprint(), read(alone, 2)

    dist.init_process_group("gloo")
    shared = source_of(torch.arange(30), batch_size=2).fingerprint()
    share = source_of(iter(list(range(30))[dist.get_rank() :: 2])).fingerprint()
    assert not shared["sharded"] and difference(whole, shared) is None
    assert share["sharded"] and difference(whole, share) is None

    grown, both = resumed(alone, source_of(torch.arange(37), batch_size=2), changed=True), [[], []]
    dist.all_gather_object(both, read(grown))
    assert sorted(seen + both[0] + both[1]) == list(range(37))
    dist.destroy_process_group()
