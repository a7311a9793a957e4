"""From rows to tokens, with the positions that count in the loss."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...data.batches import IGNORED_LABEL
from .rows import DataError, is_blank, where_is

_MARK = "\ue000answer\ue000"


class Example(NamedTuple):
    input_ids: list[int]
    labels: list[int]
    """As long as `input_ids`: the same token, or -100 where it does not count."""
    pack: bool = False
    """Join it to its neighbours in full sequences, in place of cutting it at `max_length`."""


def encode_rows(tokenizer: Any, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
    """One example a row; an empty row gives one without labels."""
    end = tokenizer.eos_token_id

    def tokens(column: str, special: bool) -> Any:
        texts = [row[column] for row in rows if column in row]
        ids = (
            tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]
            if texts
            else []
        )
        return iter(ids)

    texts, prompts, completions = (
        tokens("text", True),
        tokens("prompt", True),
        tokens("completion", False),
    )
    appends_end = tokenizer("a")["input_ids"][-1:] == [end]
    examples = []
    for row in rows:
        text: list[int] = next(texts) if "text" in row else []
        prompt: list[int] = next(prompts) if "prompt" in row else []
        completion: list[int] = next(completions) if "completion" in row else []
        if row.get("messages"):
            examples.append(_encode_chat(tokenizer, row))
        elif not is_blank(row.get("completion")):
            prompt, answer = prompt[: len(prompt) - appends_end], _ended(completion, end)
            examples.append(Example(prompt + answer, [IGNORED_LABEL] * len(prompt) + answer))
        elif not is_blank(row.get("text")):
            examples.append(Example(_ended(text, end), _ended(text, end), pack=True))
        else:
            examples.append(Example([], []))
    return examples


def _ended(ids: list[int], end: int) -> list[int]:
    return ids if ids[-1:] == [end] else [*ids, end]


def _encode_chat(tokenizer: Any, row: Mapping[str, Any]) -> Example:
    if not tokenizer.chat_template:
        raise DataError(
            f"{where_is(row)}: `messages` need a chat template, and this tokenizer has none. "
            "Use an instruct model, `prompt` and `completion` rows, or set one in "
            "post-create-tokenizer."
        )
    try:
        text, spans = _render(tokenizer, row["messages"])
    except Exception as error:  # templates raise whatever they like
        raise DataError(f"{where_is(row)}: the chat template refuses this row: {error}") from error
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets = list(encoded["input_ids"]), encoded["offset_mapping"]
    labels = [IGNORED_LABEL] * len(ids)
    markers = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    position = 0
    for start, stop in spans:
        while position < len(ids) and offsets[position][1] <= start:
            position += 1
        while position < len(ids) and offsets[position][0] < stop:
            labels[position] = ids[position]
            position += 1
        # The token that ends the turn counts too; it may stand behind some white space.
        for ahead in range(position, min(position + 3, len(ids))):
            if ids[ahead] in markers and not text[stop : offsets[ahead][0]].strip():
                labels[position : ahead + 1] = ids[position : ahead + 1]
                break
        else:
            if not text[stop:].strip() and ids[position - 1] not in markers:
                ids[position:] = labels[position:] = [tokenizer.eos_token_id]
    return Example(ids, labels)


def _render(tokenizer: Any, messages: list[dict[str, Any]]) -> tuple[str, list[tuple[int, int]]]:
    """The conversation as text, and where in it the assistant speaks."""

    def render(turns: list[dict[str, Any]], prompt: bool = False) -> str:
        return str(
            tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompt)
        )

    text, spans, cursor = render(messages), [], 0
    for index, turn in enumerate(messages):
        content = turn["content"].strip()
        if turn["role"] != "assistant":
            found = text.find(content, cursor)
            cursor = found + len(content) if found >= 0 else cursor
            continue
        # All that comes before the answer; some templates only agree on that without one.
        before = render([*messages[:index], {"role": "assistant", "content": _MARK}]).partition(
            _MARK
        )[0]
        if index and not text.startswith(before):
            before = render(messages[:index], prompt=True)
        start = len(before) if before and text.startswith(before) else None
        if turn.get("tool_calls") or (content and content not in text[start or cursor :]):
            # The template writes this turn in its own way: take all that the turn adds.
            through = render(messages[: index + 1]).rstrip()
            if start is None or not text.startswith(through):
                raise ValueError(f"it rewrites message {index + 1}, so its tokens cannot be found")
            spans.append((start, cursor := len(through)))
        elif content:
            found = text.index(content, start or cursor)
            spans.append((found if start is None else start, cursor := found + len(content)))
    return text, spans
