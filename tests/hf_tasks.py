"""Tiny random models of transformers' usual tasks, with data as a script would hand it over."""

import random

import datasets
import torch
import transformers
from tokenizers import Tokenizer, models

from callback_trainer import hf

WORDS, PAD = 24, 0
BERT = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.3,
}


def tokenizer():
    words = {f"w{index}": index for index in range(WORDS)}
    core = Tokenizer(models.WordLevel(words, unk_token="w2"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", eos_token="w1"
    )


def rows_of(make, count=22):
    draw = random.Random(0)

    def row():
        ids = [draw.randrange(2, WORDS) for _ in range(draw.randint(3, 9))]
        return {"input_ids": ids, "text": "a leftover column", **make(draw, ids)}

    return datasets.Dataset.from_list([row() for _ in range(count)])


def some_of(draw, labels):
    return [labels[0], *(label if draw.random() < 0.5 else -100 for label in labels[1:])]


def text(**settings):
    config = transformers.BertConfig(**BERT | settings, num_labels=3)
    data = rows_of(lambda draw, ids: {"label": draw.randrange(3)})
    return transformers.BertForSequenceClassification(config), data, None


def tokens():
    model = transformers.BertForTokenClassification(transformers.BertConfig(**BERT, num_labels=3))
    data = rows_of(lambda draw, ids: {"labels": some_of(draw, [each % 3 for each in ids])})
    return model, data, transformers.DataCollatorForTokenClassification(tokenizer())


def images():
    sizes = {key: value for key, value in BERT.items() if key != "vocab_size"}
    config = transformers.ViTConfig(**sizes, image_size=4, patch_size=2, num_labels=3)
    model = transformers.ViTForImageClassification(config)
    data = [{"pixel_values": torch.randn(3, 4, 4), "label": n % 3, "file": "a"} for n in range(22)]
    return model, data, transformers.default_data_collator


def answers():
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**BERT))
    # Of one length, since this loss counts the padding among the places to choose from.
    data = rows_of(
        lambda draw, ids: {
            "input_ids": (ids * 2)[:6],
            "start_positions": draw.randrange(3),
            "end_positions": draw.randrange(3, 6),
        }
    )
    return model, data, None


def masked():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**BERT))
    data = rows_of(lambda draw, ids: {"labels": some_of(draw, ids)})
    return model, data, transformers.DataCollatorForTokenClassification(tokenizer())


def causal():
    config = transformers.LlamaConfig(**BERT, pad_token_id=PAD, eos_token_id=1, bos_token_id=None)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return transformers.LlamaForCausalLM(config), rows_of(lambda draw, ids: {}), collator


def translation():
    config = transformers.T5Config(
        vocab_size=WORDS,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=PAD,
    )
    model = transformers.T5ForConditionalGeneration(config)
    data = rows_of(lambda draw, ids: {"labels": [*ids[: draw.randint(1, 6)], 1]})
    return model, data, transformers.DataCollatorForSeq2Seq(tokenizer(), model)


TASKS = [text, tokens, images, answers, masked, causal, translation]


def trainer_for(task, library=hf, folder="run", cls=None, given=None, **settings):
    """The same script for either library. `given` goes to the constructor."""
    torch.manual_seed(0)
    model, data, collator = task()
    prefix = "Seq2Seq" if task is translation else ""
    usual = {
        "use_cpu": True,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # Adam would magnify the rounding of gradients that are zero
        "num_train_epochs": 2,
    }
    settings = {key: value for key, value in (usual | settings).items() if value is not ...}
    parts = {
        "model": model,
        "args": getattr(transformers, f"{prefix}TrainingArguments")(folder, **settings),
        "data_collator": collator,
        "train_dataset": data,
        "eval_dataset": data,
        "processing_class": None if task is images else tokenizer(),
    }
    return (cls or getattr(library, f"{prefix}Trainer"))(**parts | (given or {}))


def weights(holder):
    model = getattr(holder, "unwrapped_model", None) or (
        holder if isinstance(holder, torch.nn.Module) else holder.model
    )
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def trained(*arguments, **settings):
    trainer = trainer_for(*arguments, **settings)
    trainer.train()
    return trainer


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), atol=2e-5, rtol=0)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}
