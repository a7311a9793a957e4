"""Tokens for texts, prompts and completions: those that the model meets when it is used."""

from collections.abc import Collection, Sequence
from typing import Any

# To put before a completion, so that it does not start a text. One must stay apart from it.
_GUARDS = ("\n", "\u2603")


class PlainText:
    """Tokenises text that needs no chat template. `stops` are the tokens that end a text."""

    def __init__(self, tokenizer: Any, stops: Collection[int]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        bare, guard, guarded = self._bare(["a", _GUARDS[0], f"{_GUARDS[0]}a"])
        # SentencePiece puts a space before each text that it is given.
        self._marks_start = guard + bare != guarded
        whole = tokenizer("a")["input_ids"]
        at = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        self._lead: list[int] = whole[:at]
        self._trail = [t for t in whole[at + len(bare) :] if t != tokenizer.eos_token_id]

    def texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text with one start token and one end token. A blank one has no tokens."""
        return [
            self._ended(self._begun(ids)) if text.strip() else []
            for text, ids in zip(texts, self._bare(texts), strict=True)
        ]

    def pairs(
        self, prompts: Sequence[str], completions: Sequence[str]
    ) -> list[tuple[list[int], list[int]]]:
        """A prompt is tokenised alone, as at inference, and its completion goes on from it."""
        pairs = []
        for before, text, after in zip(
            self._bare(prompts), completions, self._bare(completions), strict=True
        ):
            if before and self._marks_start:
                after = self._continuation(text) or after
            if not before and after[: len(self._lead)] == self._lead:
                after = after[len(self._lead) :]
            pairs.append((self._begun(before), self._ended(after) if text.strip() else []))
        return pairs

    def _bare(self, texts: Sequence[str]) -> list[list[int]]:
        filled = [text for text in texts if text]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = iter(self._tokenizer(filled, **options)["input_ids"] if filled else ())
        return [next(encoded) if text else [] for text in texts]

    def _continuation(self, text: str) -> list[int] | None:
        for guard in _GUARDS:
            alone, joined = self._bare([guard, guard + text])
            if alone and joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return None

    def _begun(self, ids: list[int]) -> list[int]:
        lead = [] if ids[: len(self._lead)] == self._lead else self._lead
        return [*lead, *ids, *self._trail]

    def _ended(self, ids: list[int]) -> list[int]:
        """Text from a chat template has its end token already, and often a line break behind it."""
        for end in range(len(ids), max(0, len(ids) - 4), -1):
            if ids[end - 1] in self._stops and not self._tokenizer.decode(ids[end:]).strip():
                return ids[:end]
        return [*ids, self._tokenizer.eos_token_id]
