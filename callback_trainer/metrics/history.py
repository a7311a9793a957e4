"""The latest log records, one for each step. Those of before a resume are parsed on demand."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Record = dict[str, Any]
LIMIT = 10_000


class History:
    """The latest log records, in memory."""

    def __init__(self, records: list[Record] | None = None) -> None:
        self._records = [] if records is None else records
        self._earlier = b""
        """Lines of JSON that come before `_records`."""
        self.latest: Record = {}
        """For each name, the value that was logged last."""

    def records(self) -> list[Record]:
        if self._earlier:
            self._records[:0], self._earlier = parse_lines(self._earlier), b""
            del self._records[:-LIMIT]
        return self._records

    def last(self) -> Record | None:
        return self._records[-1] if self._records else None

    def add(self, record: Record) -> Record:
        """Returns the record, merged with an earlier one of its step."""
        records = self._records
        if records and records[-1].get("step") == record["step"]:
            records[-1] = records[-1] | record
        else:
            records.append(dict(record))
            if len(records) > LIMIT:
                self._earlier = b""
                del records[:-LIMIT]
        self.latest = self.latest | record
        return records[-1]

    def lines_before_last(self) -> bytes:
        return self._earlier + as_lines(self._records[:-1])

    def state_dict(self) -> dict[str, Any]:
        """The earlier records are in metrics.jsonl, and would make every checkpoint larger."""
        return {"last": json.dumps(self.last()), "latest": json.dumps(self.latest)}

    def load_state_dict(self, state: Mapping[str, Any], lines: bytes) -> None:
        """`lines` are those of metrics.jsonl, which may go on past that state, or be damaged."""
        last, self.latest = json.loads(state["last"]), json.loads(state["latest"])
        self._records[:] = [] if last is None else [last]
        self._earlier = b"" if last is None else _lines_before(last["step"], lines)


def as_lines(records: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def parse_lines(lines: bytes) -> Iterator[Record]:
    for line in lines.splitlines():
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict) and type(record.get("step")) is int:
            yield record


def _lines_before(step: int, lines: bytes) -> bytes:
    end = lines.rfind(b'\n{"step": %d,' % step) + 1
    if not end:
        return as_lines([record for record in parse_lines(lines) if record["step"] < step][-LIMIT:])
    start = end - 1
    for _ in range(LIMIT):
        if (start := lines.rfind(b"\n", 0, start)) < 0:
            break
    return lines[start + 1 : end]
