"""A run's data on its way from rows to datasets: where the rows come from, and what was found."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...config.errors import ConfigError
from ..config import CausalLMConfig
from .cells import DataError
from .formats import Forms, Row
from .held_out import split_rows
from .sources import describe_sources, read_given, read_sources
from .token_cache import TokenCache, encode
from .tokenize import Example, Findings
from .tokenizer import saved_stop_tokens

_CHUNK_CHARACTERS = 200_000


class Corpus:
    """`process` is the trainer's `process_data` stage, and `report` prints a line."""

    def __init__(
        self,
        config: CausalLMConfig,
        forms: Forms,
        cache: TokenCache,
        process: Callable[[Iterable[Row], str], Any],
        report: Callable[[str, str], None],
    ) -> None:
        self._config, self._forms, self._cache = config, forms, cache
        self._process, self._report = process, report
        self._saved_stops = saved_stop_tokens(config)
        self._findings: Findings | None = None  # of the dataset that is being made
        self.datasets: dict[str, Any] = {}
        self.learnt_stops: set[int] = set()

    def make_datasets(self, given: Mapping[str, Any], as_rows: Mapping[str, bool]) -> None:
        """`given` has each split's `train_data` or `eval_data`, which may be rows to process."""
        config = self._config
        source = "train_data" if as_rows["train"] else config.train_file
        if config.eval_share and source is None:
            raise ConfigError("eval_share needs rows to divide: train_file, or rows as train_data.")
        for split, file in (("train", config.train_file), ("eval", config.eval_file)):
            is_shared_out = split == "train" or (config.eval_share and given["eval"] is None)
            if given[split] is not None and file is not None:
                self._report(f"{split}_data takes the place of {split}_file.", "WARNING")
            if given[split] is not None and not as_rows[split]:
                continue
            if is_shared_out and source is not None:
                name, rows = self._read(given["train"] if as_rows["train"] else None, "train")
                rows = split_rows(rows, config.eval_share, str(config.eval_split), split)
                self.datasets[split] = self._make(name, rows, split)
            elif as_rows[split] or file is not None:
                self.datasets[split] = self._make(*self._read(given[split], split), split)

    def from_rows(self, data: Any, split: str) -> Any:
        return self._make(*self._read(data, split), split)

    def _read(self, data: Any, split: str) -> tuple[str, Iterator[Row]]:
        if data is not None:
            return f"{split}_data", read_given(data, f"{split}_data", self._forms)
        sources = getattr(self._config, f"{split}_file")
        return describe_sources(sources), read_sources(sources, self._forms, split)

    def _make(self, name: str, rows: Iterable[Row], split: str) -> Any:
        findings = self._findings = Findings()
        try:
            dataset = self._process(rows, split)
        finally:
            self._findings = None
        if split == "train":
            self.learnt_stops |= findings.stops
        if hasattr(dataset, "counts") and hasattr(dataset, "max_length"):
            self._report_counts(f"{name} ({split})", dataset, split)
        for part, count in findings.left_out.items():
            self._report(
                f"{name} ({split}): the chat template leaves out {part}, in {count:,} of the rows. "
                "If the model should see that, set `chat_template`.",
                "WARNING",
            )
        return dataset

    def encode(self, tokenizer: Any, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
        if self._findings is None:  # as for examples that are made while the run goes on
            return encode(tokenizer, self._saved_stops, rows)[0]
        examples, findings = self._cache.encode(tokenizer, self._saved_stops, rows)
        self._findings.add(findings)
        return examples

    def _report_counts(self, title: str, dataset: Any, split: str) -> None:
        counts = dataset.counts
        notes = {
            "truncated": f"cut to max_length ({dataset.max_length})",
            "no room": "dropped because the prompt alone fills max_length",
            "empty": "dropped because there is nothing to learn from",
        }
        found = [f"{counts[key]:,} {text}" for key, text in notes.items() if counts[key]]
        summary = f"{title}: {counts['rows']:,} rows"
        if not len(dataset):
            is_share = split == "eval" and self._config.eval_share
            remedy = "Raise eval_share" if is_share else "Check the file"
            raise DataError(f"{'; '.join([f'{summary} gave no example', *found])}. {remedy}.")
        made = f"{len(dataset):,} {getattr(dataset, 'unit', 'sequences')}"
        self._report(f"{summary} gave {made} of {counts['tokens']:,} tokens in all.", "INFO")
        if found:
            self._report(f"{summary}, of which {', and '.join(found)}.", "WARNING")


def in_chunks(rows: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += 200 + len(str(row))
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
