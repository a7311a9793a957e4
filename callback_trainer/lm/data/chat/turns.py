"""Chats, however they are spelt, as the turns and tools that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from ....core.errors import suggest
from ..cells import DataError, as_json, as_text, column_name, is_blank

Turn = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "human": "user",
}
_SHAPE = 'a chat is a list such as [{"role": "user", "content": "Hi"}, ...]'


def as_turns(value: Any, where: str) -> list[Turn]:
    """Turns in transformers' own form, from that, OpenAI's or ShareGPT's."""
    if is_blank(value):
        return []
    turns = as_json(value, f"{where}: {_SHAPE}")
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise DataError(f"{where}: {_SHAPE}.")
    return [_turn(turn, f"{where}: message {number}") for number, turn in enumerate(turns, 1)]


def _turn(given: Mapping[str, Any], where: str) -> Turn:
    turn = {column_name(key): item for key, item in given.items() if item is not None}
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in turn and ours not in turn:
            turn[ours] = turn.pop(theirs)
    role = column_name(turn.get("role", ""))
    if role == "function_call":  # ShareGPT has the call in place of the text
        turn["function_call"] = turn.pop("content", None)
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if not role or not ("content" in turn or calls):
        raise DataError(f"{where} lacks its role or content: {_SHAPE}.")
    role = _OTHER_ROLES.get(role, role)
    if role not in _ROLES:
        raise DataError(f"{where} has the role {role!r}. {suggest(role, _ROLES)}")
    if turn.get("weight", 1) not in (0, 1):
        raise DataError(f"{where} has the weight {turn['weight']!r}. Use 0 or 1.")
    turn |= {"role": role, "content": _content(turn.get("content"), role, where)}
    if calls:
        calls = as_json(calls, f"{where}: tool calls are a list of objects")
        listed = calls if isinstance(calls, list) else [calls]
        turn["tool_calls"] = [_call(call, where) for call in listed]
    return turn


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
