"""The parts of a chat that a template may leave out without a word."""

from collections.abc import Collection, Sequence

from ..cells import DataError, is_blank
from .spans import WrittenChat
from .template import Template, mark
from .turns import Turn

PARTS = {
    "system": "the system message",
    "tools": "the row's `tools`",
    "reasoning": "the reasoning of the last answer",
    "earlier_reasoning": "the reasoning of an earlier answer",
}
"""The values of the key `template_may_omit`, and what each stands for."""
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def refuse_omissions(
    template: Template,
    turns: Sequence[Turn],
    chat: WrittenChat,
    allowed: Collection[str],
    where: str,
) -> None:
    omitted = _omitted(template, turns, chat)
    if "reasoning" in allowed:
        omitted.discard("earlier_reasoning")
    if refused := [part for part in PARTS if part in omitted and part not in allowed]:
        parts = " and ".join(PARTS[part] for part in refused)
        raise DataError(
            f"{where}: the chat template leaves out {parts}. Set `chat_template` to one that does "
            "not, or, if this is wanted, set "
            f"`template_may_omit: [{', '.join([*allowed, *refused])}]`."
        )


def _omitted(template: Template, turns: Sequence[Turn], chat: WrittenChat) -> set[str]:
    omitted = {"tools"} if template.leaves_out_tools(turns, chat.text) else set()
    if any(turns[index]["role"] != "assistant" for index in chat.dropped):
        omitted.add("system")
    # An answer that is only shown loses its thoughts just as it does when the model is used.
    marked = {index: _with_marked_reasoning(turns[index], index) for index in chat.spans}
    thinkers = [index for index in marked if marked[index] != turns[index]]
    text = template.render([marked.get(i, t) for i, t in enumerate(turns)]) if thinkers else ""
    for index in chat.spans:
        if index in chat.dropped or (index in thinkers and mark(index) not in text):
            omitted.add("reasoning" if index == max(chat.spans) else "earlier_reasoning")
    return omitted


def _with_marked_reasoning(turn: Turn, index: int) -> Turn:
    keys = [key for key in _REASONING_KEYS if not is_blank(turn.get(key))]
    marked = {key: f"{turn[key]}{mark(index)}" for key in keys}
    thoughts, tag, answer = turn["content"].partition("</think>")
    if tag and not is_blank(thoughts.replace("<think>", "")):
        marked["content"] = thoughts + mark(index) + tag + answer
    return turn | marked
