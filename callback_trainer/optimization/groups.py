"""Parameter groups: which parameters get a learning rate or a weight decay of their own."""

import collections
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..checkpoint.names import plain_name
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..core.errors import first_few

HYPERPARAMETERS = {"learning_rate": "lr", "weight_decay": "weight_decay"}
"""torch's names for the config's keys."""
PATTERNS = "patterns"
"""The key under which an optimizer's group says which of the config's patterns it follows."""
_DEFAULT, _EXEMPT = -2, -1  # in place of the index of an entry in `parameter_groups`


class Grouping:
    """For each parameter, the entries of `parameter_groups` that give its rate and its decay."""

    def __init__(self, model: nn.Module, config: TrainerConfig) -> None:
        self._entries = config.parameter_groups
        names = collections.defaultdict(list)  # a tied weight has several
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(plain_name(name))
        exempt = biases_and_norms(model) if config.no_decay else set()
        self._sources = {
            key: (
                self._first_match(own, "learning_rate"),
                _EXEMPT if key in exempt else self._first_match(own, "weight_decay"),
            )
            for key, own in names.items()
        }
        self._refuse_unused([name for own in names.values() for name in own])

    def _first_match(self, names: list[str], key: str) -> int:
        for index, entry in enumerate(self._entries):
            if getattr(entry, key) is not None and any(fnmatchcase(n, entry.match) for n in names):
                return index
        return _DEFAULT

    def _refuse_unused(self, names: list[str]) -> None:
        for index, entry in enumerate(self._entries):
            if not any(fnmatchcase(name, entry.match) for name in names):
                similar = [name for name in names if entry.match.strip("*.") in name]
                raise ConfigError(
                    f"parameter_groups: {entry.match!r} matches no parameter. It must match a "
                    f"whole name, with * for any text. Names are {first_few(similar or names)}."
                )
            for place, key in enumerate(HYPERPARAMETERS):
                is_used = any(sources[place] == index for sources in self._sources.values())
                if getattr(entry, key) is not None and not is_used:
                    raise ConfigError(
                        f"parameter_groups: the {key} for {entry.match!r} has no effect, since an "
                        "earlier entry or no_decay sets it for all that this matches. Put the "
                        "narrower pattern first, or remove one."
                    )

    def groups_of(self, parameters: Sequence[nn.Parameter]) -> list[dict[str, Any]]:
        """For an optimizer's constructor. Those with the config's own rate come first."""
        members = collections.defaultdict(list)
        for parameter in parameters:
            members[self._sources[id(parameter)]].append(parameter)
        return [{"params": members[key], **self._settings(*key)} for key in sorted(members)]

    def _settings(self, rate: int, decay: int) -> dict[str, Any]:
        entries = self._entries
        settings: dict[str, Any] = {}
        if rate != _DEFAULT:
            settings["lr"] = entries[rate].learning_rate
        if decay != _DEFAULT:
            settings["weight_decay"] = 0.0 if decay == _EXEMPT else entries[decay].weight_decay
        if entries:
            settings[PATTERNS] = ", ".join(
                entries[i].match for i in sorted({rate, decay}) if i >= 0
            )
        return settings


def biases_and_norms(model: nn.Module) -> set[int]:
    return {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() < 2 or name == "bias" or type(module).__name__.endswith("Norm")
    }


def regrouped(state: Mapping[str, Any], names: list[list[str]]) -> Mapping[str, Any]:
    """A saved optimizer and the config's schedule, for the groups that other patterns now make.

    Each group goes on from the saved one that held its first parameter.
    """
    saved_in = {name: index for index, group in enumerate(state["names"]) for name in group}
    has_grown = len(state["names"]) != len(state["built_with"])
    if has_grown or saved_in.keys() != {name for group in names for name in group}:
        return state

    def rearranged(by_group: Sequence[Any]) -> list[Any]:
        return [by_group[saved_in[group[0]]] for group in names]

    return {
        **state,
        "names": names,
        "groups": rearranged(state["groups"]),
        "built_with": rearranged(state["built_with"]),
        "groups_before_epoch": len(names),
        "scheduler": state["scheduler"] | {"base_lrs": rearranged(state["scheduler"]["base_lrs"])},
    }
