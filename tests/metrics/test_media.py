"""Images, histograms, texts and tables in the run folder."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure
from support import Linear, at_step, floats, linear, records

from callback_trainer import Histogram, Image, Table, Text, TrainingError


def logged(values):
    linear([1], at_step(1, lambda trainer: trainer.log(values)), output_dir="run").train()
    return Path("run/media/step-1")


def test_each_kind_has_its_file_and_numbers_keep_theirs():
    folder = logged(
        {
            "picture": Image(torch.tensor([[0.0, 1.0], [0.2, 0.4]])),
            "spread": Histogram([0, 1, 1, 4, math.nan], bins=2),
            "answer": Text("two\nlines é"),
            "rows": Table([{"a": torch.tensor(-1), "b": 'x,"y"\n'}, {"a": 0.5}]),
            "number": 3,
        }
    )
    pixels = np.array(PIL.Image.open(folder / "picture.png"))
    assert pixels[..., 0].tolist() == [[0, 255], [51, 102]]
    found = json.loads((folder / "spread.json").read_text())
    assert (found["counts"], found["edges"], found["not_finite"]) == ([3, 1], [0, 2, 4], 1)
    assert (folder / "answer.txt").read_bytes().decode() == "two\nlines é"
    with (folder / "rows.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["a", "b"], ["-1", 'x,"y"\n'], ["0.5", ""]]
    (record,) = records("run")
    assert record["number"] == 3 and record.keys().isdisjoint(
        ["picture", "spread", "answer", "rows"]
    )


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " \r=1", "'quoted"])
def test_no_text_of_a_table_is_a_formula(text):
    with (logged({"t": Table([[text]], columns=[text])}) / "t.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [[f"'{text}"]] * 2


def test_any_name_gets_a_file_of_its_own_in_the_folder():
    names = ["../up", "a/b", "a%2Fb", "..", "", "é" * 300, "é" * 301]
    folder = logged({name: Text(name) for name in names})
    assert sorted(file.read_bytes().decode() for file in folder.iterdir()) == sorted(names)


@pytest.mark.parametrize(
    ("picture", "shape"),
    [
        (torch.rand(3, 5, 6, dtype=torch.bfloat16), (5, 6, 3)),
        (np.zeros((5, 6, 3), np.uint8), (5, 6, 3)),
        (torch.randn(5, 1, 2, 7), (4, 21, 3)),
        (torch.ones(5, 3, dtype=torch.bool), (5, 3, 3)),
        (PIL.Image.new("L", (6, 5)), (5, 6, 4)),
        (Figure((0.5, 0.2), dpi=100), (20, 50, 4)),
    ],
)
def test_the_layouts_of_a_picture(picture, shape):
    assert Image(picture).pixels.shape == shape


def test_values_beyond_the_range_are_scaled_and_not_cut_off():
    assert Image([[-1.0, 0.0, 4.0, math.nan]]).pixels[0, :, 0].tolist() == [0, 51, 255, 0]


def test_an_evaluation_can_give_media():
    class Showing(Linear):
        def post_evaluate_callback(self, metrics):
            return metrics | {"eval_note": Text("fine")}

    linear([1], cls=Showing, eval_data=floats([1]), output_dir="run", save_at_end=True).train()
    assert Path("run/media/step-1/eval_note.txt").read_text() == "fine"
    assert "eval_note" not in records("run")[-1]


def test_media_of_steps_that_a_resume_leaves_are_set_aside():
    def job(word, **settings):
        def say(trainer):
            trainer.log({"word": Text(word)})

        return linear(
            [1] * 9, ("post-optimizer-step", say), output_dir="run", save_every=2, **settings
        )

    job("first", max_steps=5).train()
    job("second", max_steps=3, resume="run/checkpoints/step-2").train()
    words = [file.read_text() for file in sorted(Path("run/media").glob("*/word.txt"))]
    assert words == ["first", "first", "second"]
    assert len(list(Path("run/set-aside").glob("*/word.txt"))) == 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda trainer: trainer.log({"x": torch.rand(3, 8, 8)}), "Log it as Image"),
        (lambda trainer: trainer.record("x", Text("a")), "Pass it to log"),
        (lambda trainer: Image(torch.rand(5, 5, 5)), "1, 3 or 4 channels"),
        (lambda trainer: Table([[1, 2]]), "columns="),
        (lambda trainer: Table([[1, 2]], ["a"]), "a row of 2 cells"),
        (lambda trainer: Text(["a"]), "takes a string"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(TrainingError, match=message):
        mistake(linear([1]))
