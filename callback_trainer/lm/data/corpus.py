"""A run's data on its way from rows to datasets: where the rows come from, and what was found."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...config.errors import ConfigError
from ...config.settings import as_list
from ...data.combinations import Mix, datasets_in
from ..config import LMConfig, Sources, WeightedSource
from .cells import DataError, column_name
from .encoding import CachedEncoder, describe_rows
from .formats import Forms, Row, token_columns, where_is
from .held_out import least_share, split_rows
from .sources import comes_as_stream, describe_sources, first_columns, read_given, read_sources
from .token_store import TokenStore, new_digest
from .token_stream import TokenStream
from .tokenize import Encoded, Example
from .tokenizer import longest_sequence, saved_stop_tokens

_CHUNK_CHARACTERS = 200_000
_PACKING_LENGTH = 1024
_LOSSES = {
    "truncated": "cut to max_length ({max_length})",
    "no room": "dropped because the prompt alone fills max_length",
    "empty": "dropped because there is nothing to learn from{place}",
    "alike": "dropped because the two answers do not differ",
}
"""What may have become of a row, by its key in a dataset's `counts`."""


class _Origin(NamedTuple):
    """Where some rows come from."""

    name: str
    read: Callable[[int], Iterator[Row]]
    """Gives the rows of an epoch, from the first."""
    is_streamed: bool = False
    files: Sequence[Path] = ()


