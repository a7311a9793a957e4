"""`python tests/gpu_report.py [PART ...]`: the GPU tests and benchmarks, with one report.

It needs no network. `make gpu-kit` gathers the wheels that such a machine may lack beforehand.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ["loguru", "pydantic", "filelock", "pytest", "pytest-timeout"]
LIBRARIES = ["torch", "accelerate", "transformers", "peft", "pydantic", "trl", "datasets"]
BENCHMARKS = ["step", "defaults", "language", "bert", "checkpoint", "tuning", "grpo"]
SHOW_DEVICES = (
    "import torch; print('CUDA', torch.version.cuda, "
    "[torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]); "
    "assert torch.cuda.is_available(), 'There is no GPU, so every test would be skipped.'"
)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["tests", *BENCHMARKS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(parts)}")
    parser.add_argument("--kit", type=Path, default=ROOT / "gpu-kit")
    parser.add_argument("--report", type=Path, help="by default, report.md in the kit")
    parser.add_argument("--minutes", type=float, default=9, help="what does not fit is left out")
    parser.add_argument("-k", default="", help="only the tests with this in their names")
    parser.add_argument("--simulated", action="store_true", help="rehearse without a GPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part named {', '.join(unknown)}")
    options.parts = options.parts or parts
    options.report = options.report or options.kit / "report.md"
    return options


def version_of(library):
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def commands(options, site):
    """Python's arguments for each step, by its name."""
    if (wheels := options.kit.resolve() / "wheels").is_dir():  # the machine's own may be too old
        where = ["--find-links", wheels, "--target", site]
        yield "install", ["-m", "pip", "install", "--no-index", "--upgrade", *where, *NEEDED]
    simulate = "import simulated_device; " if options.simulated else ""
    yield "devices", ["-c", simulate + SHOW_DEVICES]
    for part in options.parts:
        if part == "tests":
            plugin = ["-p", "simulated_device"] if options.simulated else []
            shown = ["-v", "--tb=short", "-rs", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
            yield part, ["-m", "pytest", *plugin, "-m", "gpu", "-k", options.k, *shown]
        else:
            run = f"{simulate}import runpy; runpy.run_module('benchmarks', run_name='__main__')"
            yield part, ["-c", run, part, "--device", "cuda", "--rounds", "3"]


def run_step(arguments, environment, seconds):
    """The verdict and the output. A step that runs out of time is ended, with its processes."""
    if seconds < 5:
        return "not run, for lack of time", ""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "ran out of time", process.communicate()[0]
    return "failed" if process.returncode else "done", output


def main():
    options = parse_options()
    site, deadline = options.kit.resolve() / "site", time.monotonic() + 60 * options.minutes
    paths = [site, ROOT, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    versions = ", ".join(f"{library} {version_of(library)}" for library in LIBRARIES)
    title = "# Simulated device, not a GPU" if options.simulated else "# GPU report"
    sections, verdicts = [f"{title}\n\nPython {platform.python_version()}, {versions}\n"], []
    options.report.parent.mkdir(parents=True, exist_ok=True)
    for name, arguments in commands(options, site):
        start = time.monotonic()
        verdict, output = run_step(arguments, environment, deadline - start)
        verdicts.append(verdict)
        heading = f"{name}: {verdict} ({time.monotonic() - start:.0f} s)"
        print(heading, flush=True)
        sections.append(f"## {heading}\n\n````text\n{output.strip()}\n````\n")
        options.report.write_text("\n".join(sections), encoding="utf-8")  # in case it is killed
    print(f"The report is in {options.report}")
    return int(set(verdicts) != {"done"})


if __name__ == "__main__":
    sys.exit(main())
