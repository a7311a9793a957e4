"""Overrides, skips, errors and stops drawn at random, against a plain loop that has none."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from support import Regression, net, points, records, regression, weights

from callback_trainer import Skip


class Chunks(Regression):
    def step(self, batch):
        for part in zip(*(tensor.split(2) for tensor in batch), strict=True):
            super().step(part)


class Recursion(Regression):
    def step(self, batch):
        if len(batch[0]) == 1:
            return super().step(batch)
        return [self.step([tensor[rows] for tensor in batch]) for rows in (slice(1), slice(1, 9))]


class TwoTerms(Regression):
    def step(self, batch):
        self.backward(0.25 * self.loss(batch))
        self.backward(0.75 * self.loss(batch))
        self.optimizer_step()


class OwnBackward(Regression):
    def backward(self, loss):
        loss.backward()


class OwnUpdate(Regression):
    def optimizer_step(self):
        self.optimizer.step()
        self.scheduler.step()


class OwnEpoch(Regression):
    def epoch(self):
        for batch in self.iter_batches():
            self.step(batch)


class OwnTrain(Regression):
    def train(self):
        while self.state.epoch < self.config.epochs:
            self.epoch()


class Rows:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(points(self.count))


EVENTS = [
    f"{kind}-{stage}"
    for kind in ("pre", "post")
    for stage in ("step", "loss", "backward", "optimizer-step", "log", "evaluate", "save", "epoch")
]


class Course:
    """What one seed draws. Skips go by the examples, so that a repeated batch is skipped again."""

    def __init__(self, seed):
        draw = self.draw = random.Random(seed)
        self.count, self.size = draw.randint(13, 20), draw.randint(1, 4)
        self.accumulation, self.epochs = draw.randint(1, 3), draw.randint(1, 3)
        self.clip = draw.choice([None, 0.5])
        starts = range(0, self.count, self.size)
        self.windows = [
            starts[index : index + self.accumulation]
            for index in range(0, len(starts), self.accumulation)
        ]
        self.dropped_batches = {s for w in self.windows[1:] for s in w if draw.random() < 0.2}
        self.dropped_updates = {w[0] for w in self.windows[1:] if draw.random() < 0.2}
        bases = [draw.choice([Chunks, Recursion, TwoTerms, None])]
        bases += [
            cls for cls in (OwnBackward, OwnUpdate, OwnEpoch, OwnTrain) if draw.random() < 0.4
        ]
        self.cls = type("Drawn", (*filter(None, bases), Regression), {})
        self.is_stream = draw.random() < 0.4
        self.intervals = {
            f"{a}_every": draw.choice([1, 2, "epoch"]) for a in ("log", "eval", "save")
        }
        self.accidents = [
            [
                draw.choice(EVENTS),
                draw.randint(1, 6),
                draw.choice(["error", "pause", "stop", "back"]),
            ]
            for _ in range(draw.randint(1, 4))
        ]

    def plain_loop(self):
        model, (x, y) = net(), points(self.count).tensors
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        updates = 0
        for window in self.windows * self.epochs:
            kept = [start for start in window if start not in self.dropped_batches]
            rows = [row for start in kept for row in range(self.count)[start : start + self.size]]
            if rows and window[0] not in self.dropped_updates:
                F.mse_loss(model(x[rows]), y[rows]).backward()
                if self.clip:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip)
                optimizer.step()
                optimizer.zero_grad()
                updates += 1
        return weights(model), updates

    def trainer(self):
        first_values = points(self.count).tensors[1].flatten().tolist()

        def drop_batch(trainer, batch):
            if first_values.index(batch[1][0].item()) in self.dropped_batches:
                raise Skip

        def drop_update(trainer):
            if trainer.data_position[1] in self.dropped_updates:
                raise Skip

        return regression(
            ("pre-step", drop_batch),
            ("pre-optimizer-step", drop_update),
            *((accident[0], self.happening(accident)) for accident in self.accidents),
            cls=self.cls,
            data=Rows(self.count) if self.is_stream else points(self.count),
            eval_data=points(3),
            output_dir="run",
            shuffle=False,
            optimizer="sgd",
            learning_rate=0.1,
            batch_size=self.size,
            gradient_accumulation_steps=self.accumulation,
            epochs=self.epochs,
            max_grad_norm=self.clip,
            save_at_end=True,
            **self.intervals,
        )

    @staticmethod
    def happening(accident):
        def happen(trainer):
            accident[1] -= 1
            event, calls_left, kind = accident
            saved = sorted(trainer.run_folder.glob("checkpoints/step-*"))
            if calls_left:
                return
            if kind == "error":
                raise MemoryError
            if kind != "back":
                setattr(trainer.control, f"should_{kind}", True)
            elif saved and event.endswith(
                ("log", "evaluate", "save", "epoch", "post-optimizer-step")
            ):
                trainer.load(saved[0])

        return happen


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(80))
def test_a_run_ends_as_a_plain_loop_does(seed):
    course = Course(seed)
    trainer = course.trainer()
    for _ in range(len(course.accidents) + 1):
        if course.draw.random() < 0.3:
            trainer = course.trainer()  # as in a new process
        with contextlib.suppress(MemoryError):
            trainer.train()
    expected, updates = course.plain_loop()
    assert torch.allclose(weights(trainer), expected, atol=1e-5, rtol=0)
    assert (trainer.global_step, trainer.state.epoch) == (updates, course.epochs)
    assert trainer.state.samples_seen == course.count * course.epochs
    assert records("run") == trainer.state.log_history
    steps = [record["step"] for record in records("run")]
    assert steps == sorted(set(steps)) and "eval_loss" in records("run")[-1]