@dataclass
class _Findings:
    """What has been seen of the rows of the dataset that is being made."""

    stops: set[int] = field(default_factory=set)
    other_columns: dict[str, None] = field(default_factory=dict)
    first_empty: str | None = None
    """Where the first row stands that has nothing to learn from."""
    digest: Any = field(default_factory=new_digest)
    """Of the rows that were encoded, if the chat template writes the date."""
    has_digest: bool = False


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
        self._saved_stops = saved_stop_tokens(config)
        self._encoder = CachedEncoder(self.store, self._saved_stops, config.template_may_omit or ())
        self._findings: _Findings | None = None
        self._ignored = set(map(column_name, config.ignore_columns))
        # A column that the task carries along is used, although it gives no tokens.
        self._ignored |= set(carried_columns) - token_columns(forms)
        self._listed_columns = self._ignored.union(carried_columns)
        self.datasets: dict[str, Any] = {}
        """By split. That to train on may be a `Mix`, and that to evaluate on a dict of sets."""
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
        if config.mix_until != "longest" and (given["train"] is not None or not self._weighted):
            raise ConfigError("mix_until is for sources with weights in train_file. Remove it.")
        if config.streaming and not has_rows["train"]:
            raise ConfigError("streaming is for train_file, or rows as train_data. Remove it.")
        if has_rows["train"]:
            self._make_training_data(given["train"])
        if not has_rows["eval"]:
            return
        if given["eval"] is not None:
            self.datasets["eval"] = self.from_rows(given["eval"], "eval")
        elif isinstance(config.eval_file, dict):
            self.datasets["eval"] = {
                name: self._make(self._in_files(sources, "eval"), "eval", f"eval {name}")
                for name, sources in config.eval_file.items()
            }
        elif config.eval_file is not None:
            self.datasets["eval"] = self._make(self._in_files(config.eval_file, "eval"), "eval")

    def has_made(self, dataset: Any) -> bool:
        sets = self.datasets.get("eval")
        made = [*self.datasets.values(), *(sets.values() if isinstance(sets, dict) else ())]
        return any(dataset is each for each in made)

    def samples(self) -> list[Any]:
        """The map-style datasets that show what the data is like. A stream has its first block."""
        found = []
        for data in self.datasets.values():
            for each in data.values() if isinstance(data, dict) else datasets_in(data):
                found.append(each.first_block if isinstance(each, TokenStream) else each)
        return found

    def from_rows(self, data: Any, split: str) -> Any:
        made = [self._make(origin, split) for origin in self._given(data, split)]
        return self._mixed(made, data.weights, data.until) if isinstance(data, Mix) else made[0]

    @property
    def _weighted(self) -> list[WeightedSource]:
        sources = self._config.train_file
        items = sources if isinstance(sources, list) else []
        return [item for item in items if isinstance(item, WeightedSource)]

    def _make_training_data(self, data: Any) -> None:
        """Also the evaluation data, if that is a share of the same rows."""
        config: Any = self._config
        if data is not None:
            origins = self._given(data, "train")
        else:
            files = [source.path for source in self._weighted] or [config.train_file]
            origins = [self._in_files(sources, "train") for sources in files]
        held_out = None
        if config.eval_share:
            origins, held_out = self._divide(origins)
        made = [self._make(origin, "train") for origin in origins]
        if isinstance(data, Mix):
            self.datasets["train"] = self._mixed(made, data.weights, data.until)
        elif len(made) > 1:
            weights = [source.weight for source in self._weighted]
            self.datasets["train"] = self._mixed(made, weights, config.mix_until)
        else:
            self.datasets["train"] = made[0]
        if held_out is not None:
            self.datasets["eval"] = self._make(held_out, "eval")

    def _divide(self, origins: list[_Origin]) -> tuple[list[_Origin], _Origin]:
        """What is left of each to train on, and the rows that are held out of all."""
        config = self._config
        if any(origin.is_streamed for origin in origins):
            raise ConfigError(
                "eval_share needs all the rows before training begins, and a stream gives them as "
                "it goes. Name an eval_file, or set `streaming: false` if the stream ends."
            )
        share, method = config.eval_share, str(config.eval_split)
        # Which row is the likeliest to be held out depends on the others, so they must not change.
        if method == "content" and "train_data" not in config.allow_changes:
            share = least_share(itertools.chain(*(each.read(0) for each in origins)), share)

        def side(parts: list[_Origin], split: str) -> _Origin:
            def read(epoch: int) -> Iterator[Row]:
                for part in parts:
                    yield from split_rows(part.read(epoch), share, method, split)

            return _Origin(" and ".join(part.name for part in parts), read)

        return [side([origin], "train") for origin in origins], side(origins, "eval")

    def _mixed(self, parts: list[Any], weights: list[Any], until: Any) -> Mix:
        mix = Mix(*parts, weights=weights, until=until)
        if not any(isinstance(part, TokenStream) for part in parts):
            counts = mix.counts([len(part) for part in parts])
            times = [f"{n / len(part):,.2f}" for n, part in zip(counts, parts, strict=True)]
            self._report(
                f"An epoch of the mix has {sum(counts):,} examples, and goes through its sources "
                f"{', '.join(times[:-1])} and {times[-1]} times.",
                "INFO",
            )
        return mix

    def encode(self, tokenizer: Any, rows: Sequence[Mapping[str, Any]]) -> Encoded:
        return self._encoder.encode(tokenizer, rows)

    def accept(self, rows: Sequence[Mapping[str, Any]], encoded: Encoded) -> list[Example]:
        """The examples of the rows, once they are checked and noted."""
        examples, stops = encoded
        if self._config.max_length is None:
            self._refuse_long_rows(rows, examples)
        if self._findings is not None:
            self._findings.stops |= stops
            empty = (where_is(r) for r, e in zip(rows, examples, strict=True) if not e.input_ids)
            self._findings.first_empty = self._findings.first_empty or next(empty, None)
            for row, example in zip(rows, examples, strict=True) if self._writes_date else ():
                self._findings.has_digest = True
                self._findings.digest.update(describe_rows([row], default=lambda _: None))
                for image in example.fields.get("images", ()):
                    self._findings.digest.update(image.fingerprint.encode())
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

    def _given(self, data: Any, split: str) -> list[_Origin]:
        """One for each part of a mix."""
        parts = {f"{split}_data": data}
        if isinstance(data, Mix):
            parts = {f"{split}_data, part {n}": part for n, part in enumerate(data.parts, 1)}
        origins, streaming = [], self._config.streaming
        for name, part in parts.items():
            if not first_columns(part):
                raise ConfigError(f"{name} does not give rows of text. Mix rows only with rows.")
            read = functools.partial(read_given, part, name, self._forms, self._ignored)
            is_streamed = comes_as_stream(part) if streaming is None else streaming
            origins.append(_Origin(name, read, is_streamed and split == "train"))
        return origins

    def _in_files(self, sources: Sources, split: str) -> _Origin:
        streaming = bool(self._config.streaming)
        return _Origin(
            describe_sources(sources),
            lambda epoch: read_sources(sources, self._forms, self._ignored, split, streaming),
            streaming and split == "train",
            [
                source
                for source in as_list(sources)
                if isinstance(source, Path) and source.is_file()
            ],
        )

    def _make(self, origin: _Origin, split: str, label: str | None = None) -> Any:
        title = f"{origin.name} ({label or split})"
        if origin.is_streamed:
            return self._make_stream(origin)
        dataset, findings = self._process_rows(origin.read(0), split)
        if split == "train":
            self.learnt_stops |= findings.stops
        self._report_findings(title, dataset, split, findings)
        return dataset

    def _make_stream(self, origin: _Origin) -> TokenStream:
        if self._config.num_workers:
            raise ConfigError(
                "A stream is tokenised by the trainer's stages, which a loader's workers cannot "
                "call. Set num_workers to 0."
            )
        reported: set[str] = set()

        def process(rows: list[Row]) -> Any:
            kept, self.store = self.store, TokenStore()  # a block's tokens go when it does
            try:
                dataset, findings = self._process_rows(rows, "train")
            finally:
                self.store = kept
            counts = getattr(dataset, "counts", {})
            if not reported:
                self.learnt_stops |= findings.stops | {self._tokenizer.eos_token_id}
                title = f"{origin.name} (the start of the stream)"
                self._report_findings(title, dataset, "train", findings)
            elif any(counts.get(loss) and loss not in reported for loss in _LOSSES):
                title = f"The stream from {where_is(rows[0])}"
                self._report_losses(title, dataset, findings.first_empty)
            reported.update(["start", *(loss for loss in _LOSSES if counts.get(loss))])
            self._refuse_new_stops(findings.stops, rows)
            return dataset

        return TokenStream(origin.name, origin.read, process, self._config.shuffle, origin.files)

    def _refuse_new_stops(self, stops: set[int], rows: list[Row]) -> None:
        """The model is told before training where to stop, when only a stream's start is known."""
        if new := stops - self.learnt_stops - set(self._saved_stops):
            token = min(new)
            raise DataError(
                f"{where_is(rows[0])} or a row soon after: an answer stops with "
                f"{self._tokenizer.decode([token])!r}, and none at the start of the stream did, so "
                f"the model would not stop there. Add {token} to eos_token_id in the model's "
                "generation_config.json and resume, or give such rows as a source of their own."
            )

    def _process_rows(self, rows: Iterable[Row], split: str) -> tuple[Any, _Findings]:
        def noted() -> Iterator[Row]:
            for row in rows:
                findings.other_columns.update(dict.fromkeys(row.other_columns))
                yield row

        findings = self._findings = _Findings()
        try:
            dataset = self._process(noted(), split)
        finally:
            self._findings = None
        if findings.has_digest and hasattr(dataset, "fingerprint"):
            # The tokens differ from day to day, but a job that is requeued has the same data.
            findings.digest.update(f"{self._tokenizer.chat_template} {self._max_length}".encode())
            dataset.fingerprint = findings.digest.hexdigest()
        return dataset, findings

    def _report_findings(self, title: str, dataset: Any, split: str, findings: _Findings) -> None:
        if hasattr(dataset, "counts") and hasattr(dataset, "max_length"):
            self._report_counts(title, dataset, split, findings.first_empty)
        if new := [name for name in findings.other_columns if name not in self._listed_columns]:
            self._listed_columns.update(new)
            self._report(f"{title}: these columns are not tokenised: {', '.join(new)}.", "INFO")

    def _report_counts(self, title: str, dataset: Any, split: str, first_empty: str | None) -> None:
        counts, found = dataset.counts, _losses(dataset, first_empty)
        summary = f"{title}: {counts['rows']:,} rows"
        if not len(dataset):
            remedy = "Check the file"
            if self._config.eval_share and not counts["rows"]:
                remedy = f"{'Raise' if split == 'eval' else 'Lower'} eval_share, or add rows"
            raise DataError(f"{'; '.join([f'{summary} gave no example', *found])}. {remedy}.")
        made = f"{len(dataset):,} {getattr(dataset, 'unit', 'sequences')}"
        self._report(f"{summary} gave {made} of {counts['tokens']:,} tokens in all.", "INFO")
        self._report_losses(title, dataset, first_empty)

    def _report_losses(self, title: str, dataset: Any, first_empty: str | None) -> None:
        if found := _losses(dataset, first_empty):
            rows = dataset.counts["rows"]
            self._report(f"{title}: {rows:,} rows, of which {', and '.join(found)}.", "INFO")


def _losses(dataset: Any, first_empty: str | None) -> list[str]:
    counts, place = dataset.counts, f" (first {first_empty})" if first_empty else ""
    return [
        f"{counts[key]:,} {text.format(max_length=dataset.max_length, place=place)}"
        for key, text in _LOSSES.items()
        if counts[key]
    ]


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
