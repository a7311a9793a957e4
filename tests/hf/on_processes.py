"""A transformers script on two processes, beside a plain loop on the whole batches."""

import os
import sys

import numpy as np
import torch
import transformers
from hf_tasks import accuracy, assert_same_weights, tokens, trainer_for, translation, weights
from support import ask, at_step

SETTINGS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "lr_scheduler_type": "constant",
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
}


def whole_batches(task):
    torch.manual_seed(0)
    model, data, collator = task()
    rows = list(data.remove_columns("text"))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, weight_decay=0)
    for start in [0, 8, 16] * 2:
        model(**collator(rows[start : start + 8])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), collator(rows)


def trains_resumes_scores_and_saves(folder, **settings):
    def job(*callbacks):
        given = {"compute_metrics": accuracy, "callbacks": callbacks}
        trainer = trainer_for(tokens, folder=folder, given=given, **SETTINGS, **settings)
        trainer.train()
        return trainer

    job(at_step(2, ask("pause")))
    trainer = job()
    if trainer.is_world_process_zero() or trainer.model_is_sharded:
        trainer.save_model()
    torch.distributed.barrier()
    model, batch = whole_batches(tokens)
    assert_same_weights(transformers.BertForTokenClassification.from_pretrained(folder), model)
    output, expected = trainer.predict(trainer.eval_dataset), model(**batch)
    labelled = batch["labels"].numpy() != -100
    assert np.array_equal(output.label_ids, batch["labels"])
    assert np.allclose(output.predictions[labelled], expected.logits.detach()[labelled], atol=1e-3)
    assert abs(trainer.evaluate()["eval_loss"] - expected.loss.item()) < 1e-4
    trainer.save_metrics("test", output.metrics)
    trainer.save_state()


def generates():
    trainer = trainer_for(translation, folder="t5", predict_with_generate=True, **SETTINGS)
    trainer.train()
    model, batch = whole_batches(translation)
    torch.testing.assert_close(weights(trainer), weights(model), atol=1e-4, rtol=0)
    found = trainer.predict(trainer.eval_dataset, max_length=4).predictions
    assert np.array_equal(
        found,
        model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_length=4),
    )


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    trains_resumes_scores_and_saves("ddp")
    trains_resumes_scores_and_saves("fsdp", fsdp=True)
    generates()
    print("all agree")
