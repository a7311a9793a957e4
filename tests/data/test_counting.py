"""A batch weighs as many examples as were fetched for it, unless a callback changed that."""

import types

import pytest
import torch
from support import Linear, Weight, config, floats
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset


def columns(rows, length):
    return torch.stack(rows)[None].repeat(length, 1)


LAYOUTS = {
    "time first": lambda rows: columns(rows, 6),
    "time first, as long as the batch": lambda rows: (columns(rows, 4), torch.stack(rows)),
    "padded": lambda rows: pad_sequence([row.repeat(1 + int(row)) for row in rows]),
    "ragged in a dict": lambda rows: {"images": [row.repeat(3, 1 + int(row)) for row in rows]},
    "a list of examples": lambda rows: [{"x": row.repeat(4)} for row in rows],
    "packed": lambda rows: {"nodes": torch.cat([row.repeat(7) for row in rows])},
    "an object": lambda rows: types.SimpleNamespace(edges=torch.zeros(2, 9), x=torch.stack(rows)),
    "text": lambda rows: [str(row) for row in rows],
}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(floats(range(5)))


def weights_of(collate, *callbacks, data=None, size=4, **settings):
    seen = []

    class Weighing(Linear):
        def loss(self, batch):
            seen.append(self.batch_weight(batch))
            return self.model(torch.ones(1))

    trainer = Weighing(
        config(batch_size=size, shuffle=False, **settings),
        model=Weight(),
        train_data=data or floats(range(5)),
        collate_fn=collate,
        callbacks=callbacks,
    )
    assert trainer.train().samples_seen == 5
    return seen


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "expected"), [(4, [4, 1]), (3, [3, 2])])
def test_any_layout(layout, size, expected):
    assert weights_of(LAYOUTS[layout], size=size) == expected


@pytest.mark.parametrize("layout", ["time first", "an object"])
def test_a_stream_with_workers(layout):
    assert weights_of(LAYOUTS[layout], data=Stream(), num_workers=1) == [4, 1]


def pair(rows):
    return columns(rows, 6).T, torch.stack(rows)


def in_place(batch):
    batch["images"] = batch["images"][:1]


@pytest.mark.parametrize(
    ("collate", "change", "expected"),
    [
        (LAYOUTS["time first"], lambda batch: batch[:2], [3, 2]),
        (LAYOUTS["time first"], lambda batch: batch[:, :1], [1, 1]),
        (LAYOUTS["time first"], lambda batch: batch.T, [3, 2]),
        (LAYOUTS["ragged in a dict"], in_place, [1, 1]),
        (LAYOUTS["a list of examples"], lambda batch: batch * 2, [6, 4]),
        (pair, lambda batch: (batch[0].T, batch[1]), [3, 2]),
        (pair, lambda batch: (batch[0].flatten(), batch[1]), [3, 2]),
        (pair, lambda batch: (batch[0][:, :5], batch[1], torch.ones(9)), [3, 2]),
        (pair, lambda batch: [tensor[:1] for tensor in batch], [1, 1]),
        (pair, lambda batch: {"x": batch[0][:1], "y": batch[1][:1]}, [1, 1]),
        (pair, lambda batch: {"x": batch[0].T}, [3, 2]),
    ],
)
def test_a_callback_changes_the_weight_only_along_with_the_examples(collate, change, expected):
    rewrite = "pre-step", lambda trainer, batch: change(batch)
    assert weights_of(collate, rewrite, size=3) == expected
