"""The commands that look at finished runs: `compare` and `plot`."""

import argparse
from pathlib import Path

from ..core.errors import UserError
from ..diagnostics import compare as comparing
from ..diagnostics.plot import plot_runs
from ..diagnostics.records import RecordFolder


def plot(arguments: argparse.Namespace) -> None:
    runs = [Path(run) for run in arguments.runs]
    output = Path(arguments.output or (runs[0] if len(runs) == 1 else Path()) / "plot.png")
    plot_runs(runs, output)
    print(f"Wrote {output}")


def compare(arguments: argparse.Namespace) -> int:
    atol, rtol = arguments.atol, arguments.rtol
    if not (atol >= 0 and rtol >= 0):
        raise UserError("--atol and --rtol take numbers of 0 or more.")
    a, b = RecordFolder(Path(arguments.a)), RecordFolder(Path(arguments.b))
    found = comparing.compare(a, b, atol, rtol, keep_all=arguments.verbose)
    compared, cut_short = sum(found.methods.values()), a.cut_short or b.cut_short
    if found.first is not None:
        print(f"First difference: {found.first.where}\n  {found.first.detail}\n")
    elif cut_short:
        raise UserError(
            f"{cut_short} The {compared:,} tensors before it agree; record it again for the rest."
        )
    else:
        print("The tensors agree.")
    methods = " and ".join(f"{count:,} by {method}" for method, count in found.methods.items())
    print(f"Compared {methods or 'nothing'} (atol {atol:g}, rtol {rtol:g}).")
    if "statistics" in found.methods:
        print("Statistics can miss a small change: record with format=md5 or save_tensors=true.")
    if by_update := found.differing_by_update:
        one_sided = ""
        if found.one_sided:
            one_sided = f", {found.one_sided:,} of them by being on one side only"
        updates = (
            f"update {min(by_update)}"
            if len(by_update) == 1
            else f"updates {min(by_update)} to {max(by_update)}"
        )
        print(f"{by_update.total():,} differ, in {updates}{one_sided}.")
    if cut_short:
        print(cut_short)
    configs = comparing.config_differences(a, b)
    if configs is not None:
        print("The configs differ:" if configs else "The configs are the same.")
        for key, (left, right) in configs.items():
            print(f"  {key}: {left} against {right}")
    for difference in found.differences:
        print(f"{difference.where}: {difference.detail}")
    return int(found.first is not None)
