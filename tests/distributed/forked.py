"""`python forked.py COUNT ARGUMENTS`: the ranks of a job, which share the slow imports."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys

from support import free_port


def as_rank(rank, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(arguments[0]))
    runpy.run_path(arguments[0], run_name="__main__")


def main(count, *arguments):
    for module in ("torch._dynamo", "callback_trainer.distributed.strategy.fsdp"):
        importlib.import_module(module)
    os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=as_rank, args=(n, list(arguments))) for n in range(int(count))]
    for rank in ranks:
        rank.start()
    while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
        multiprocessing.connection.wait(running, timeout=1)
        if any(rank.exitcode for rank in ranks):
            for rank in ranks:
                rank.join(5)
                rank.kill()
    return int(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
