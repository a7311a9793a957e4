"""Writes the reference pages from the source's docstrings. `--check` only says if they are stale.

The pages are committed as plain Markdown, so that they can be read in the repository too.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path

import griffe
import pydantic

import callback_trainer
import callback_trainer.lm
from callback_trainer.cli.main import build_parser
from callback_trainer.config.registry import BUILT_IN_CALLBACKS
from callback_trainer.diagnostics.options import CheckerOptions

HERE = Path(__file__).parent
PACKAGE = griffe.load("callback_trainer", search_paths=[HERE.parents[1]])
TRAINERS = ["Trainer", "CausalLMTrainer", "DPOTrainer", "RewardTrainer", "GRPOTrainer"]
TRAINERS += ["KTOTrainer", "DistillTrainer"]
BASES = ["LMTrainer", "PairTrainer", "ReferenceTrainer", "RolloutTrainer", "StudentTrainer"]
BASES += ["VisionTrainer"]
OF_A_RUN = ["TrainerState", "Control", "Ending"]
CONFIGS = [
    "TrainerConfig",
    "LMConfig",
    "CausalLMConfig",
    "DPOConfig",
    "RewardConfig",
    "RolloutConfig",
    "GRPOConfig",
    "KTOConfig",
    "StudentConfig",
    "DistillConfig",
    "HooksConfig",
]
# Parts and callbacks have these for the trainer to call, not for users.
INTERNAL_METHODS = ("note_", "count_", "forget_", "new_state", "state_for")
undescribed = []


def source_of(value):
    return PACKAGE[f"{value.__module__.removeprefix('callback_trainer.')}.{value.__name__}"]


def public(name):
    """The source and the value of a name that the package or its toolkit exports."""
    if name in callback_trainer.__all__:
        member, value = PACKAGE[name], getattr(callback_trainer, name)
    else:
        member, value = PACKAGE[f"lm.{name}"], getattr(callback_trainer.lm, name)
    return member.final_target if member.is_alias else member, value


def text_of(member):
    if member.docstring is None:
        undescribed.append(member.path)
        return ""
    return member.docstring.value


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def call_of(function, name=None):
    """The signature without annotations, which is how callbacks and overrides are written."""
    parts = []
    for parameter in function.parameters:
        kind = parameter.kind
        stars = {kind.var_positional: "*", kind.var_keyword: "**"}.get(kind, "")
        if kind is kind.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "" if parameter.default is None or stars else f"={parameter.default}"
        if parameter.name != "self":
            parts.append(f"{stars}{parameter.name}{default}")
    return f"`{name or function.name}({', '.join(parts)})`"


def is_stage(member):
    return member.is_function and any("callback_wrapper" in str(d.value) for d in member.decorators)


def is_attribute(member):
    return member.is_attribute


def members_of(cls):
    """What the class itself declares for users, without its overrides and constructor's fields."""
    inherited = {name for base in cls.mro() for name in base.members}
    internal = () if cls.name in (*BASES, "PerTrainer") else INTERNAL_METHODS
    for name, member in cls.members.items():
        if name.startswith(("_", *internal)) or name.endswith("_callback"):
            continue
        is_new_code = name not in inherited and (member.is_function or "property" in member.labels)
        if not member.is_alias and (member.docstring is not None or is_new_code):
            yield member


def member_tables(cls, skip=()):
    members = [member for member in members_of(cls) if member.name not in skip]
    stages = [member for member in members if is_stage(member)]
    attributes = [member for member in members if is_attribute(member)]
    methods = [member for member in members if member not in stages + attributes]
    if stages:
        yield table(["stage", "what it does"], [[call_of(m), text_of(m)] for m in stages])
    if methods:
        yield table(["method", "what it does"], [[call_of(m), text_of(m)] for m in methods])
    if attributes:
        yield table(["attribute", "meaning"], [[f"`{m.name}`", text_of(m)] for m in attributes])


def fields_table(value, word):
    """The fields of a pydantic model or dataclass, without those that it only inherits."""
    declared, rows = source_of(value).members, []
    for name, field in value.__pydantic_fields__.items():
        if name in declared:
            default = field.get_default(call_default_factory=True)
            if field.is_required():
                shown = "required"
            elif isinstance(default, pydantic.BaseModel):
                shown = ""
            else:
                shown = f"`{json.dumps(default, default=str)}`"
            rows.append([f"`{name}`", shown, text_of(declared[name])])
    return table([word, "default", "meaning"], rows)


