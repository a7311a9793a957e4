"""Chats, however they are spelt, as the turns and tools that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ....core.errors import suggest
from ..cells import DataError, as_json, as_plain, as_text, column_name, is_blank, is_missing
from ..other_columns import MEDIA

Turn = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "human": "user",
}
_SHAPE = 'a chat is a list such as [{"role": "user", "content": "Hi"}, ...]'
_LEARN_FLAGS = (
    *("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "learn"),
    *("train", "training", "trainable", "train_on_turn"),
)
_SKIP_FLAGS = ("masked", "ignore", "skip")
# Whether `mask: true` hides a turn or marks it differs from one library to the next.
_UNCLEAR_FLAG = re.compile(r"(^|_)(train|loss|mask|learn|weight|label|ignore|skip)")


def as_turns(value: Any, where: str) -> list[Turn]:
    """Turns in transformers' own form, from that, OpenAI's or ShareGPT's."""
    if is_blank(value):
        return []
    turns = as_json(value, f"{where}: {_SHAPE}")
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise DataError(f"{where}: {_SHAPE}.")
    return [_turn(turn, f"{where}: message {number}") for number, turn in enumerate(turns, 1)]


def _turn(given: Mapping[str, Any], where: str) -> Turn:
    if len(given) == 2 and given.get("role") in _ROLES and type(given.get("content")) is str:
        return {"role": given["role"], "content": as_text(given["content"], "content", where)}
    filled = {key: item for key, item in given.items() if not is_missing(item)}
    turn = {column_name(str(key)): as_plain(item) for key, item in filled.items()}
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in turn and ours not in turn:
            turn[ours] = turn.pop(theirs)
    role = column_name(str(turn.get("role", "")))
    if role == "function_call":  # ShareGPT has the call in place of the text
        turn["function_call"] = turn.pop("content", None)
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if not role or not ("content" in turn or calls):
        raise DataError(f"{where} lacks its role or content: {_SHAPE}.")
    role = _OTHER_ROLES.get(role, role)
    if role not in _ROLES:
        raise DataError(f"{where} has the role {role!r}. {suggest(role, _ROLES)}")
    if media := [key for key in turn if MEDIA.fullmatch(key) and not is_blank(turn[key])]:
        raise DataError(f"{where} has `{media[0]}`. Remove images and other media.")
    if _is_flagged_out(turn, role, where):
        turn["weight"] = 0
    turn |= {"role": role, "content": _content(turn.get("content"), role, where)}
    if calls:
        calls = as_json(calls, f"{where}: tool calls are a list of objects")
        listed = calls if isinstance(calls, list) else [calls]
        turn["tool_calls"] = [_call(call, where) for call in listed]
    return turn


def _is_flagged_out(turn: Turn, role: str, where: str) -> bool:
    """Whether a flag says that the turn is not to be learnt."""
    verdicts = set()
    for key in filter(_UNCLEAR_FLAG.search, turn):
        if key not in (*_LEARN_FLAGS, *_SKIP_FLAGS):
            raise DataError(
                f"{where} has `{key}`, whose meaning is unclear. Remove it, and give an answer "
                "that is not to be learnt `weight: 0`."
            )
        try:
            is_learnt = as_flag(turn[key]) == (key in _LEARN_FLAGS)
        except ValueError:
            raise DataError(f"{where} has the {key} {turn[key]!r}. Use 0 or 1.") from None
        # Many data sets give every turn the weight 1, and mean the usual thing by it.
        if is_learnt and role != "assistant" and key != "weight":
            raise DataError(
                f"{where} is to be learnt by its `{key}`, but only the assistant's turns are. "
                "Remove the flag, or give the chat as `text`."
            )
        verdicts.add(is_learnt)
    if len(verdicts) > 1:
        raise DataError(f"{where} has flags that contradict each other. Keep `weight` alone.")
    return False in verdicts


def as_flag(value: Any) -> bool:
    spelling = str(value).strip().lower().removesuffix(".0")
    if spelling not in ("true", "1", "false", "0"):
        raise ValueError(value)
    return spelling in ("true", "1")


def _content(value: Any, role: str, where: str) -> str:
    if isinstance(value, list) and all(map(_is_text_part, value)) and (value or role != "tool"):
        value = "".join(part["text"] for part in value)
    elif role == "tool" and isinstance(value, list | dict | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    elif isinstance(value, list | dict):
        raise DataError(
            f'{where} must be text or parts such as {{"type": "text", "text": "Hi"}}, not '
            f"{value!r:.60}. Remove images and other media."
        )
    return as_text(value, "content", where)


def _is_text_part(part: Any) -> bool:
    kinds = ("text", "input_text", "output_text")
    return isinstance(part, dict) and part.get("type") in kinds and type(part.get("text")) is str


def _call(given: Any, where: str) -> dict[str, Any]:
    call = _as_function(given, f"{where}: a tool call")
    function = call["function"]
    arguments = function.get("arguments", function.get("parameters"))
    shape = f"{where}: the arguments of {function['name']} must be an object"
    arguments = {} if is_blank(arguments) else as_json(arguments, shape)
    if not isinstance(arguments, dict):
        raise DataError(f"{shape}, not {arguments!r:.60}.")
    return call | {"function": function | {"arguments": arguments}}


def _as_function(item: Any, what: str) -> dict[str, Any]:
    if isinstance(item, dict) and "function" not in item:
        outer = {key: item[key] for key in ("type", "id") if key in item}
        item = outer | {"function": {key: item[key] for key in item if key not in outer}}
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise DataError(f'{what} looks like {{"function": {{"name": ...}}}}, not {item!r:.60}.')
    return dict(item) if "type" in item else {"type": "function", **item}


def template_options(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """What a row passes to the chat template beside its turns."""
    options, tools = row.get("chat_template_kwargs"), row.get("tools")
    options = {} if is_blank(options) else options
    options = as_json(options, f"{where}: `chat_template_kwargs` must be an object")
    tools = [] if is_blank(tools) else as_json(tools, f"{where}: `tools` must be a list")
    if not isinstance(options, dict) or not isinstance(tools, list):
        raise DataError(f"{where}: `tools` must be a list, and `chat_template_kwargs` an object.")
    if tools:
        tools = [as_json(tool, f"{where}: a tool must be an object") for tool in tools]
        return options | {"tools": tools}
    return options


def turns_in_cell(cell: str, where: str) -> Any:
    """A table has no lists, so it holds turns as JSON. Any other cell stays the text that it is."""
    if not re.match(r"\s*\[\s*\{", cell):
        return cell
    try:
        items = json.loads(cell)
    except (ValueError, RecursionError):
        if re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", cell):
            raise DataError(f"{where}: {_SHAPE}, written as JSON, not {cell!r:.60}.") from None
        return cell
    keys = set(map(column_name, items[0]))
    is_turn = keys & {"role", "from"} and keys & {"content", "value", "tool_calls"}
    return items if is_turn else cell
