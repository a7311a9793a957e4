"""A text classification script on a small BERT, under transformers' Trainer and under ours.

Both get the same arguments and batches, on one thread. The time is for building the trainer and
for all of `train()`, with an evaluation and its metrics, and a checkpoint.
"""

import functools
import random
import tempfile

import datasets
import torch
import transformers

from callback_trainer import hf

from .language import word_tokenizer
from .timing import alternate, report, seconds

WORDS, UPDATES, BATCH = 2000, 40, 8
TARGET = 1.0


def rows(count):
    draw = random.Random(0)

    def row():
        ids = draw.choices(range(WORDS - 1), k=draw.randint(16, 64))
        return {"input_ids": ids, "label": draw.randrange(2), "text": "unused"}

    return datasets.Dataset.from_list([row() for _ in range(count)])


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def script(library, tokenizer, data, options):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.BertForSequenceClassification(config)
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir=options.folder),
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        eval_strategy="epoch",
        use_cpu=options.device == "cpu",
    )

    def work():
        library.Trainer(
            model,
            arguments,
            train_dataset=data,
            eval_dataset=data.select(range(8 * BATCH)),
            processing_class=tokenizer,
            compute_metrics=accuracy,
        ).train()

    return seconds(work, options.device)


def run(options):
    torch.set_num_threads(1)
    tokenizer, data = word_tokenizer(WORDS), rows(UPDATES * BATCH)
    sides = {
        name: functools.partial(script, library, tokenizer, data, options)
        for name, library in {"transformers": transformers, "ours": hf}.items()
    }
    title = f"BERT of 2 layers and width 128, {UPDATES} updates"
    report(title, alternate(sides, options.rounds), {"ours": TARGET}, "s", 1)
