"""`torchrun on_processes.py`: what the data's place means on two processes, after one."""

import random

import pytest
import torch
import torch.distributed as dist
from reading import Draws, Stream, read, resumed, source_of

from callback_trainer import ConfigError, Mix
from callback_trainer.data.fingerprint import difference
from callback_trainer.data.limited import LimitedSource


def mix(kind):
    return source_of(Mix(range(12), kind(range(100, 104)), weights=(2, 1)), batch_size=2)


def read_by_both(source):
    both = [[], []]
    dist.all_gather_object(both, read(source))
    return both[0] + both[1]


if __name__ == "__main__":
    alone = source_of(torch.arange(30), batch_size=4)
    whole, seen = alone.fingerprint(), read(alone, 2)
    mixes = {kind: mix(kind) for kind in (list, Stream)}
    begun = {kind: read(source, 2) for kind, source in mixes.items()}
    expected = {kind: sorted(read(mix(kind))) for kind in mixes}
    drawn = source_of(Draws(random.Random(7)), batch_size=2)
    read(drawn, 1)
    drawn_state = drawn.state_dict()

    dist.init_process_group("gloo")
    shared = source_of(torch.arange(30), batch_size=2).fingerprint()
    share = source_of(iter(list(range(30))[dist.get_rank() :: 2])).fingerprint()
    assert not shared["sharded"] and difference(whole, shared) is None
    assert share["sharded"] and difference(whole, share) is None

    grown = resumed(alone, source_of(torch.arange(37), batch_size=2), changed=True)
    assert sorted(seen + read_by_both(grown)) == list(range(37))

    for kind, source in mixes.items():
        assert sorted(begun[kind] + read_by_both(resumed(source, mix(kind)))) == expected[kind]
    with pytest.raises(ConfigError, match="cannot differ between processes"):
        read(source_of(Mix(range(4), Stream([dist.get_rank()]))))

    by_rank = source_of(Draws(random.Random(dist.get_rank())), batch_size=2)
    by_rank.load_state_dict(drawn_state)
    assert len(set(read_by_both(by_rank))) == 10

    limited = LimitedSource(source_of(range(30), batch_size=2, shuffle=False), 2)
    assert sorted(read_by_both(limited)) == list(range(8))
    dist.destroy_process_group()
