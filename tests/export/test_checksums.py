"""The checksum of a sharded tensor is that of the whole, which stored checkpoints hold."""

import itertools
import zlib
from types import SimpleNamespace

import pytest
import torch

from callback_trainer.checkpoint import checksums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("row_cuts", "column_cuts"),
    [([0, 7], [0, 5]), ([0, 3, 7, 7], [0, 5]), ([0, 4, 7], [0, 2, 5])],
    ids=["replicated", "rows, with an empty shard", "rows and columns"],
)
def test_the_shards_checksums_join_to_that_of_the_whole(monkeypatch, dtype, row_cuts, column_cuts):
    whole = torch.randn(7, 5, generator=torch.Generator().manual_seed(0)).to(dtype)
    header = zlib.crc32(repr(f"{dtype} [7, 5]").encode())
    expected = zlib.crc32(whole.view(torch.uint8).numpy().tobytes(), header)
    assert checksums.own_checksum(whole) == expected

    cuts = ([slice(*pair) for pair in itertools.pairwise(c)] for c in (row_cuts, column_cuts))
    sent = []

    def merge(place, value, combine):
        sent.append(value)
        return combine(sent)

    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 25)
    monkeypatch.setattr(checksums, "is_sharded", lambda value: True)
    for part in 2 * list(itertools.product(*cuts)):  # each shard is on two ranks
        monkeypatch.setattr(checksums, "region", lambda value, part=part: part)
        monkeypatch.setattr(checksums, "local", lambda value, part=part: value[part])
        own = {"weight": checksums.own_checksum(whole)}
        found = checksums.whole_checksums({"weight": whole}, own, SimpleNamespace(merge=merge))
    assert found == {"weight": f"{expected:08x}"}
