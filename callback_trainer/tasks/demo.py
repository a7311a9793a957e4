"""The demo: learn the text of Python's language reference, with three callbacks at work."""

import functools
import math
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor
from torch.utils.data import TensorDataset

from callback_trainer import Count, Interval, Positive, Rate, Trainer, TrainerConfig, training_only

from .byte_transformer import BYTES, ByteTransformer

_HEADS = 4


class DemoConfig(TrainerConfig):
    """The demo's settings: other defaults for the trainer's keys, and five keys of its own."""

    max_steps: Positive | None = 900
    batch_size: Positive = 32
    learning_rate: Rate = 5e-3
    scheduler: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup_steps: Count = 40
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    eval_every: Interval = 300

    context: Positive = 64
    width: Annotated[int, Field(gt=0, multiple_of=_HEADS)] = 96
    layers: Positive = 2
    typo_rate: Annotated[float, Field(ge=0, le=1)] = 0.01
    z_loss: Rate = 1e-4


class PrintSample:
    """A callback object: after each evaluation, lets the model go on from a prompt."""

    prompt = b"The statement "

    def post_evaluate_callback(self, trainer: "DemoTrainer") -> None:
        text = torch.tensor([list(self.prompt)], device=trainer.device)
        with torch.no_grad():
            for _ in range(80):
                logits = trainer.model(text[:, -trainer.config.context :])[:, -1]
                text = torch.cat(
                    [text, (logits / 0.6).nan_to_num().softmax(-1).multinomial(1)], dim=1
                )
        trainer.report(f"sample: {bytes(text[0].tolist()).decode(errors='replace')!r}")


class DemoTrainer(Trainer):
    """Trains a small transformer to predict the next byte of a text."""

    name = "demo"
    config: DemoConfig
    callbacks = [PrintSample]

    def create_model(self) -> ByteTransformer:
        return ByteTransformer(self.config.context, self.config.width, self.config.layers, _HEADS)

    def create_data(self, split: str) -> TensorDataset:
        return windows(split, self.config.context)

    def loss(self, batch: Any) -> Tensor:
        inputs, targets = batch
        self.logits = self.model(inputs)
        return F.cross_entropy(self.logits.flatten(0, 1), targets.flatten())

    def pre_step_callback(self, batch: Any) -> Any:
        """Rewrites the batch: typos in the input, so that the model learns to get past one."""
        inputs, targets = batch
        typos = torch.rand_like(inputs, dtype=torch.float) < self.config.typo_rate
        self.record("typos", typos.float().mean())
        return torch.where(typos, torch.randint_like(inputs, 32, 127), inputs), targets

    @training_only
    def post_loss_callback(self, loss: Tensor) -> Tensor:
        """Rewrites the loss: a penalty that keeps the logits from drifting."""
        penalty: Tensor = self.config.z_loss * self.logits.float().logsumexp(-1).square().mean()
        self.record("z_loss", penalty)
        return loss + penalty

    def post_train_callback(self) -> None:
        losses = [
            record["eval_loss"] for record in self.state.log_history[-1:] if "eval_loss" in record
        ]
        ours = losses[0] if losses else self.evaluate()["eval_loss"]
        bigram = bigram_loss(self.config.context)
        if self.rank == 0:
            print("Held-out loss, in nats per byte:")
            for name, loss in {
                "transformer": ours,
                "bigram": bigram,
                "guessing": math.log(BYTES),
            }.items():
                print(f"  {name:<13}{loss:.3f}")


@functools.cache
def reference_text() -> dict[str, bytes]:
    """Every tenth run of 20 paragraphs is held out."""
    from pydoc_data.topics import topics

    # Topics quote each other, and a repeated paragraph would leak into the held-out part.
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    parts: dict[str, list[str]] = {"train": [], "eval": []}
    for index, paragraph in enumerate(paragraphs):
        parts["eval" if index // 20 % 10 == 9 else "train"].append(paragraph)
    return {split: "\n\n".join(part).encode() for split, part in parts.items()}


def windows(split: str, context: int, overlap: int = 4) -> TensorDataset:
    """Inputs with the bytes that follow them. Only training windows overlap."""
    text = torch.tensor(list(reference_text()[split]))
    cut = text.unfold(0, context + 1, max(1, context // overlap) if split == "train" else context)
    return TensorDataset(cut[:, :-1], cut[:, 1:])


def bigram_loss(context: int) -> float:
    """The held-out loss of predicting each byte from the one before, by counting."""
    text = torch.tensor(list(reference_text()["train"]))
    pairs = torch.bincount(text[:-1] * BYTES + text[1:], minlength=BYTES * BYTES)
    counts = pairs.view(BYTES, BYTES) + 0.01  # an unseen pair is unlikely, not impossible
    inputs, targets = windows("eval", context).tensors
    return float(-(counts / counts.sum(1, keepdim=True))[inputs, targets].log().mean())
