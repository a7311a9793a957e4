"""WGAN-GP on a ring of eight Gaussians: five updates of the critic for each of the generator."""

import math

import torch
from torch import nn

from callback_trainer import Trainer, TrainerConfig


class GANConfig(TrainerConfig):
    critic_updates: int = 5
    penalty: float = 0.1
    noise_width: int = 8


def ring(count):
    angles = torch.randint(8, (count,)) * math.pi / 4
    return 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(count, 2)


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class WGAN(Trainer):
    config: GANConfig

    def create_model(self):
        return nn.ModuleDict({"critic": mlp(2, 1), "generator": mlp(self.config.noise_width, 2)})

    def create_optimizer(self):
        rate = self.config.learning_rate
        return {
            name: torch.optim.Adam(network.parameters(), rate, betas=(0.5, 0.9))
            for name, network in self.model.items()
        }

    def active_optimizers(self):
        cycle = self.config.critic_updates + 1
        is_generators_turn = self.global_step % cycle == cycle - 1
        return ["generator" if is_generators_turn else "critic"]

    def loss(self, real):
        critic, fake = self.model.critic, self.generate(len(real))
        if "generator" in self.active:
            return -critic(fake).mean()  # the critic's gradients from this are dropped
        fake = fake.detach()
        distance = critic(real).mean() - critic(fake).mean()
        self.record("distance", distance)
        return self.config.penalty * self.gradient_penalty(real, fake) - distance

    def generate(self, count):
        return self.model.generator(torch.randn(count, self.config.noise_width, device=self.device))

    def gradient_penalty(self, real, fake):
        between = real.lerp(fake, torch.rand(len(real), 1, device=self.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.model.critic(between).sum(), between, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = WGAN(
        GANConfig(max_steps=6000, batch_size=128, log_every=1200), train_data=ring(12800)
    )
    trainer.train()
    radius = trainer.generate(1000).norm(dim=1).median()
    print(f"median distance of the samples from the centre: {radius:.2f} (the data's is 2.00)")
