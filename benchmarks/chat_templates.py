"""Whether the right tokens are learnt, in each chat template that `trl` ships, beside TRL.

Every text in these chats is a word of its own, so the judge can tell who said it without our
method. Where TRL's copy of a template marks the answers, their ends must agree with its marks too.
"""

import collections
import contextlib
import itertools
import json
import re
from pathlib import Path

import tokenizers
import transformers
import trl
from trl.chat_template_utils import get_training_chat_template

from callback_trainer import ConfigError
from callback_trainer.lm.data.chat.omissions import PARTS
from callback_trainer.lm.data.tokenize import RowEncoder

END = "</s>"
# The templates come without their tokenizers, so whatever looks like a control token is one.
CONTROL = re.compile(r"<[^<>\s'\"{}+~]{1,40}>|\[/?[A-Z_]{3,}\]")
TOOL = {
    "type": "function",
    "function": {
        "name": "weigh",
        "description": "GivenTool",
        "parameters": {
            "type": "object",
            "properties": {"what": {"type": "string", "description": "A thing."}},
            "required": ["what"],
        },
    },
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*words, content=""):
    made = [
        {"type": "function", "id": f"call0000{n}", "function": function}
        for n, function in enumerate({"name": "weigh", "arguments": {"what": w}} for w in words)
    ]
    return say("assistant", content, tool_calls=made)


def result(word, number=0):
    return say("tool", word, name="weigh", tool_call_id=f"call0000{number}")


ASK, AGAIN = say("user", "GivenA"), say("user", "GivenB")
ONE, TWO = say("assistant", "SaidA"), say("assistant", "SaidB")
CHATS = {
    "one answer": [ASK, ONE],
    "system message": [say("system", "GivenS"), ASK, ONE],
    "two answers": [ASK, ONE, AGAIN, TWO],
    "ends with a question": [ASK, ONE, AGAIN],
    "spaces around": [say("user", " GivenA\n"), say("assistant", "\nSaidA "), AGAIN, TWO],
    "weight 0": [ASK, say("assistant", "GivenW", weight=0), AGAIN, TWO],
    "reasoning": [ASK, ONE | {"reasoning_content": "MayA"}, AGAIN, TWO | {"thinking": "MayB"}],
    "think tags": [
        *(ASK, say("assistant", "<think>\nMayA\n</think>\n\nSaidA")),
        *(AGAIN, say("assistant", "<think>\nMayB\n</think>\n\nSaidB")),
    ],
    "ends with a call": [ASK, calls("SaidC")],
    "call and answer": [ASK, calls("SaidC"), result("GivenR"), ONE],
    "two calls": [ASK, calls("SaidC", "SaidD"), result("GivenR"), result("GivenQ", 1), ONE],
    "words and a call": [ASK, calls("SaidC", content="MayC"), result("GivenR"), ONE, AGAIN, TWO],
}


def tokenizer_for(template):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", END, *CONTROL.findall(template)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=END, chat_template=template
    )


def spellings(chat):
    """The chat as it is, then in the other forms that some templates insist on."""
    yield chat
    as_text = re.sub(r'\{"what": "\w+"\}', lambda found: json.dumps(found[0]), json.dumps(chat))
    for turns in (chat, json.loads(as_text)):
        yield turns
        yield [turn | {"content": turn["content"] or None} for turn in turns]
    yield [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]


def written(tokenizer, chat, tools):
    """The first spelling in which the template shows all that was said, with its text."""
    needed = set(re.findall(r"Said\w|Given[ABRQW]", str(chat)))
    for turns in spellings(chat):
        with contextlib.suppress(Exception):
            text = tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)
            if all(word in text for word in needed):
                return turns, text
    return None, None


def ours(tokenizer, chat, tools):
    with contextlib.suppress(ConfigError):
        encoder = RowEncoder(tokenizer, (), may_omit=PARTS)
        (example,) = encoder.encode([{"messages": chat, "tools": tools}]).examples
        return example.input_ids, [label != -100 for label in example.labels]


def theirs(tokenizer, chat, tools):
    """As `SFTTrainer` does with `assistant_only_loss`."""
    with contextlib.suppress(Exception):
        template = get_training_chat_template(tokenizer, require_prefix_preservation=False)
        found = tokenizer.apply_chat_template(
            chat, tools=tools, chat_template=template, return_assistant_tokens_mask=True
        )
        return found["input_ids"], list(map(bool, found["assistant_masks"]))


