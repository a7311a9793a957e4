"""Rows of examples: which columns they need, however the file spells them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .cells import (
    MAX_ROW_CHARACTERS,
    DataError,
    as_integers,
    as_json,
    as_plain,
    as_text,
    column_name,
    is_blank,
    is_missing,
    too_long,
)
from .chat.turns import Turn, as_flag, as_turns
from .images import take_images
from .other_columns import (
    DETAILS,
    QUESTIONS,
    SYSTEM,
    is_for_the_model,
    matters,
    refuse_lost_columns,
    refuse_text_beside_empty_prompt,
)

Forms = Sequence[tuple[str, ...]]
Cells = tuple[str, Iterable[tuple[Any, Any]]]
"""Where a row is, and its columns with their values, before any check."""

_ALPACA, _SHAREGPT, _TOKENS = ("instruction", "output"), ("conversations",), ("input_ids",)
_MAIN_FORMS = (("text",), ("prompt", "completion"), ("messages",))
FORMS: Forms = (*_MAIN_FORMS, _ALPACA, _SHAREGPT, _TOKENS)
WITH_IMAGES = ("messages", "images")
"""Among a trainer's forms, it lets a row of any of the others have images."""

_ANSWERS = ("completion", "chosen", "rejected")
TEXT_OR_TURNS = ("prompt", *_ANSWERS)
FOR_TEMPLATES = ("tools", "chat_template_kwargs")
FOR_TOKENS = ("labels", "attention_mask", "completion_mask", "assistant_masks")


class Row(dict[str, Any]):
    """One example's columns."""

    where = "a row"
    """Its file and line."""
    form: tuple[str, ...] = ()
    """The columns that hold what is learnt."""
    other_columns: tuple[str, ...] = ()
    """Those that do not become tokens."""
    spellings: Mapping[str, str] = {}
    """The columns' names as they were written, where those differ."""


def where_is(row: Mapping[str, Any]) -> str:
    return getattr(row, "where", "a row that a callback made")


def forms_among(columns: Iterable[str], forms: Forms) -> list[tuple[str, ...]]:
    present = set(columns)
    if present.intersection(QUESTIONS):
        present.add("prompt")
    return [form for form in forms if present.issuperset(form)]


def token_columns(forms: Forms) -> set[str]:
    """All the columns that can go into the tokens of a row of these forms."""
    in_forms = {column for form in forms for column in form}
    return in_forms.union(QUESTIONS, DETAILS, SYSTEM, FOR_TEMPLATES, FOR_TOKENS, ["history"])


def describe_forms(forms: Forms) -> str:
    return ", or ".join(" and ".join(f"`{column}`" for column in form) for form in forms)


def make_row(
    cells: Iterable[tuple[Any, Any]],
    where: str,
    forms: Forms,
    ignored: Collection[str] = (),
    folder: Path = Path(),
) -> Row | None:
    """A checked row, or `None` for a wholly empty one. Paths in it are relative to `folder`."""
    if takes_images := WITH_IMAGES in forms:
        forms = [form for form in forms if form != WITH_IMAGES]
    in_forms = {column for form in forms for column in form}
    given: dict[str, Any] = {}
    spellings = {}
    for written, value in cells:
        if (name := column_name(str(written))) != written:
            spellings[name] = str(written)
        if name in given and (name in in_forms or matters(name)):
            raise DataError(f"{where}: there are two columns named `{name}`. Keep one.")
        given[name] = value
    if all(map(is_blank, given.values())):
        return None
    images = take_images(given, ignored, where, folder) if takes_images else []
    if images:
        given.pop("images", None)
    draft = _Draft({key: value for key, value in given.items() if key not in ignored}, where)
    draft.read(forms)
    others = {key: value for key, value in given.items() if key not in draft.used}
    heeded = {key: value for key, value in others.items() if key not in ignored}
    if draft.form == ("prompt",):  # with no answer to learn, other columns are there to judge one
        heeded = {key: value for key, value in heeded.items() if is_for_the_model(key)}
    refuse_lost_columns(heeded, draft.learnt, where)
    if draft.asks_nothing:
        refuse_text_beside_empty_prompt(heeded, where)
    # Tokenising goes by the columns that are there, so those of other forms must not stay.
    misleading = in_forms.difference(_ALPACA, _SHAREGPT).union(FOR_TEMPLATES).difference(draft.used)
    row = Row({key: value for key, value in given.items() if key not in misleading}, **draft.learnt)
    row.where, row.form, row.other_columns = where, draft.form, tuple(filter(None, others))
    if images:
        row["images"], row.form = images, (*row.form, "images")
    if spellings:
        row.spellings = spellings
    return row


