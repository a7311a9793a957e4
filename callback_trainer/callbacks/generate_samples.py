"""A log of what a language model says as it learns."""

from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass

from callback_trainer import ConfigError, Positive, Trainer, replace_text, writing

from .base import CHECKED

# All that ends a line or a cell for some reader.
_ESCAPES = {
    ord(c): c.encode("unicode_escape").decode() for c in "\\\t\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
}


@dataclass(config=CHECKED, eq=False)
class GenerateSamples:
    """At each save, appends a row to experiments.log: the step, then each prompt and its answer.

    Decoding is greedy, so rows differ only because the model does.
    """

    prompts: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    """What to have the model answer."""
    max_new_tokens: Positive = 48
    """The most tokens in an answer."""
    chat: bool | None = None
    """Whether each prompt is a user's turn. By default, whether the trainer's data is chat."""

    def post_init_callback(self, trainer: Trainer) -> None:
        if trainer.tokenizer is None:
            raise ConfigError("GenerateSamples needs trainer.tokenizer, which causal-lm sets.")

    def post_save_callback(self, trainer: Trainer) -> None:
        if trainer.rank and not trainer.model_is_sharded:  # a sharded model needs every rank
            return
        trainer.model.eval()
        cells = [
            text for prompt in self.prompts for text in (prompt, self._answer(trainer, prompt))
        ]
        if trainer.rank == 0:
            row = "\t".join(
                [str(trainer.global_step), *(cell.translate(_ESCAPES) for cell in cells)]
            )
            _append(trainer.run_folder / "experiments.log", trainer.global_step, row)

    @torch.no_grad()
    def _answer(self, trainer: Trainer, prompt: str) -> str:
        # Not generate(): under peft it goes round the model's own forward, and so round FSDP.
        model: Any = trainer.unwrapped_model
        tokenizer, chat = trainer.tokenizer, self.chat
        if chat := getattr(trainer, "uses_chat", False) if chat is None else chat:
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        unread = tokenizer(prompt, add_special_tokens=not chat)["input_ids"]
        limit = (
            getattr(model.config, "max_position_embeddings", None)
            or len(unread) + self.max_new_tokens
        )
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        answer: list[int] = []
        cache: dict[str, Any] = {}
        for _ in range(min(self.max_new_tokens, limit - len(unread))):
            tokens = torch.tensor([unread], device=trainer.device)
            output = model(input_ids=tokens, use_cache=True, **cache)
            token = int(output.logits[0, -1].argmax())
            if token in ends:
                break
            answer.append(token)
            # Its name depends on the release of transformers.
            cache = {k: v for k, v in output.items() if k in ("cache", "past_key_values")}
            unread = [token] if cache else [*unread, token]
        return str(tokenizer.decode(answer))


def _append(file: Path, step: int, row: str) -> None:
    """Rows of this step and later are from before a resume, and give way."""

    def is_earlier(line: str) -> bool:
        first = line.partition("\t")[0]
        return not first.isdecimal() or int(first) < step

    with writing(file):
        lines = file.read_text(encoding="utf-8-sig").splitlines() if file.exists() else []
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_text(file, "".join(f"{line}\n" for line in [*filter(is_earlier, lines), row]))