def section(name):
    member, value = public(name)
    is_made_by_users = member.is_class and name not in OF_A_RUN
    has_constructor = is_made_by_users and "__init__" in member.members
    yield f"## {name}"
    if member.is_function:
        yield call_of(member)
    elif has_constructor and not dataclasses.is_dataclass(value):
        yield call_of(member["__init__"], name)
    yield text_of(member)
    fields = getattr(value, "__pydantic_fields__", {})
    if fields and any(field in source_of(value).members for field in fields):
        yield fields_table(value, "key" if name in CONFIGS else "argument")
    if name == "PrecisionChecker":
        yield fields_table(CheckerOptions, "option")
    if member.is_class:
        yield from member_tables(member, skip=fields)
        if "__call__" in member.members and name not in TRAINERS:
            yield f"It is called as {call_of(member['__call__'], 'hook')}."


def page(title, introduction, names):
    return [f"# {title}", introduction, *(part for name in names for part in section(name))]


def commands():
    os.environ["COLUMNS"] = "100"
    (subparsers,) = build_parser()._subparsers._group_actions
    yield "# Commands"
    yield (
        "`callback-trainer` is also `python -m callback_trainer`. A mistake gets a short message "
        "and exit code 2, and a run that diverges gets 1. "
        "[Config and recipes](../config.md) explains `RECIPE` and `key=value`."
    )
    for name, parser in subparsers.choices.items():
        actions = [action for action in parser._actions if action.dest != "help"]
        rows = [
            [f"`{' '.join([*a.option_strings, a.metavar or ''])}`".replace(" `", "`"), help_of(a)]
            for a in actions
        ]
        yield from [f"## {name}", parser.description, table(["argument", "meaning"], rows)]


def help_of(action):
    if not action.help:
        undescribed.append(f"the argument {action.dest}")
    return (action.help or "") % {"default": action.default}


def pages():
    placed = {*TRAINERS, *BASES, *OF_A_RUN, *CONFIGS, *BUILT_IN_CALLBACKS}
    return {
        "trainer.md": page(
            "Trainers and their stages",
            "Every stage has a `pre-`, an `around-` and a `post-` event, and its parameters are "
            "the names that [callbacks](../callbacks.md) can ask for. [The loop](../loop.md) shows "
            "their order. The language tasks also have all of [their toolkit](lm.md).",
            [*TRAINERS, *OF_A_RUN],
        ),
        "config.md": page(
            "Config keys",
            "The keys of a [config or recipe](../config.md), with defaults as a recipe spells "
            "them. Each trainer's config also has the keys of the one that it builds on.",
            CONFIGS,
        ),
        "callbacks.md": page(
            "Built-in callbacks",
            "Each imports from `callback_trainer` and has the same name in a recipe. "
            "[Using them](../built-in-callbacks.md) has what they share.",
            list(BUILT_IN_CALLBACKS),
        ),
        "lm.md": page(
            "The toolkit for language tasks",
            "These import from `callback_trainer.lm`, as does [`LMConfig`](config.md#lmconfig). "
            "[Writing a task](../writing-a-task.md) shows them at work.",
            [*BASES, *sorted(set(callback_trainer.lm.__all__) - placed)],
        ),
        "api.md": page(
            "Other public names",
            "All of these import from `callback_trainer`. Modules below that may move.",
            sorted(set(callback_trainer.__all__) - placed, key=str.lower),
        ),
        "commands.md": list(commands()),
    }


def main(check):
    note = "<!-- Made from the docstrings. Edit those, then run `make reference`. -->"
    texts = {HERE / name: "\n\n".join([note, *parts]) + "\n" for name, parts in pages().items()}
    if undescribed:
        sys.exit(f"These need a docstring: {', '.join(undescribed)}")
    for path, text in texts.items():
        if not check:
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path} is out of date. Run `make reference`.")


if __name__ == "__main__":
    main(check="--check" in sys.argv)
