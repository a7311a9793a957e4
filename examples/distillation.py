"""A small student learns scikit-learn's digits from a teacher. Needs `pip install scikit-learn`."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

from callback_trainer import Trainer, TrainerConfig


class DistilConfig(TrainerConfig):
    temperature: float = 2.0
    teacher_share: float = 0.5


class Classifier(Trainer):
    def loss(self, batch):
        images, labels = batch
        return F.cross_entropy(self.model(images), labels)

    def eval_step(self, batch):
        images, labels = batch
        return {"accuracy": (self.model(images).argmax(1) == labels).float().mean()}


class Student(Classifier):
    """The teacher is no part of the model, so it is not trained, saved or exported."""

    config: DistilConfig

    def __init__(self, config, *, teacher, **parts):
        super().__init__(config, **parts)
        self.teacher = teacher.to(self.device).eval()

    def loss(self, batch):
        images, labels = batch
        heat, share = self.config.temperature, self.config.teacher_share
        with torch.no_grad():
            wanted = (self.teacher(images) / heat).softmax(1)
        logits = self.model(images)
        imitation = F.kl_div((logits / heat).log_softmax(1), wanted, reduction="batchmean")
        self.record("imitation", imitation)
        return share * heat**2 * imitation + (1 - share) * F.cross_entropy(logits, labels)


def digits():
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    return random_split(data, [0.75, 0.25], torch.Generator().manual_seed(0))


def mlp(width):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))


if __name__ == "__main__":
    torch.manual_seed(0)
    train, held_out = digits()
    config = {"epochs": 20, "batch_size": 32, "learning_rate": 1e-2, "progress": False}
    teacher = Classifier(config, model=mlp(256), train_data=train)
    teacher.train()
    student = Student(config, teacher=teacher.model, model=mlp(16), train_data=train)
    student.train()
    for name, trainer in {"teacher": teacher, "student": student}.items():
        print(f"{name}: {trainer.evaluate(held_out)['eval_accuracy']:.1%}")
