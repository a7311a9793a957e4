"""The sockets between the processes of one machine, with threads in their place."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from callback_trainer.distributed.links import link_up


def on_each(work, size=3):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, range(size)))


def linked(seen_as=lambda value: value):
    barrier, values = threading.Barrier(3, timeout=20), [None] * 3

    def one(rank):
        def all_gather(value):
            values[rank] = seen_as(value) if rank == 1 else value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        return link_up(rank, 3, all_gather)

    return on_each(one)


def test_each_gets_all_messages_by_rank_also_after_one_gave_up_waiting():
    links = linked()
    assert on_each(lambda rank: links[rank].exchange(b"%d." % rank)) == [b"0.1.2."] * 3
    links[0].set_timeout(timedelta(seconds=0.01))
    with pytest.raises(RuntimeError, match="did not come to a meeting"):
        links[0].exchange(b"aa")
    assert on_each(lambda rank: links[rank + 1].exchange(b"bb"), 2) == [b"aabbbb"] * 2
    links[0].set_timeout(timedelta(seconds=20))
    assert on_each(lambda rank: links[rank].exchange(b"%d!" % rank)) == [b"0!1!2!"] * 3


def test_all_do_without_if_one_is_on_another_machine():
    assert linked(lambda value: f"{value}-elsewhere" if type(value) is str else value) == [None] * 3
