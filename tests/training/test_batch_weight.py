"""The default weight makes a split update, and an evaluation, equal the whole batch's."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as T
from support import ask, at_step, config, weights
from torch import nn
from torch.utils.data import default_collate

from callback_trainer import Trainer, TrainingError

CLASSES = 12
LENGTHS = [6, 6, 2, 3, 6, 2, 5, 2]  # the first batch has no padding
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BERT = dict(SMALL, vocab_size=CLASSES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
LLAMA = dict(SMALL, vocab_size=CLASSES, num_key_value_heads=2)


class Tagger(nn.Module):
    """Its loss is `criterion(logits, **rest of the batch)`."""

    def __init__(self, criterion, is_blank=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, 4), nn.Linear(4, CLASSES)
        self.criterion = criterion
        if is_blank:
            nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)

    def forward(self, input_ids, **rest):
        return {"loss": self.criterion(self.head(self.embed(input_ids)).transpose(1, 2), **rest)}


def tokens():
    return torch.randint(3, CLASSES, (6,))


def padded(length, value=-100):
    return torch.where(torch.arange(6) < length, tokens(), value)


def rows(ignored=-100):
    return [{"input_ids": tokens(), "labels": padded(n, ignored)} for n in LENGTHS]


def by_token(logits, labels):
    return F.cross_entropy(logits, labels)


def shifted(logits, labels):
    return F.cross_entropy(logits[..., :-1], labels[:, 1:])


def by_example(logits, labels):
    return (F.cross_entropy(logits, labels, reduction="none").sum(1) / (labels >= 0).sum(1)).mean()


def by_mask(logits, y, keep):
    return ((logits[:, 0] - y).square() * keep).sum() / keep.sum()


def summed(logits, labels):
    return F.cross_entropy(logits, labels, reduction="sum")


def root_of_mean(logits, labels):
    return (logits.square().mean() * labels.float().square().mean()).sqrt()


def speech():
    off = [
        "hidden_dropout",
        "attention_dropout",
        "activation_dropout",
        "final_dropout",
        "layerdrop",
    ]
    settings = T.Wav2Vec2Config(
        **SMALL,
        **dict.fromkeys(off, 0.0),
        vocab_size=CLASSES,
        conv_dim=(4,),
        conv_stride=(4,),
        conv_kernel=(4,),
        num_conv_pos_embeddings=2,
        num_conv_pos_embedding_groups=2,
        apply_spec_augment=False,
        ctc_loss_reduction="mean",
    )
    data = [{"input_values": torch.randn(80), "labels": padded(n)} for n in LENGTHS]
    return T.Wav2Vec2ForCTC(settings), data


def translation():
    settings = T.EncoderDecoderConfig.from_encoder_decoder_configs(
        T.BertConfig(**BERT), T.BertConfig(**BERT)
    )
    settings.decoder_start_token_id, settings.pad_token_id = 1, 0
    return T.EncoderDecoderModel(settings), rows()


def pixels():
    def criterion(logits, labels):
        return F.cross_entropy(logits.unflatten(2, (2, 3)), labels, ignore_index=255)

    return Tagger(criterion), [r | {"labels": r["labels"].view(2, 3)} for r in rows(255)]


def weighted_classes():
    def criterion(logits, labels):
        return F.cross_entropy(logits.mean(2), labels, torch.arange(1.0, CLASSES + 1).to(logits))

    return Tagger(criterion), [r | {"labels": r["labels"][0]} for r in rows()]


def masked():
    data = [{"input_ids": tokens(), "y": torch.randn(6), "keep": padded(n) > 0} for n in LENGTHS]
    return Tagger(by_mask), data


JOBS = {
    "tokens": lambda: (Tagger(by_token), rows()),
    "shifted, with a head of zeros": lambda: (Tagger(shifted, is_blank=True), rows()),
    "examples, with a head of zeros": lambda: (Tagger(by_example, is_blank=True), rows()),
    "padding of 0": lambda: (
        Tagger(lambda logits, labels: F.cross_entropy(logits, labels, ignore_index=0)),
        rows(0),
    ),
    "a mask": masked,
    "pixels": pixels,
    "weighted classes": weighted_classes,
    "ctc": speech,
    "encoder and decoder": translation,
    "llama": lambda: (T.LlamaForCausalLM(T.LlamaConfig(**LLAMA)), rows()),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def job(model, data, *callbacks, cls=Trainer, eval_data=None, **settings):
    defaults = {"batch_size": 2, "gradient_accumulation_steps": 4, "shuffle": False}
    settings = defaults | {"optimizer": "sgd", "learning_rate": 0.5} | settings
    return cls(
        config(**settings), model=model, train_data=data, eval_data=eval_data, callbacks=callbacks
    )


def assert_is_the_whole_batchs(model, data, **settings):
    plain = copy.deepcopy(model)
    plain(**default_collate(data))["loss"].backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    trainer = job(model, data, eval_data=data, eval_batch_size=3, **settings)
    score = trainer.train().log_history[-1]["eval_loss"]
    torch.testing.assert_close(weights(trainer).cpu(), weights(plain), atol=1e-5, rtol=0)
    assert score == pytest.approx(plain(**default_collate(data))["loss"].item(), rel=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", JOBS)
def test_a_split_update_and_an_evaluation_equal_the_whole_batchs(name, size):
    assert_is_the_whole_batchs(
        *JOBS[name](), batch_size=size, gradient_accumulation_steps=8 // size
    )


def test_a_loss_of_the_users_is_weighed_as_the_models_own():
    class Wrapping(Trainer):
        def loss(self, batch):
            return self.model(**batch)["loss"]

    assert_is_the_whole_batchs(Tagger(shifted), rows(), cls=Wrapping)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_count_is_found_through_noise_and_rounding(dtype):
    model = Tagger(lambda logits, labels: shifted(logits + torch.randn_like(logits), labels))
    trainer = job(model.to(dtype), rows())
    trainer.train()
    assert trainer.batch_weight(default_collate(rows())) == sum(LENGTHS) - len(LENGTHS)


def test_soft_labels_among_hard_ones_count_examples():
    hard = {"input_ids": torch.stack([tokens(), tokens()]), "labels": torch.tensor([1, 2])}
    model = Tagger(lambda logits, labels: F.cross_entropy(logits.mean(2), labels))
    trainer = job(model, rows(), device="cpu")
    soft = hard | {"labels": F.one_hot(hard["labels"], CLASSES).float()}
    assert trainer.batch_weight(hard) == trainer.batch_weight(soft) == 2


def test_measuring_leaves_no_trace():
    class Restless(Tagger):
        def __init__(self):
            super().__init__(by_token)
            self.calls, self.norm = 0, nn.BatchNorm1d(6)
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, input_ids, labels):
            self.calls += 1
            self.seen += 1
            hidden = F.dropout(self.norm(self.embed(input_ids)), 0.3)
            return {"loss": by_token(self.head(hidden).transpose(1, 2), labels)}

    model, data, events = Restless(), rows(), []
    plain = copy.deepcopy(model)
    callback = "pre-loss", lambda trainer: events.append(trainer.global_step)
    job(model, data, callback, gradient_accumulation_steps=1, device="cpu").train()
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for start in range(0, 8, 2):
        plain(**default_collate(data[start : start + 2]))["loss"].backward()
        optimizer.step(), optimizer.zero_grad()
    assert torch.equal(weights(model), weights(plain))
    assert (model.calls, events) == (4, [0, 1, 2, 3])


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_measuring_draws_nothing_from_a_models_own_generator(kind):
    class Noisy(Tagger):
        def forward(self, input_ids, labels):
            hidden = self.embed(input_ids) + self.generator.random()
            return {"loss": by_token(self.head(hidden).transpose(1, 2), labels)}

    model, plain = Noisy(by_token), kind(5)
    model.generator = kind(5)
    job(model, rows(), gradient_accumulation_steps=1, device="cpu").train()
    assert model.generator.random() == [plain.random() for _ in range(5)][-1]  # after four batches


@pytest.mark.parametrize("criterion", [summed, root_of_mean])
def test_a_loss_without_a_weight_is_refused_only_where_batches_are_joined(criterion):
    class Weighing(Trainer):
        def batch_weight(self, batch):
            return 1

    data = rows()[::-1]
    with pytest.raises(TrainingError, match=r"gradient accumulation.*define batch_weight"):
        job(Tagger(criterion), data).train()
    assert job(Tagger(criterion), data, cls=Weighing).train().global_step == 1
    plain = {"gradient_accumulation_steps": 1, "batch_size": 4}
    trainer = job(Tagger(criterion), data, eval_data=data[:4], **plain)
    assert "eval_loss" in trainer.train().log_history[-1]
    with pytest.raises(TrainingError, match="in an evaluation"):
        trainer.evaluate(data)
    trainer = job(Tagger(criterion), data, eval_data=data, **plain)
    with pytest.raises(TrainingError, match="in each evaluation"):
        trainer.train()
    assert trainer.global_step == 0
    with pytest.raises(TrainingError, match="micro_batch_size"):
        job(Tagger(criterion), data, micro_batch_size=2, **plain).train()


def test_a_models_own_error_is_not_taken_for_a_matter_of_weights():
    with pytest.raises(TypeError, match="colour"):
        job(Tagger(by_token), [row | {"colour": 1} for row in rows()]).train()


def test_a_resumed_run_goes_on_with_the_count_that_it_had():
    def run(folder, *callbacks):
        torch.manual_seed(0)
        passes = []
        trainer = job(*weighted_classes(), *callbacks, output_dir=folder, epochs=2)
        trainer.model.register_forward_hook(lambda *_: passes.append(1))
        trainer.train()
        return weights(trainer), len(passes)

    run("run", at_step(1, ask("pause")))
    resumed, passes = run("run")
    assert torch.equal(resumed, run("whole")[0]) and passes == 4
