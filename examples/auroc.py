"""A classifier with AUROC on two sets, its best weights, and predictions. Needs scikit-learn."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from callback_trainer import EarlyStopping, Trainer


class Diagnosis(Trainer):
    def create_model(self):
        return nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))

    def loss(self, batch):
        features, labels = batch
        return F.binary_cross_entropy_with_logits(self.model(features), labels)

    def eval_step(self, batch):
        self.collect(scores=self.predict_step(batch), labels=batch[1])
        return {"loss": self.loss(batch)}

    def compute_metrics(self, collected):
        return {"auroc": roc_auc_score(collected["labels"], collected["scores"])}

    def predict_step(self, batch):
        return self.model(batch[0]).sigmoid()


def splits():
    """Data to train on, and held-out cases as they were measured and with noise added."""
    features, labels = (torch.tensor(a).float() for a in load_breast_cancer(return_X_y=True))
    generator = torch.Generator().manual_seed(0)
    train, held_out = torch.randperm(len(labels), generator=generator).split(400)
    features = (features - features[train].mean(0)) / features[train].std(0)
    noise = 2 * torch.randn(len(held_out), 30, generator=generator)
    return TensorDataset(features[train], labels[train]), {
        "clean": TensorDataset(features[held_out], labels[held_out]),
        "noisy": TensorDataset(features[held_out] + noise, labels[held_out]),
    }


if __name__ == "__main__":
    train, sets = splits()
    config = {
        "epochs": 50,
        "metric_for_best": "noisy_auroc",
        "load_best_at_end": True,
        "keep_last": 1,
    }
    trainer = Diagnosis(config, train_data=train, eval_data=sets, callbacks=[EarlyStopping()])
    trainer.train()
    chances = trainer.predict(sets["clean"])
    print(f"{int((chances > 0.5).sum())} of {len(chances)} held-out cases are predicted benign.")
