"""A run's data on its way from rows to datasets: where the rows come from, and what was found."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...config.errors import ConfigError
from ..config import LMConfig
from .cells import DataError, column_name
from .encoding import CachedEncoder, describe_rows
from .formats import Forms, Row, token_columns, where_is
from .held_out import split_rows
from .sources import describe_sources, read_given, read_sources
from .token_store import TokenStore, new_digest
from .tokenize import Example
from .tokenizer import longest_sequence, saved_stop_tokens

_CHUNK_CHARACTERS = 200_000
_PACKING_LENGTH = 1024


@dataclass
class _Findings:
    """What has been seen of the rows of the dataset that is being made."""

    stops: set[int] = field(default_factory=set)
    other_columns: dict[str, None] = field(default_factory=dict)
    first_empty: str | None = None
    """Where the first row stands that has nothing to learn from."""
    digest: Any = field(default_factory=new_digest)
    """Of the rows, if the chat template writes the date."""


class Corpus:
    """The datasets of one run.

    `process` is the trainer's `process_data` stage, and `report` prints a line.
    """

    def __init__(
        self,
        config: LMConfig,
        forms: Forms,
        carried_columns: Collection[str],
        tokenizer: Any,
        run_folder: Path,
        process: Callable[[Iterable[Row], str], Any],
        report: Callable[[str, str], None],
    ) -> None:
        self._config, self._forms, self._tokenizer = config, forms, tokenizer
        self._process, self._report = process, report
        self.store = TokenStore(run_folder / "tokens")
        self._encoder = CachedEncoder(
            self.store, saved_stop_tokens(config), config.template_may_omit or ()
        )
        self._findings: _Findings | None = None
        self._ignored = set(map(column_name, config.ignore_columns))
        # A column that the task carries along is used, although it gives no tokens.
        self._ignored |= set(carried_columns) - token_columns(forms)
        self._listed_columns = self._ignored.union(carried_columns)
        self.datasets: dict[str, Any] = {}
        self.learnt_stops: set[int] = set()
        """The tokens with which the training data's answers stop."""

    @functools.cached_property
    def _max_length(self) -> int:
        return longest_sequence(self._config)

    @property
    def packing_length(self) -> int:
        """How far sequences are filled with several rows."""
        return self._config.max_length or min(self._max_length, _PACKING_LENGTH)

    def make_datasets(self, given: Mapping[str, Any], as_rows: Mapping[str, bool]) -> None:
        """`given` has each split's `train_data` or `eval_data`, which may be rows to process."""
        config = self._config
        has_rows = {}
        for split, file in (("train", config.train_file), ("eval", config.eval_file)):
            has_rows[split] = file is not None if given[split] is None else as_rows[split]
            if given[split] is not None and file is not None:
                self._report(f"{split}_data takes the place of {split}_file.", "INFO")
        if config.eval_share and given["eval"] is not None:
            raise ConfigError("Give eval_data or eval_share, not both.")
        if config.eval_share and not has_rows["train"]:
            raise ConfigError("eval_share needs rows to divide: train_file, or rows as train_data.")
        for split in has_rows:
            source = "train" if config.eval_share else split
            if has_rows[source]:
                name, rows = self._read(given[source], source)
                if config.eval_share:
                    rows = split_rows(rows, config.eval_share, str(config.eval_split), split)
                self.datasets[split] = self._make(f"{name} ({split})", rows, split)

    def from_rows(self, data: Any, split: str) -> Any:
        name, rows = self._read(data, split)
        return self._make(f"{name} ({split})", rows, split)

    def encode(self, tokenizer: Any, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
        """The stock `tokenize` stage."""
        examples, stops = self._encoder.encode(tokenizer, rows)
        if self._config.max_length is None:
            self._refuse_long_rows(rows, examples)
        if self._findings is not None:
            self._findings.stops |= stops
            empty = (where_is(r) for r, e in zip(rows, examples, strict=True) if not e.input_ids)
            self._findings.first_empty = self._findings.first_empty or next(empty, None)
            for row in rows if self._writes_date else ():
                self._findings.digest.update(describe_rows([row], default=lambda _: None))
        return examples

    @property
    def _writes_date(self) -> bool:
        return "strftime_now" in str(self._tokenizer.chat_template)

    def _refuse_long_rows(self, rows: Sequence[Mapping[str, Any]], examples: list[Example]) -> None:
        for row, example in zip(rows, examples, strict=True):
            if len(example.input_ids) > self._max_length and not example.pack:
                raise DataError(
                    f"{where_is(row)}: the row has {len(example.input_ids):,} tokens, and the "
                    f"model takes {self._max_length:,}. Shorten it, or set `max_length: "
                    f"{self._max_length}` to have such rows cut."
                )

    def _read(self, data: Any, split: str) -> tuple[str, Iterator[Row]]:
        ignored = self._ignored
        if data is not None:
            return f"{split}_data", read_given(data, f"{split}_data", self._forms, ignored)
        sources = getattr(self._config, f"{split}_file")
        return describe_sources(sources), read_sources(sources, self._forms, ignored, split)

    def _make(self, title: str, rows: Iterable[Row], split: str) -> Any:
        def noted() -> Iterator[Row]:
            for row in rows:
                findings.other_columns.update(dict.fromkeys(row.other_columns))
                yield row

        findings = self._findings = _Findings()
        try:
            dataset = self._process(noted(), split)
        finally:
            self._findings = None
        if split == "train":
            self.learnt_stops |= findings.stops
        if self._writes_date and hasattr(dataset, "fingerprint"):
            # The tokens differ from day to day, but a job that is requeued has the same data.
            findings.digest.update(f"{self._tokenizer.chat_template} {self._max_length}".encode())
            dataset.fingerprint = findings.digest.hexdigest()
        if hasattr(dataset, "counts") and hasattr(dataset, "max_length"):
            self._report_counts(title, dataset, split, findings.first_empty)
        if new := [name for name in findings.other_columns if name not in self._listed_columns]:
            self._listed_columns.update(new)
            self._report(f"{title}: these columns are not tokenised: {', '.join(new)}.", "INFO")
        return dataset

    def _report_counts(self, title: str, dataset: Any, split: str, first_empty: str | None) -> None:
        counts, place = dataset.counts, f" (first {first_empty})" if first_empty else ""
        notes = {
            "truncated": f"cut to max_length ({dataset.max_length})",
            "no room": "dropped because the prompt alone fills max_length",
            "empty": f"dropped because there is nothing to learn from{place}",
            "alike": "dropped because the two answers do not differ",
        }
        found = [f"{counts[key]:,} {text}" for key, text in notes.items() if counts[key]]
        summary = f"{title}: {counts['rows']:,} rows"
        if not len(dataset):
            remedy = "Check the file"
            if self._config.eval_share and not counts["rows"]:
                remedy = f"{'Raise' if split == 'eval' else 'Lower'} eval_share, or add rows"
            raise DataError(f"{'; '.join([f'{summary} gave no example', *found])}. {remedy}.")
        made = f"{len(dataset):,} {getattr(dataset, 'unit', 'sequences')}"
        self._report(f"{summary} gave {made} of {counts['tokens']:,} tokens in all.", "INFO")
        if found:
            self._report(f"{summary}, of which {', and '.join(found)}.", "INFO")


def in_chunks(rows: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    """Lists of rows that are long enough for a tokenizer to be fast, and still small."""
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += 200 + len(str(row))
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