def stretches(tokenizer, ids, learnt):
    groups = itertools.groupby(zip(ids, learnt, strict=True), lambda pair: pair[1])
    return [(counts, tokenizer.decode([token for token, _ in group])) for counts, group in groups]


def fault(tokenizer, chat, tools, found):
    """What is wrong with the labels, if anything."""
    parts = stretches(tokenizer, *found)
    answers = [text for counts, text in parts if counts]
    learnt, unlearnt = "\0".join(answers), "\0".join(text for counts, text in parts if not counts)
    if "Given" in learnt:
        return "learns what it was given"
    if re.search("Said|May", unlearnt) or set(re.findall(r"Said\w", str(chat))) - set(
        re.findall(r"Said\w", learnt)
    ):
        return "does not learn all that it said"
    if not all(answer.rstrip().endswith(tuple(tokenizer.get_added_vocab())) for answer in answers):
        return "does not learn to stop"
    first = next(n for n, turn in enumerate(chat) if turn["role"] == "assistant")
    prompt = tokenizer.apply_chat_template(
        chat[:first], tools=tools, tokenize=False, add_generation_prompt=True
    )
    # A prompt may open a thought that the answer lacks; all before that is not to be learnt.
    header = re.sub(r"(</?think>|<\|channel>thought|<channel\|>|\s)*$", "", prompt)
    after_question = header.rpartition("GivenA")[2]
    if chat[first].get("weight", 1) and "GivenA" + after_question not in parts[0][1]:
        return "learns its own header"
    return None


def stops(tokenizer, found):
    """How each stretch of learnt tokens ends. The end of the whole chat may be learnt or not."""
    answers = [text.rstrip() for counts, text in stretches(tokenizer, *found) if counts]
    return [re.sub(rf"(?<=>)\s*{END}$", "", answer)[-6:] for answer in answers]


def judge(tokenizer, chat, tools):
    """For each side, `right`, `refused` or a fault."""
    spelt, text = written(tokenizer, chat, tools)
    found = {"ours": ours(tokenizer, chat, tools), "TRL": theirs(tokenizer, spelt or chat, tools)}
    if text is None:
        return {side: "accepts" if made else "refused" for side, made in found.items()}, False
    verdicts = {
        side: (fault(tokenizer, spelt, tools, made) or "right") if made else "refused"
        for side, made in found.items()
    }
    if verdicts["ours"] == "right":
        whole = tokenizer.decode(found["ours"][0])
        same_text = verdicts["TRL"] == "right" and tokenizer.decode(found["TRL"][0]) == whole
        if whole not in (text, text.rstrip() + END):
            verdicts["ours"] = "changes the text"
        elif same_text and stops(tokenizer, found["ours"]) != stops(tokenizer, found["TRL"]):
            verdicts["ours"] = "stops elsewhere than the template's marks"
    if verdicts["TRL"] == "right" and not tokenizer.decode(found["TRL"][0]).startswith(text):
        verdicts["TRL"] = "right, in a text of its own"
    return verdicts, True


def cases():
    for file in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja")):
        if not file.stem.endswith("_training"):
            tokenizer = tokenizer_for(file.read_text(encoding="utf-8"))
            for kind, chat in CHATS.items():
                tools = [TOOL] if "tool_calls" in str(chat) else None
                yield file.stem, kind, tokenizer, chat, tools


def run(options):
    transformers.logging.set_verbosity_error()
    counts, missed = collections.defaultdict(collections.Counter), []
    for name, kind, tokenizer, chat, tools in cases():
        verdicts, is_possible = judge(tokenizer, chat, tools)
        for side, verdict in verdicts.items():
            counts[is_possible, side][verdict] += 1
        if verdicts["ours"] != ("right" if is_possible else "refused"):
            missed.append(f"{name}, {kind}: {verdicts['ours']}")
    titles = {True: "Chats that the template can write", False: "Chats of which it loses a part"}
    for is_possible, title in titles.items():
        print(f"\n{title}: {counts[is_possible, 'ours'].total()}")
        for side in ("ours", "TRL"):
            found = counts[is_possible, side].most_common()
            print(f"  {side:<6}{'; '.join(f'{count} {verdict}' for verdict, count in found)}")
    print("\nOur misses:", *missed or ["none"], sep="\n  ")