class _Draft:
    """A row on its way to a form. It notes which of the `given` columns it has `used`."""

    def __init__(self, given: Mapping[str, Any], where: str) -> None:
        self.given, self.where = given, where
        self.used: set[str] = set()
        self.learnt: dict[str, Any] = {}
        self.form: tuple[str, ...] = ()
        self.asks_nothing = False
        """Whether it has an answer, but nothing before that."""

    def read(self, forms: Forms) -> None:
        form = self.form = self._choose_form(forms)
        self.learnt = {column: self._take(column) for column in form}
        if sum(map(_characters, self.learnt.values())) > MAX_ROW_CHARACTERS:
            raise too_long(self.where)
        if form in (_ALPACA, _SHAREGPT):
            if not set(_MAIN_FORMS) <= set(map(tuple, forms)):
                # A class that lists this form without the others reads its columns itself.
                self.used.update(("history", *DETAILS, *SYSTEM, *FOR_TEMPLATES))
                return
            turns = self._alpaca() if form == _ALPACA else self.learnt["conversations"]
            self.learnt["messages"], self.form = as_turns(turns, self.where), ("messages",)
        if turns := self.learnt.get("messages"):
            asked = (turn["content"] for turn in turns if turn["role"] != "assistant")
            self.asks_nothing = all(map(is_blank, asked))
        elif any(set(other) == {*form, "prompt"} for other in forms):
            self._complete_prompt()
        self._add_system_message()
        if any(self._is_turns(column) for column in ("messages", *TEXT_OR_TURNS)):
            self.used.update(FOR_TEMPLATES)
        if "input_ids" in form:
            self.used.update(FOR_TOKENS)

    def _choose_form(self, forms: Forms) -> tuple[str, ...]:
        possible = forms_among(self.given, forms)
        if not possible:
            raise DataError(
                f"{self.where}: a row needs {describe_forms(forms)}; this has "
                f"{', '.join(self.given)}."
            )
        filled = [form for form in possible if not is_blank(self.given.get(form[-1]))]
        if len(filled) > 1:
            filled = [form for form in filled if self.given.keys() >= set(form)] or filled
            # Data sets often keep the columns from which their `text` or `messages` were made.
            filled = [f for f in filled if f not in (_ALPACA, _SHAREGPT, _TOKENS)] or filled
            filled = [f for f in filled if not any(set(f) < set(other) for other in filled)]
        if len(filled) > 1:
            raise DataError(
                f"{self.where}: it is unclear whether to train on {describe_forms(filled)}. Name "
                "the columns to leave out in `ignore_columns`."
            )
        return tuple((filled or possible)[0])

    def _take(self, column: str) -> Any:
        self.used.add(column)
        value, where = as_plain(self.given.get(column)), self.where
        if column == "messages" or (column in TEXT_OR_TURNS and isinstance(value, list)):
            return as_turns(value, where)
        if column == "input_ids":
            return as_integers(value, column, where)
        if column == "label":
            return _as_label(value, where)
        is_text = column in (*TEXT_OR_TURNS, *_ALPACA, *QUESTIONS, *DETAILS, *SYSTEM, "text")
        if isinstance(value, list | dict | bool) and not is_text:
            return value
        return as_text(value, column, where)

    def _filled(self, columns: Iterable[str]) -> list[str]:
        return [column for column in columns if not is_blank(self.given.get(column))]

    def _is_turns(self, column: str) -> bool:
        return isinstance(self.learnt.get(column), list) and bool(self.learnt[column])

    def _is_whole_chat(self, column: str) -> bool:
        return self._is_turns(column) and self.learnt[column][0]["role"] != "assistant"

    def _question(self, name: str) -> str:
        """The text of the first question that the row has, with its details behind it."""
        columns = dict.fromkeys([*self._filled(QUESTIONS)[:1], *self._filled(DETAILS)])
        if not columns and name in self.given and is_missing(self.given[name]):
            raise DataError(
                f'{self.where}: `{name}` is null. Fill it in, or write "" if it is to be empty.'
            )
        return "\n\n".join(map(self._take, columns))

    def _complete_prompt(self) -> None:
        answers = [column for column in _ANSWERS if column in self.learnt]
        has_answer = not answers or any(self._filled(answers))
        if self._filled(["prompt"]) or not has_answer or any(map(self._is_whole_chat, answers)):
            return
        if question := self._question("prompt"):
            self.learnt["prompt"] = [{"role": "user", "content": question}]
            self.form = tuple(dict.fromkeys(("prompt", *self.form)))
        self.asks_nothing = not question

    def _alpaca(self) -> list[Turn]:
        self.used.update(("history", *DETAILS))
        history = self.given.get("history")
        expectation = f"{self.where}: `history` must be a list of [question, answer] pairs"
        history = [] if is_blank(history) else as_json(history, expectation)
        pairs: list[Any] = list(map(as_plain, history)) if isinstance(history, list) else [None]
        if any(not isinstance(pair, list) or len(pair) != 2 for pair in pairs):
            raise DataError(f"{expectation}.")
        if is_blank(self.learnt["output"]):
            self.used.update(SYSTEM)
            return []
        return [
            {"role": role, "content": content}
            for pair in [*pairs, (self._question("instruction"), self.learnt["output"])]
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]

    def _add_system_message(self) -> None:
        """Put it in front of each column with which the chat starts, unless that has one."""
        columns, learnt = self._filled(SYSTEM)[:1], self.learnt
        if not columns:
            return
        chats = [column for column in _ANSWERS if self._is_whole_chat(column)]
        if not chats and any(map(self._is_turns, _ANSWERS)) and not self._is_turns("prompt"):
            learnt["prompt"] = [{"role": "user", "content": learnt.get("prompt", "")}]
        starts = [column for column in ("messages", "prompt", *chats) if self._is_turns(column)]
        first = learnt[starts[0]][0] if starts else None
        if first and first["role"] not in ("system", "developer"):
            system = {"role": "system", "content": self._take(columns[0])}
            learnt.update(
                {key: [system, *learnt[key]] for key in starts if learnt[key][0] == first}
            )


def _as_label(value: Any, where: str) -> Any:
    """A truth value or a number, also where a table has it as text. Other text stays."""
    if is_blank(value):
        raise DataError(f"{where}: `label` is empty. Fill it in, or remove the row.")
    if not isinstance(value, str):
        return value
    for read in (int, float, as_flag):
        try:
            return read(value)
        except ValueError:
            continue
    return value


def _characters(value: Any) -> int:
    if isinstance(value, list):
        return sum(len(str(item.get("content"))) for item in value if isinstance(item, dict))
    return len(value) if isinstance(value, str) else 0
