"""A run that goes on makes its examples as it did before, and holds out no row that it learnt."""

from pathlib import Path
from typing import Any

from ...checkpoint.errors import CheckpointError
from ...checkpoint.stored import stored_checkpoint, stored_settings
from ...config.errors import ConfigError
from ..config import LMConfig
from .chat.omissions import PARTS
from .formats import Forms
from .tokenizer import model_length

_LENGTH_OF_FORMATS_1_AND_2 = 1024


def settle_from_stored_run(config: LMConfig, run: Path, forms: Forms) -> None:
    """Set the data's keys that are unset to what the run had, so that checkpoints record them."""
    stored = _data_settings(config, run, config.resume)
    if config.packing or all("chosen" in form for form in forms):  # neither ever joins texts
        stored.pop("join_texts", None)
    for key, value in stored.items():
        if getattr(config, key) is None and value is not None:
            setattr(config, key, value)
    if config.eval_share and config.eval_split is None:
        config.eval_split = "content"
    if config.eval_share and "train_data" in config.allow_changes:
        _allow_other_held_out_rows(config)


def _allow_other_held_out_rows(config: LMConfig) -> None:
    """They are a share of the training rows, and so change with those."""
    if config.eval_split != "content":
        raise ConfigError(
            f"`eval_split: {config.eval_split}` holds rows out by position, so with changed data "
            "it would hold out trained rows. Set `eval_share: 0` and name an eval_file, or start "
            "afresh in another output_dir."
        )
    if "eval_data" not in config.allow_changes:
        config.allow_changes = [*config.allow_changes, "eval_data"]


def _data_settings(config: LMConfig, run: Path, resume: Any) -> dict[str, Any]:
    checkpoint = stored_checkpoint(run, resume)
    stored = {} if checkpoint is None else stored_settings(checkpoint)
    if "train_file" not in stored:
        return {}
    if "join_texts" not in stored:  # formats 1 and 2 lack these keys, and acted as follows
        stored = {"eval_split": "even"} | stored
        stored["join_texts"] = stored.get("packing") is not True
        stored["template_may_omit"] = list(PARTS)
        default = min(model_length(config), _LENGTH_OF_FORMATS_1_AND_2)
        stored["max_length"] = stored["max_length"] or default
    if not stored["eval_share"]:
        stored["eval_split"] = None
    keys = ("eval_share", "eval_split", "max_length", "join_texts", "template_may_omit")
    return {key: stored[key] for key in keys}


class StoredData:
    """Refuses a checkpoint that does not fit the datasets, and removes tokens that are stale."""

    def pre_load_callback(self, trainer: Any, path: Path) -> None:
        config = trainer.config
        stored = _data_settings(config, trainer.run_folder, path)
        if stored and config.eval_share:
            _check_held_out(config, stored, path)
        # The datasets are made before a checkpoint is fetched from a mirror or named to `load`.
        unset = [key for key in ("max_length", "join_texts") if getattr(config, key) is None]
        dataset = getattr(trainer.train_dataloader, "dataset", None)
        if missed := [key for key in unset if stored.get(key) and _acts(key, stored, dataset)]:
            settings = " and ".join(f"`{key}: {str(stored[key]).lower()}`" for key in missed)
            raise CheckpointError(f"{path} made other sequences of the rows. Set {settings}.")

    def post_train_callback(self, trainer: Any) -> None:
        if trainer.control.is_trial:  # the store is the real run's, which a trial leaves alone
            return
        store = trainer.token_store
        store.remove_all_but(set().union(*trainer.gather(store.in_use)))


def _acts(key: str, stored: dict[str, Any], dataset: Any) -> bool:
    """Whether the stored value of `key` would have given other sequences."""
    counts = getattr(dataset, "counts", {})
    if key == "join_texts":
        return bool(counts.get("texts"))
    return bool(counts.get("longest", 0) > stored["max_length"])


def _check_held_out(config: LMConfig, stored: dict[str, Any], path: Path) -> None:
    share, method = stored["eval_share"], stored["eval_split"]
    # By content, a smaller share holds out some of the same rows, and no others.
    is_within = config.eval_share == share or (method == "content" and config.eval_share < share)
    if is_within and config.eval_split == method:
        return
    remedy = f"eval_split: {method}" if is_within else f"eval_share: {share:g}"
    raise CheckpointError(
        f"{path} has trained on rows that this run would hold out. Set `{remedy}`, or evaluate on "
        "new rows with eval_file, or start afresh in another output_dir."
    )
