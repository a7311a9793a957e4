"""`causal-lm` on chats with images, against the plain model and its processor."""

import base64
import json
import pickle
import re
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
from devices import launch
from support import DEVICE, at_step, weights
from tiny_lm import causal_lm, make_llama
from tiny_vlm import CHATS, FAMILIES, make_vlm, picture, processor_of, say, write_chats

from callback_trainer import CheckpointError, ConfigError, LoRA, build_trainer
from callback_trainer.cli.main import main
from callback_trainer.lm import DataError, Example

Plain = transformers.AutoModelForImageTextToText
THREE = FAMILIES[:3]
ASKED = [{"role": "user", "content": "<image>What is it?"}, CHATS[0][1]]


def plain_inputs(folder, chat):
    """What transformers alone makes of a chat. Each character of these chats is one token."""
    processor = processor_of(folder)

    def process(turns, **options):
        turns = json.loads(json.dumps(turns).replace("pictures/", "data/pictures/"))
        options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processor.apply_chat_template(turns, **options))

    inputs = process(chat)
    ids = inputs["input_ids"]
    labels = torch.full_like(ids, -100)
    for index in range(1, len(chat), 2):
        start = process(chat[:index], add_generation_prompt=True)["input_ids"].shape[1]
        end = process(chat[: index + 1])["input_ids"].shape[1] - 1  # a line break or a space
        labels[0, start:end] = ids[0, start:end]
    if isinstance(processor, transformers.LlavaProcessor):  # its template has no end token
        ids[0, -1] = labels[0, -1] = processor.tokenizer.eos_token_id
    return inputs | {"labels": labels}


def plain_loss(model, folder):
    """Each chat goes through the model alone."""
    rows = [plain_inputs(folder, chat) for chat in CHATS]
    counts = [(row["labels"] != -100).sum() for row in rows]
    return sum(model(**row).loss * n for row, n in zip(rows, counts, strict=True)) / sum(counts)


