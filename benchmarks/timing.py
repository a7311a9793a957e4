"""Alternating rounds, so that a drifting machine slows every side alike."""

import contextlib
import gc
import io
import json
import os
import statistics
import subprocess
import sys
import time


def seconds(work, device="cpu"):
    gc.collect()
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work()
    if device == "cuda":
        sys.modules["torch"].cuda.synchronize()
    return time.perf_counter() - start


def alternate(sides, rounds, warm_up=True):
    """`sides` maps a name to a function that does the work once and returns its cost."""
    costs = {name: [] for name in sides}
    for number in range(-warm_up, rounds):
        for name in list(sides)[:: 1 if number % 2 else -1]:
            cost = sides[name]()
            if number >= 0:
                costs[name].append(cost)
    return costs


def report(title, costs, targets, unit="ms", scale=1e3):
    """Ratios to the first side."""
    (baseline, base), *others = costs.items()
    print(f"\n{title}\n  {baseline:<38}{statistics.median(base) * scale:.4g} {unit}")
    for name, values in others:
        ratios = [value / reference for value, reference in zip(values, base, strict=True)]
        median, verdict = statistics.median(ratios), ""
        if name in targets:
            verdict = f"  target {targets[name]}: {'met' if median <= targets[name] else 'MISSED'}"
        print(
            f"  {name:<38}{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f}){verdict}",
            flush=True,
        )


def in_new_process(*arguments):
    """What a module prints last, as JSON."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def on_processes(count, module, *arguments):
    """What a module prints last, when so many processes of this machine run it together."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    launcher += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return in_new_process(*launcher, "-m", module, *arguments)


def memory(kind="VmHWM"):
    """This process's peak (or, with VmRSS, present) resident bytes. Linux only."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(kind))
