"""Whether the memory of `causal-lm` grows with its file."""

import json
import sys
from pathlib import Path

from callback_trainer import build_trainer

from .timing import in_new_process, memory, report

ROW_BYTES = 625


def run(options):
    from .language import small_gpt2, write_examples

    folder, peaks = Path(options.folder), {}
    small_gpt2(folder / "model")
    for megabytes in (20, 200):
        write_examples(folder / "rows.jsonl", megabytes * 10**6 // ROW_BYTES)
        peaks[f"{megabytes} MB file"] = [in_new_process("-m", __spec__.name, folder)]
    report("Peak memory, to the fifth update (one round)", peaks, {"200 MB file": 1.1}, "MB", 1e-6)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    recipe = {
        "trainer": "causal-lm",
        "model": folder / "model",
        "train_file": folder / "rows.jsonl",
    }
    recipe |= {
        "output_dir": folder / "run",
        "max_steps": 5,
        "save_at_end": False,
        "export_at_end": False,
    }
    build_trainer(recipe | {"device": "cpu"}).train()
    print(json.dumps(memory()))