def examples(rows, kind="qwen2_vl", **settings):
    model = "base" if Path("base").exists() else make_vlm(kind)
    if isinstance(rows, list):
        return causal_lm(model, write_chats(rows), **settings).train_dataloader.dataset
    return causal_lm(model, None, given={"train_data": rows}, **settings).train_dataloader.dataset


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_an_update_is_the_plain_models_however_the_rows_are_split(kind):
    folder, file = make_vlm(kind), write_chats()
    model = Plain.from_pretrained(folder)
    loss = plain_loss(model, folder)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    settings = {"optimizer": "sgd", "learning_rate": 0.1, "max_grad_norm": None, "shuffle": False}
    for size in (6, 2):  # the second batch of two has no image
        split = {"batch_size": size, "gradient_accumulation_steps": 6 // size}
        trainer = causal_lm(folder, file, eval_file=file, max_steps=1, **settings, **split)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
        trainer.train()
        ours = trainer.unwrapped_model.state_dict()
        torch.testing.assert_close(ours, model.state_dict(), check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", THREE)
@pytest.mark.parametrize("merge", ["no adapters", False, True])
def test_the_export_gives_the_trainers_loss_through_its_own_processor(kind, merge):
    def change(trainer, processor):
        processor.image_processor.image_mean = [0.1] * 3
        if kind == "qwen2_vl":
            processor.image_processor.size.longest_edge = 256

    lora = [] if merge == "no adapters" else [LoRA(merge=merge)]
    file, changed = write_chats(), ("post-create-processor", change)
    settings = {"eval_file": file, "max_steps": 2, "output_dir": "run"}
    trainer = causal_lm(make_vlm(kind), file, changed, *lora, **settings)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    export, after = trainer.export(), trainer.evaluate()["eval_loss"]
    assert after < before
    if merge is False:
        model = peft.PeftModel.from_pretrained(Plain.from_pretrained("base"), export)
    else:
        model = Plain.from_pretrained(export)
    assert plain_loss(model, export).item() == pytest.approx(after, rel=1e-5)
    ours, theirs = (
        json.loads(Path(f, "processor_config.json").read_text()) for f in (export, "base")
    )
    assert ours["image_processor"]["image_mean"] == [0.1] * 3
    assert kind != "qwen2_vl" or ours["image_processor"]["size"]["longest_edge"] == 256
    assert all(ours.get(key) == theirs.get(key) for key in ("processor_class", "video_processor"))


def test_adapters_go_on_in_a_second_stage_and_merge():
    file = write_chats()
    first = causal_lm(make_vlm("llava"), file, LoRA(merge=False), eval_file=file, max_steps=2)
    first.train()
    export, loss = str(first.export("adapters")), first.evaluate()["eval_loss"]
    second = causal_lm(export, file, LoRA(), eval_file=file)
    assert second.evaluate()["eval_loss"] == pytest.approx(loss)
    main(["merge", export, "merged"])
    assert plain_loss(Plain.from_pretrained("merged"), "merged").item() == pytest.approx(loss)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_resume_is_exact_in_a_moved_folder_and_refuses_other_images(streaming):
    def run(file, output, *callbacks):
        settings = {"batch_size": 2, "max_steps": 5, "save_every": 2, "streaming": streaming}
        trainer = causal_lm(
            "base", file, LoRA(dropout=0.2), *callbacks, output_dir=output, **settings
        )
        trainer.train()
        return trainer

    make_vlm("qwen2_vl")
    whole = run(write_chats(), "whole")
    with pytest.raises(ZeroDivisionError):
        run("data/chats.jsonl", "paused", at_step(3, lambda trainer: 1 / 0))
    shutil.move("data", "moved")
    picture(6).save("moved/pictures/0.png")  # of the same size, so the tokens stay
    with pytest.raises(CheckpointError, match="other examples"):
        run("moved/chats.jsonl", "paused")
    picture(0).save("moved/pictures/0.png")
    steps = []
    resumed = run("moved/chats.jsonl", "paused", ("pre-step", lambda trainer: steps.append(1)))
    assert len(steps) < 5
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


def test_all_spellings_of_a_row_give_one_example():
    write_chats()
    content = Path("data/pictures/0.png").read_bytes()
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    question, answer = {"type": "text", "text": "What is it?"}, CHATS[0][1]
    path = "pictures/0.png"

    def asked(part):
        return [{"role": "user", "content": [part, question]}, answer]

    share_gpt = [
        {"from": "human", "value": ASKED[0]["content"]},
        {"from": "gpt", "value": "A cat."},
    ]
    first, *others = examples(
        [
            CHATS[0],
            asked({"type": "image_url", "image_url": {"url": url}}),
            {"messages": asked({"type": "image"}), "images": [path]},
            {"messages": ASKED, "image": str(Path("data", path).absolute())},
            {"conversations": share_gpt, "image": path},
            {"prompt": "What is it?", "completion": "A cat.", "images": [path]},
            {"instruction": "What is it?", "output": "A cat.", "image_path": path},
        ]
    )
    for other in others:
        assert all(other[key].equal(first[key]) for key in ("input_ids", "labels"))
        assert [image.read() for image in other["images"]] == [content]


@pytest.mark.parametrize("kind", ["table", "stream", "folder", "pictures"])
def test_images_in_datasets_are_learnt_alike_and_are_not_held(kind):
    folder, file = make_vlm("qwen2_vl"), write_chats()
    rows = []
    for chat in json.loads(json.dumps(CHATS)):
        paths = [part.pop("path") for turn in chat for part in turn["content"] if "path" in part]
        rows.append({"messages": chat, "images": [picture(int(Path(p).stem)) for p in paths]})
    table = datasets.Dataset.from_list(rows)
    table.save_to_disk("saved")
    data = {"table": table, "stream": table.to_iterable_dataset(), "pictures": rows}.get(kind)
    settings = {"batch_size": 2, "max_steps": 3, "shuffle": False}
    ours = causal_lm(folder, None if data else "saved", given={"train_data": data}, **settings)
    theirs = causal_lm(folder, file, **settings)
    ours.train(), theirs.train()
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)
    if kind != "stream":
        dataset, collate = pickle.loads(
            pickle.dumps((ours.train_dataloader.dataset, ours.train_dataloader.collate_fn))
        )
        assert all(isinstance(i.source, Path) for e in dataset for i in e.get("images", ()))
        assert len(collate(list(dataset))["image_grid_thw"]) == 6


def test_rows_that_differ_only_in_their_images_fall_on_both_sides():
    rows = [{"messages": ASKED, "image": f"pictures/{number}.png"} for number in range(6)]
    assert 0 < len(examples(rows, eval_share=0.3)) < 6


@pytest.mark.parametrize(
    ("row", "settings", "problem"),
    [
        ({"messages": ASKED, "image": "none.png"}, {}, "cannot read the image .*none.png"),
        ({"messages": ASKED, "image": "chats.jsonl"}, {}, "no known format"),
        ({"messages": ASKED, "image": "half.png"}, {}, "cannot read the image .*half.png"),
        ({"messages": ASKED, "image": "https://example.invalid/a.png"}, {}, "Download it"),
        ({"messages": ASKED, "image": 3}, {}, "an image is a path"),
        ({"messages": ASKED}, {}, "the row has no image"),
        ({"messages": ASKED, "images": ["pictures/0.png"] * 2}, {}, "2 images, .* 1 place"),
        ({"messages": CHATS[2] * 2, "images": ["pictures/0.png"] * 2}, {}, "0 places"),
        ({"messages": CHATS[0], "image": "pictures/0.png"}, {}, "both in the turns and"),
        ({"messages": CHATS[0], "video": "a.mp4"}, {}, "without its `video`"),
        ({"text": "A cat.", "image": "pictures/0.png"}, {}, "images need `messages`"),
        ({"text": "<|image_pad|>"}, {}, "stands for an image"),
        ([say("user", 0, "<|image_pad|>"), CHATS[0][1]], {}, "2 times"),
        ([say("user", "Draw"), say("assistant", 0)], {}, "an answer has an image"),
        (CHATS[0], {"packing": True}, "Remove `packing`"),
        (CHATS[5], {"max_length": 13}, r"max_length \(13\) would cut the row within image 1"),
        (CHATS[0], {"ignore_columns": ["images"]}, "Remove images"),
    ],
)
def test_a_row_that_cannot_be_learnt_whole_is_refused_with_its_line(row, settings, problem):
    write_chats()
    Path("data/half.png").write_bytes(Path("data/pictures/0.png").read_bytes()[:400])
    with pytest.raises(DataError, match=f"chats.jsonl, line 2: .*{problem}"):
        examples([CHATS[2], row], **settings)


def test_a_cut_takes_later_images_with_it():
    (whole,) = examples([CHATS[5]])
    length = int((whole["labels"] != -100).nonzero()[0]) + 4
    trainer = causal_lm("base", "data/chats.jsonl", max_length=length)
    (batch,) = trainer.train_dataloader
    first_turns = plain_inputs("base", CHATS[5][:2])
    assert batch["input_ids"].equal(first_turns["input_ids"][:, :-1])
    assert batch["pixel_values"].equal(first_turns["pixel_values"])


def test_images_are_never_lost_on_the_way_to_the_model():
    def without_fields(trainer, examples):
        return [Example(*example) for example in examples]

    folder, file = make_vlm("gemma3"), write_chats()
    with pytest.raises(DataError, match="do not match its images"):
        causal_lm(folder, file, ("post-tokenize", without_fields)).train()
    trainer = causal_lm(folder, file)
    picture(6).save("data/pictures/0.png")
    with pytest.raises(DataError, match=r"line 1: .*0\.png has changed"):
        trainer.train()
    with pytest.raises(DataError, match="line 1: .*Remove images"):
        causal_lm(make_llama("text"), file)
    with pytest.raises(ConfigError, match="LlamaForCausalLM takes none"):
        causal_lm(
            folder, file, given={"model": transformers.LlamaForCausalLM.from_pretrained("text")}
        )
    pairs = write_chats(
        [{"prompt": "a", "chosen": "b", "rejected": "c", "image": "pictures/0.png"}]
    )
    with pytest.raises(DataError, match="without its `image`"):
        build_trainer({"trainer": "dpo", "model": folder, "train_file": pairs, "device": DEVICE})


def test_preview_shortens_an_images_tokens(capsys):
    recipe = {"trainer": "causal-lm", "model": make_vlm("llava"), "train_file": write_chats()}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    main(["preview", "recipe.yaml"])
    assert re.search(
        r"<s>USER: <image>x16\sWhat is it\? ASSISTANT:\[\[ A cat", capsys.readouterr().out
    )


@pytest.mark.slow
def test_two_processes_learn_what_one_does():
    for kind in THREE:
        make_vlm(kind, kind)
    write_chats()
    write_chats([*CHATS[:2], *CHATS[4:], CHATS[0]], name="only_images.jsonl")
    launch(2, "cpu", Path(__file__).with_name("on_processes.py"))
    outcomes = json.loads(Path("outcomes.json").read_text())
    assert "Set `strategy: ddp`" in outcomes.pop()
    assert len(outcomes) == 6
    for model, file, settings, loss in outcomes:
        alone = causal_lm(model, file, batch_size=4, **settings).train()
        assert loss == pytest.approx(alone.log_history[-1]["eval_loss"], rel=1e-5)
