"""Tracing async methods, and narrowing async and generator callbacks."""

import asyncio

from support import regression

from callback_trainer import (
    CallbackMixin,
    Trainer,
    callback_wrapper,
    every,
    main_process_only,
    trace_callbacks,
)


class Service(CallbackMixin):
    @callback_wrapper
    async def fetch(self, key):
        await asyncio.sleep(0)
        return key

    async def around_fetch_callback(self):
        await asyncio.sleep(0)
        self.seen = yield

    async def post_fetch_callback(self, result):
        await asyncio.sleep(0)
        return result * 10


def test_concurrent_calls_are_traced_and_keep_their_results():
    async def main():
        return await asyncio.gather(service.fetch(1), service.fetch(2))

    service = Service()
    with trace_callbacks(service) as trace:
        assert (asyncio.run(main()), service.seen) == ([10, 20], 2)
    assert {t.event: (t.calls, dict(t.changes)) for t in trace.tallies} == {
        "fetch": (2, {}),
        "around-fetch": (2, {}),
        "post-fetch": (2, {"replaced result": 2}),
    }


def test_narrowed_callbacks_of_every_form_pass_when_they_are_not_due():
    class Serving(Trainer):
        @callback_wrapper
        async def answers(self):
            yield 1

        @every(5)
        async def around_answers_callback(self):
            raise AssertionError
            yield

        @every(5)
        def post_answers_callback(self, result):
            yield "not due"

        @main_process_only
        async def pre_answers_callback(self):
            self.asked = True

    async def main():
        return [answer async for answer in trainer.answers()]

    trainer = regression(cls=Serving)
    with trace_callbacks(trainer):
        assert (asyncio.run(main()), trainer.asked) == ([1], True)
