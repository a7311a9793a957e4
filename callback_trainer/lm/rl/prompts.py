"""From rows to prompts: the tokens that the model is given when it is to answer."""

import collections
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from ...data.batches import IGNORED_LABEL
from ..data.cells import DataError, as_text
from ..data.chat.omissions import PARTS
from ..data.chat.template import SPELLINGS, Template
from ..data.chat.turns import Turn, as_turns, template_options
from ..data.formats import where_is
from ..data.plain_text import PlainText
from ..data.token_store import new_digest
from ..data.tokenize import Example


@dataclass
class Prompt:
    """A row that is to be answered."""

    ids: list[int]
    """The tokens that the model is given. For a chat, they end by opening the assistant's turn."""
    row: dict[str, Any]
    """All of the row's columns. `row["prompt"]` is text or a list of turns."""
    where: str
    """The row's file and line."""
    seed: int = 0
    """For its answers' random numbers. It depends on no batch size or number of processes."""


class PromptEncoder:
    """Tokenises prompts. `may_omit` is the key `template_may_omit`."""

    def __init__(self, tokenizer: Any, may_omit: Collection[str] = ()) -> None:
        self._tokenizer, self._may_omit = tokenizer, may_omit
        self._plain = PlainText(tokenizer, ())

    def encode(self, row: Mapping[str, Any]) -> list[int]:
        """An empty prompt has no tokens."""
        prompt, where = row["prompt"], where_is(row)
        if not isinstance(prompt, list):
            text = as_text(prompt, "prompt", where)
            return self._plain.pairs([text], [""])[0][0] if text else []
        if not self._tokenizer.chat_template:
            raise DataError(
                f"{where}: chats need a chat template, and this tokenizer has none. Use an "
                "instruct model, set `chat_template`, or give the prompt as text."
            )
        turns, options, failures = as_turns(prompt, where), template_options(row, where), []
        for spelling in SPELLINGS if turns else ():
            try:
                return self._chat(
                    Template(self._tokenizer, (), options, spelling, {}), turns, where
                )
            except DataError:
                raise
            except Exception as error:  # templates raise whatever they like
                failures.append(error)
        if not failures:
            return []
        raise DataError(
            f"{where}: the chat template refuses this prompt: {str(failures[0]).rstrip('.')}. Set "
            "`chat_template` to another, or give the prompt as text."
        ) from failures[0]

    def _chat(self, template: Template, turns: list[Turn], where: str) -> list[int]:
        is_begun = turns[-1]["role"] == "assistant"
        text = (
            template.render(turns, continue_final_message=True)
            if is_begun
            else template.prompt(turns)
        )
        template.check_spelling(turns, text)
        whole = template.render(turns)
        # This tokenizer's own tokens for a chat can differ from those of its text.
        is_guarded = getattr(self._tokenizer, "sanitize_control_tokens", False)
        if is_guarded and template.tokens(turns) != self._ids(whole):
            raise ValueError("a message holds a control token, which would be taken apart")
        if template.render(_reworded(turns, len(turns) - 1)) == whole:
            raise ValueError("it leaves out the last message")  # it may read only parts
        omitted = {
            "tools": template.leaves_out_tools(turns, whole),
            "system": turns[0]["role"] == "system"
            and template.render(_reworded(turns, 0)) == whole,
        }
        for part in (part for part in omitted if omitted[part] and part not in self._may_omit):
            raise DataError(
                f"{where}: the chat template leaves out {PARTS[part]}. Set `chat_template` to one "
                f"that does not, or, if this is wanted, add {part} to `template_may_omit`."
            )
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _reworded(turns: list[Turn], index: int) -> list[Turn]:
    """With other text in one turn. A template that writes the same for it leaves that turn out."""
    changed = turns[index] | {"content": f"0{turns[index]['content']}"}
    return [*turns[:index], changed, *turns[index + 1 :]]


class PromptSet(Dataset[dict[str, Any]]):
    """A dataset of prompts with their rows. Those that fill `max_length` alone are dropped."""

    unit = "prompts"

    def __init__(
        self, examples: Iterable[tuple[Mapping[str, Any], Example]], max_length: int
    ) -> None:
        self.max_length = max_length
        self.counts: collections.Counter[str] = collections.Counter()
        """Of `rows`, of those that were `empty` or had `no room`, and of `tokens`."""
        self._items: list[dict[str, Any]] = []
        self.columns: dict[str, None] = {}
        """The names of those that any row has."""
        digest = new_digest()
        for row, example in examples:
            self.counts["rows"] += 1
            if not 0 < len(example.input_ids) < max_length:
                self.counts["no room" if example.input_ids else "empty"] += 1
                continue
            written = {**getattr(row, "spellings", {}), "prompt": "prompt"}
            columns = {written.get(name, name): value for name, value in row.items()}
            ids = torch.tensor(example.input_ids)
            self._items.append({"input_ids": ids, "row": columns, "where": where_is(row)})
            self.columns |= dict.fromkeys(columns)
            self.counts["tokens"] += len(ids)
            digest.update(json.dumps(columns, default=lambda value: type(value).__name__).encode())
        self.fingerprint: str = digest.hexdigest()
        """A digest of the rows."""

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self._items[index]
        labels = torch.full_like(item["input_ids"], IGNORED_LABEL)
        return item | {"labels": labels}


def collate_prompts(items: Sequence[Mapping[str, Any]]) -> dict[str, list[Prompt]]:
    if "row" not in items[0]:
        raise DataError(
            "The examples are not rows with a `prompt`. Give those in a file, a list, or a dataset "
            "that can be read twice."
        )
    return {"prompts": [Prompt(i["input_ids"].tolist(), i["row"], i["where"]) for i in items]}
