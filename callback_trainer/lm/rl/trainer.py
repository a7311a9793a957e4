"""`RolloutTrainer`: the base of tasks that learn from rewards for the model's own answers."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...config.errors import ConfigError
from ...config.imports import import_object
from ...core.wrapper import callback_wrapper
from ...data.batches import IGNORED_LABEL, to_device
from ...errors import TrainingError
from ...randomness import derive_seed
from ...training.access import wrap_training_source
from ..data.cells import DataError
from ..data.corpus import in_chunks
from ..data.formats import where_is
from ..data.tokenize import Example
from ..loss.hidden_states import inner_model
from ..model import padding_token
from ..reference import ReferenceTrainer
from ..sampling.completion import Completion
from .config import RolloutConfig
from .prompts import Prompt, PromptEncoder, PromptSet, collate_prompts
from .reward_model import RewardModel, names_a_model
from .rewards import RewardFunctions, weighted_sum
from .rollouts import Rollouts, check_answers, joined, summary
from .sample_file import SampleFile
from .source import RolloutSource, Sampled


class _LoadRewards:
    """Loads the reward models once the trained one is placed, on all processes together."""

    def post_init_callback(self, trainer: "RolloutTrainer") -> None:
        trainer._reward_functions = RewardFunctions(
            map(trainer._reward_function, trainer.config.reward_funcs)
        )


class RolloutTrainer(ReferenceTrainer):
    """An `LMTrainer` for rows with a `prompt`. A subclass writes `advantages` and `loss`.

    Before each update, the stages `sample`, `rewards` and `advantages` make its batches. In those,
    `advantages` and `rewards` have the shape (prompts, answers). The tokens have the shape
    (prompts, answers, length), and so has `old_log_probabilities`, which is NaN where the model as
    it is now has sampled the token.
    """

    config: RolloutConfig
    callbacks = [_LoadRewards]
    row_forms = (("prompt",),)
    reference_is_live = True

    _reward_functions: RewardFunctions

    # The stages

    @callback_wrapper
    def sample(self, prompts: list[Prompt], count: int) -> list[list[Completion]]:
        """For each prompt of a batch, `count` answers."""
        config = self.config
        groups = self.generate(
            [prompt.ids for prompt in prompts],
            config.max_completion_length,
            count=count,
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            seeds=[prompt.seed for prompt in prompts],
        )
        return [
            [_cut_to(answer, self.max_length - len(prompt.ids)) for answer in group]
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    @callback_wrapper
    def rewards(
        self, prompts: list[Prompt], completions: list[list[Completion]]
    ) -> dict[str, Tensor]:
        """Each function's rewards by its name, in the shape (prompts, answers). `None` is NaN."""
        extras = {"trainer_state": self.state, "log_metric": self.record}
        return self._reward_functions(prompts, completions, self.__columns, extras)

    @callback_wrapper
    def advantages(self, rewards: Tensor) -> Tensor:
        """Each answer's advantage, from the summed rewards of a whole update, on all processes.

        Both have the shape (prompts, answers). An answer that no function has judged has NaN.
        """
        raise ConfigError(f"{type(self).__name__} needs advantages(rewards). Or use GRPOTrainer.")

    # For a loss

    def with_labels(self, batch: Mapping[str, Any], counts: Tensor) -> dict[str, Any]:
        """The batch with labels only where `counts` is true. Answers without any cost nothing."""
        labels = batch["labels"].where(counts, IGNORED_LABEL)
        if not counts.any():  # the loss must still come from the model, so one label is scored
            labels[0, 0, 1] = batch["input_ids"][0, 0, 1]
        return {**batch, "labels": labels}

    def batch_weight(self, batch: Any) -> float | Tensor:
        return len(batch["prompts" if "prompts" in batch else "labels"])

    # From rows to prompts

    def tokenize(self, rows: list[Mapping[str, Any]]) -> list[Example]:
        encoder = PromptEncoder(self.tokenizer, self.config.template_may_omit or ())
        examples = []
        for row in rows:
            self.uses_chat |= isinstance(row["prompt"], list)
            ids = encoder.encode(row)
            if self.config.max_length is None and len(ids) >= self.max_length:
                raise DataError(
                    f"{where_is(row)}: the prompt has {len(ids):,} tokens, and the model takes "
                    f"{self.max_length:,}. Shorten it, or set max_length to drop such rows."
                )
            examples.append(Example(ids, [IGNORED_LABEL] * len(ids)))
        return examples

    def process_data(self, rows: Iterable[Mapping[str, Any]], split: str) -> Any:
        chunks = (zip(chunk, self.tokenize(chunk), strict=True) for chunk in in_chunks(rows))
        prompts = PromptSet((pair for chunk in chunks for pair in chunk), self.max_length)
        self.__columns.update(prompts.columns)
        return prompts

    @functools.cached_property
    def __columns(self) -> dict[str, None]:
        """Those of all rows so far. Reward functions get them all, whichever rows a batch has."""
        return {}

    def create_collator(self) -> Callable[[Any], dict[str, Any]]:
        return collate_prompts

    def create_data(self, split: str) -> Any:
        with_answers = functools.partial(
            RolloutSource,
            batches_per_update=self.config.gradient_accumulation_steps,
            iterations=self.config.num_iterations,
            sample=self.__sample_update,
            record=self.record,
        )
        wrap_training_source(self, with_answers)
        return super().create_data(split)

    # From prompts to batches

    def __sample_update(self, own: list[list[Prompt]]) -> Sampled:
        """`own` has the prompts of each of this process's batches."""
        config, padding = self.config, padding_token(self.tokenizer)
        rollouts = [self.__roll_out(prompts, config.num_generations) for prompts in own]
        batches = [each.batch(padding, config.mask_truncated_completions) for each in rollouts]
        for batch in batches if config.num_iterations > 1 else ():
            self.__score_before_update(batch)

        # The processes of a tensor group have the same batches.
        by_rank = self.gather([each.measures() for each in rollouts])
        by_rank = by_rank[:: self.world_size // self.data_size]
        turns = sorted((n, rank) for rank, parts in enumerate(by_rank) for n in range(len(parts)))
        parts = [by_rank[rank][number] for number, rank in turns]
        measures = joined(parts)
        advantages = self.__checked_advantages(measures["reward"])
        shares = advantages.split([len(part["reward"]) for part in parts])
        for (number, rank), part, share in zip(turns, parts, shares, strict=True):
            if rank == self.data_rank:
                batches[number] |= {"advantages": share.clone(), "rewards": part["reward"]}
        if rollouts and self.__is_logged():
            self.__write_answers(self.global_step + 1, "train", rollouts[0])
        return Sampled(batches, summary(measures))

    def __roll_out(self, prompts: list[Prompt], count: int) -> Rollouts:
        groups = self.__answers(prompts, count)
        found = self.rewards(prompts, groups)
        if not found:
            raise ConfigError("There are no rewards. Set reward_funcs.")
        rewards = {name: torch.as_tensor(values).float().cpu() for name, values in found.items()}
        for name, values in rewards.items():
            if values.shape != (len(prompts), count) or values.isinf().any():
                raise TrainingError(
                    f"rewards() must give {name} finite values of the shape "
                    f"{(len(prompts), count)}, for the batch that begins with {prompts[0].where}."
                )
        names, weights = self._reward_functions.by_name, self.config.reward_weights
        total = weighted_sum(rewards, dict(zip(names, weights, strict=True)) if weights else {})
        return Rollouts(prompts, groups, rewards, total)

    def __answers(self, prompts: list[Prompt], count: int) -> list[list[Completion]]:
        """Those of the `sample` stage, with every field filled in."""
        groups, stops = self.sample(prompts, count), self.sampler.stop_tokens
        vocabulary = inner_model(self.unwrapped_model).config.get_text_config().vocab_size
        check_answers(groups, prompts, count, vocabulary)

        def filled(prompt: Prompt, answer: Completion) -> Completion:
            ids, content, is_cut = list(map(int, answer.ids)), answer.content, answer.is_cut
            if content is None:
                content = self.tokenizer.decode(ids, skip_special_tokens=True)
            if isinstance(content, str) and isinstance(prompt.row["prompt"], list):
                content = [{"role": "assistant", "content": content}]
            is_cut = stops.isdisjoint(ids[-1:]) if is_cut is None else is_cut
            return dataclasses.replace(answer, ids=ids, content=content, is_cut=is_cut)

        return [[filled(p, a) for a in group] for p, group in zip(prompts, groups, strict=True)]

    def __score_before_update(self, batch: dict[str, Tensor]) -> None:
        """Later iterations need the probabilities under the model that has sampled."""
        given = batch["old_log_probabilities"]
        unknown = given.isnan() & (batch["labels"] != IGNORED_LABEL)
        if not unknown.any():
            return
        moved = {k: to_device(v, self.device) for k, v in self.with_labels(batch, unknown).items()}
        model, temperature = self.unwrapped_model, self.config.temperature
        with self._runner.probe.running(model):
            found = self.log_probabilities(moved, model, per_token=True, temperature=temperature)
        batch["old_log_probabilities"] = found.cpu().where(unknown, given)

    def __checked_advantages(self, rewards: Tensor) -> Tensor:
        advantages = torch.as_tensor(self.advantages(rewards.clone())).float().cpu()
        if advantages.shape != rewards.shape or not advantages.isfinite().all():
            raise TrainingError(
                f"advantages() must give finite values of the shape {tuple(rewards.shape)}. A "
                "reward is NaN where no function has judged the answer, so use nan_to_num()."
            )
        return advantages

    def _reward_function(self, item: Any) -> Callable[..., Any]:
        def run(model: Any, batch: dict[str, Tensor]) -> Tensor:
            with self._runner.probe.running(model):
                moved = {key: to_device(tensor, self.device) for key, tensor in batch.items()}
                return self.head_outputs(moved, model)

        if names_a_model(item):
            return RewardModel(item, self.load_frozen, run)
        return import_object(item) if isinstance(item, str) else item  # type: ignore[no-any-return]

    # Evaluating and predicting

    def eval_step(self, batch: Any) -> dict[str, Any]:
        rollouts = self.__roll_out(*self.__held_out(batch))
        self.collect(**rollouts.measures())
        split = "_".join(filter(None, ["eval", self.state.eval_set]))
        self.__write_answers(self.global_step, split, rollouts)
        return {}

    def compute_metrics(self, collected: dict[str, Any]) -> dict[str, Any]:
        return summary(collected)

    def predict_step(self, batch: Any) -> list[list[Any]]:
        """For each prompt its answers, as reward functions would get them."""
        return [[a.content for a in group] for group in self.__answers(*self.__held_out(batch))]

    def __held_out(self, batch: Mapping[str, Sequence[Prompt]]) -> tuple[list[Prompt], int]:
        """The prompts and their number of answers. Each evaluation has the same random numbers."""
        seed, config = self.run_seed, self.config
        prompts = [dataclasses.replace(p, seed=derive_seed(seed, p.ids)) for p in batch["prompts"]]
        return prompts, config.num_generations_eval or config.num_generations

    # The file of answers

    def __is_logged(self) -> bool:
        """Whether the coming answers are an epoch's first, or serve an update that is logged."""
        every, done = self.config.log_every, self.global_step
        if done == self.state.epoch_start_step:
            return True
        return isinstance(every, int) and -(done + 1) % every < self.config.num_iterations

    def __write_answers(self, step: int, split: str, rollouts: Rollouts) -> None:
        if self.config.log_completions and self.rank == 0:
            self.__file.add(step, split, rollouts.first_group())

    @functools.cached_property
    def __file(self) -> SampleFile:
        return SampleFile(self.run_folder / "completions.jsonl")


def _cut_to(answer: Completion, room: int) -> Completion:
    if len(answer.ids) <= room:
        return answer
    return Completion(answer.ids[:room], is_cut=True, entropies=answer.entropies[:room])
