"""A log of what a language model says as it learns."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from callback_trainer import ConfigError, Positive, Trainer, replace_text, writing
from callback_trainer.lm import Sampler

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
        pairs = zip(self.prompts, self._answers(trainer), strict=True)
        cells = [text for pair in pairs for text in pair]
        if trainer.rank == 0:
            row = "\t".join(
                [str(trainer.global_step), *(cell.translate(_ESCAPES) for cell in cells)]
            )
            _append(trainer.run_folder / "experiments.log", trainer.global_step, row)

    def _answers(self, trainer: Trainer) -> list[str]:
        tokenizer, precision = trainer.tokenizer, trainer.config.mixed_precision
        sampler = Sampler(trainer.unwrapped_model, tokenizer, trainer.device, precision)
        prompts = [self._tokens(trainer, prompt) for prompt in self.prompts]
        groups = sampler.generate(prompts, self.max_new_tokens, temperature=0)
        return [tokenizer.decode(one.ids if one.is_cut else one.ids[:-1]) for (one,) in groups]

    def _tokens(self, trainer: Trainer, prompt: str) -> list[int]:
        tokenizer, chat = trainer.tokenizer, self.chat
        if chat := getattr(trainer, "uses_chat", False) if chat is None else chat:
            text = _as_chat(tokenizer, prompt)
            if text == _as_chat(
                tokenizer, f"0{prompt}"
            ):  # a template for images may read only parts
                text = _as_chat(tokenizer, [{"type": "text", "text": prompt}])
            prompt = text
        return list(tokenizer(prompt, add_special_tokens=not chat)["input_ids"])


def _as_chat(tokenizer: Any, content: Any) -> str:
    turn = [{"role": "user", "content": content}]
    return str(tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))


def _append(file: Path, step: int, row: str) -> None:
    """Rows of this step and later are from before a resume, and give way."""

    def is_earlier(line: str) -> bool:
        first = line.partition("\t")[0]
        return not first.isdecimal() or int(first) < step

    with writing(file):
        lines = file.read_text(encoding="utf-8-sig").splitlines() if file.exists() else []
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_text(file, "".join(f"{line}\n" for line in [*filter(is_earlier, lines), row]))
