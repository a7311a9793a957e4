"""Files of examples, as people really save them."""

import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from callback_trainer.lm.data.cells import DataError
from callback_trainer.lm.data.files.readers import read_rows

ROWS = [
    {"prompt": 'Say "hi", then; stop', "completion": " Größe\nzwei \u2028😀"},
    {"prompt": "007", "completion": "1.50"},
    {"prompt": "=SUM(A1)", "completion": "NaN"},
    {"prompt": "null", "completion": "2024-01-02\t"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "completion"), extra=()):
    text = io.StringIO()
    rows = [[*header, *extra], *([*row.values(), *[""] * len(extra)] for row in ROWS)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(Path(name)))


CLEAN = {
    "a.jsonl": LINES,
    "spaced.jsonl": "\n"
    + LINES.replace("}\n", "}\n\n{}\n").replace('"prompt"', '" Prompt"').rstrip(),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50"),
    "lines.json": LINES,
    "a.json": json.dumps(ROWS),
    "indented.JSON": json.dumps(ROWS, indent="\t"),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "title.csv": "Text\nMy examples, 2024\n,\n"
    + table(header=(" Prompt ", "COMPLETION"))
    + ",\n\n",
    "more columns.csv": table(extra=("id", "", "")),
    "joined.csv": table().replace("007,", "\ufeffprompt,completion\n007,"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", CLEAN)
def test_every_spelling_gives_the_same_rows(name, newline, encoding):
    rows = read(name, CLEAN[name].replace("\n", newline).encode(encoding))
    assert [{key: row[key] for key in ROWS[0]} for row in rows] == ROWS


def test_parquet_plain_text_and_a_single_column():
    pq.write_table(pa.table({"Prompt": ["a", None], "completion": [1, None]}), "a.parquet")
    assert list(read_rows(Path("a.parquet"))) == [{"prompt": "a", "completion": "1"}]
    expected = [{"text": "one, two"}, {"text": " three"}]
    assert read("a.txt", "one, two \r\n\r\n three") == expected
    assert (
        read("a.csv", 'text\n"one, two"\n three\n')
        == read("b.csv", "text\none, two\n three")
        == expected
    )


def test_messages_in_any_container():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    pq.write_table(pa.Table.from_pylist([{"messages": turns}]), "a.parquet")
    cell = json.dumps(turns).replace('"', '""')
    shouted = json.dumps({"prompt": "Hi", "Messages": turns}).replace(
        '"role": "user"', '"Role": "User"'
    )
    found = [
        list(read_rows(Path("a.parquet"))),
        read("a.csv", f'messages\n"{cell}"'),
        read("a.jsonl", shouted),
    ]
    assert found == [[{"messages": turns}]] * 3


def test_rows_longer_than_the_read_buffer_keep_their_lines():
    rows = [{"text": "é" * size} for size in (70_000, 3, 300_000, 65_000)]
    assert read("a.json", json.dumps(rows)) == rows
    found = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [row.where for row in found] == [f"a.jsonl, line {n}" for n in (1, 2, 3, 4)]


GOOD = '{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"text": "b"\n' + GOOD, "a.jsonl, line 2: .*not valid JSON"),
        ("a.jsonl", GOOD * 2 + '{"text": "b', "line 3: .*Unterminated"),
        ("a.jsonl", GOOD + "just words", "line 2: expected a row"),
        (
            "a.jsonl",
            GOOD + '{"txt": "b"}',
            "line 2: a row needs `text`, or `prompt` and `completion`.*has txt",
        ),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "two columns"),
        ("a.jsonl", '{"text": "a", "prompt": "b", "completion": "c"}', "unclear"),
        ("a.jsonl", '{"text": ["a"]}', "must be text"),
        ("a.jsonl", '{"text": "\\ud800"}', "half of a Unicode"),
        ("a.jsonl", '{"messages": [{"role": "asistant", "content": "a"}]}', "'assistant'"),
        ("a.jsonl", '{"messages": [{"by": "gpt", "value": "a"}]}', "lacks its role"),
        pytest.param("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: ", id="deep"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: expected a row"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: more follows"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f', "line 4: the row has 3 cells.*quotes"),
        ("a.csv", "prompt,completion\na", "line 2: the row has 1 cells"),
        ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f', "line 3: a quoted cell"),
        ("a.csv", "question,answer\na,b", "no header.*question,answer"),
        ("a.csv", b"text\nok\nGr\xf6\xdfe", "line 3: this is not UTF-8"),
        ("a.csv", "text\nfixed width\0\0\0\0", "line 2: there is a NUL"),
        ("a.jsonl", "\n", "a.jsonl has no rows"),
        ("a.csv", "prompt,completion\n", "a.csv has no rows"),
        ("a.parquet", "text", "not a whole Parquet"),
        ("a.xlsx", "", "no known kind"),
        *(
            pytest.param(
                name, form % ("a" * 1_000_100), "line 2: .*over 1,000,000", id=f"long {name}"
            )
            for name, form in [
                ("a.jsonl", GOOD + '{"text": "%s"}'),
                ("a.txt", "a\n%s"),
                ("a.csv", "text\n%s"),
            ]
        ),
    ],
)
def test_a_bad_row_is_reported_with_file_and_line(name, content, message):
    with pytest.raises(DataError, match=message):
        read(name, content)
