"""Classify scikit-learn's handwritten digits. Needs `pip install scikit-learn`."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset

from callback_trainer import Trainer, TrainerConfig, training_only


class DigitsConfig(TrainerConfig):
    noise: float = 0.1


@training_only
def penalise_large_weights(trainer, loss):
    return loss + 1e-5 * sum(p.square().sum() for p in trainer.model.parameters())


class Digits(Trainer):
    name = "digits"
    config: DigitsConfig
    callbacks = [("post-loss", penalise_large_weights)]

    def create_model(self):
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def create_data(self, split):
        images, labels = load_digits(return_X_y=True)
        train, held_out = train_test_split(range(len(labels)), random_state=0, stratify=labels)
        rows = train if split == "train" else held_out
        return TensorDataset(torch.tensor(images[rows] / 16).float(), torch.tensor(labels[rows]))

    def loss(self, batch):
        images, labels = batch
        return F.cross_entropy(self.model(images), labels)

    def eval_step(self, batch):
        images, labels = batch
        accuracy = (self.model(images).argmax(1) == labels).float().mean()
        return {"loss": self.loss(batch), "accuracy": accuracy}

    def pre_step_callback(self, batch):
        images, labels = batch
        return images + self.config.noise * torch.randn_like(images), labels


if __name__ == "__main__":
    config = DigitsConfig(
        epochs=30,
        batch_size=32,
        learning_rate=1e-2,
        scheduler="cosine",
        log_every=250,
        eval_every=250,
    )
    trainer = Digits(config)
    trainer.train()
    print(f"held-out accuracy: {trainer.evaluate()['eval_accuracy']:.1%}")
