"""An asyncio service whose cache and limit are callbacks. It imports no torch."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from callback_trainer import CallbackMixin, Skip, callback_wrapper


class Scorer(CallbackMixin):
    """Scores texts. The sleep stands for a request to a model."""

    @callback_wrapper
    async def score(self, text: str) -> float:
        await asyncio.sleep(60 if "endless" in text else 0.01)
        return len(text.split()) / 10

    @callback_wrapper
    async def stream(self, texts: list[str]) -> AsyncIterator[float]:
        for text in texts:
            yield await self.score(text)

    def pre_score_callback(self, text: str) -> str:
        return text.strip().lower()

    def around_stream_callback(self) -> Iterator[None]:
        print("the stream opens")
        try:
            yield
        finally:
            print("the stream closes")


class Cache:
    """Answers for a text that has been scored before."""

    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self.hits = 0

    def pre_score_callback(self, scorer: Scorer, text: str) -> None:
        if text in self.scores:
            self.hits += 1
            raise Skip(self.scores[text])

    def post_score_callback(self, scorer: Scorer, result: float, text: str) -> None:
        self.scores[text] = result


class Limit:
    """Lets only so many calls run at once. A call that is cancelled gives its place back."""

    def __init__(self, calls: int) -> None:
        self.places = asyncio.Semaphore(calls)
        self.running = self.most = 0

    async def around_score_callback(self, scorer: Scorer) -> AsyncGenerator[None, float]:
        async with self.places:
            self.running += 1
            self.most = max(self.most, self.running)
            try:
                yield
            finally:
                self.running -= 1


async def main() -> None:
    scorer, cache, limit = Scorer(), Cache(), Limit(2)
    scorer.add_callback(cache)
    scorer.add_callback(limit)

    texts = ["One", "One two", "One two three", "One two three four"]
    print(await asyncio.gather(*map(scorer.score, texts)), f"with {limit.most} at once")

    async for score in scorer.stream([" ONE ", "a new text"]):
        print(score)
    print(f"{cache.hits} came from the cache")

    try:
        await asyncio.wait_for(scorer.score("an endless text"), timeout=0.05)
    except asyncio.TimeoutError:
        print(f"timed out, with {limit.running} still running")


if __name__ == "__main__":
    asyncio.run(main())
