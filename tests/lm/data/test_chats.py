"""Which tokens of a chat, a prompt or a text are learnt. The templates here are made up."""

import contextlib
import itertools
import json
import random

import pytest
import tokenizers
import transformers
from tiny_lm import END, causal_lm, make_tokenizer

from callback_trainer import ConfigError
from callback_trainer.lm.data.tokenize import RowEncoder

MARKERS = ("<go>", "<over>", "<shut>", "<think>", "</think>", "<me>", "<you>", "<it>")
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"


def template(body="{{ m.content }}", close="<over>", calls=CALLS, top="", prompt="", end=""):
    turn = "<go>{{ m.role[0] }}:" + body + calls + close
    ask = "{% if add_generation_prompt %}<go>a:" + prompt + "{% else %}" + end + "{% endif %}"
    return top + "{% for m in messages %}" + turn + "{% endfor %}" + ask


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def talk(*texts):
    return list(map(say, itertools.cycle(("user", "assistant")), texts))


def calling(arguments, content=""):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [say("user", "q"), say("assistant", content, tool_calls=[call]), say("tool", "9")]


def marked(tokenizer, ids, labels):
    groups = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
    pieces = [(learnt, tokenizer.decode([token for token, _ in group])) for learnt, group in groups]
    return "".join(f"[{text}]" if learnt else text for learnt, text in pieces)


def shown(source, row):
    tokenizer = make_tokenizer(source, MARKERS)
    (example,), _ = RowEncoder(tokenizer, (), ["earlier_reasoning"]).encode(
        [row if isinstance(row, dict) else {"messages": row}]
    )
    return marked(tokenizer, *example[:2])


FORGETS = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
OPEN_ENDED = (
    "{% for m in messages %}{{ {'u': '<you>', 'a': '<me>', 't': '<it>'}[m.role[0]] }}"
    "{{ m.content }}" + CALLS + "{% endfor %}{{ '<me>' if add_generation_prompt }}"
)
CASES = {
    "words that repeat": (
        template(),
        talk("a:", "a:", "<over>", "u:"),
        "<go>u:a:<over><go>a:[a:<over>]<go>u:<over><over><go>a:[u:<over>]",
    ),
    "a call and what follows": (
        template(),
        [*calling({"n": 2.5}), say("assistant", "b")],
        '<go>u:q<over><go>a:[{"n": 2.5}<over>]<go>t:9<over><go>a:[b<over>]',
    ),
    "arguments as JSON text": (
        template(),
        calling('{"n":1}', "so"),
        '<go>u:q<over><go>a:[so{"n": 1}<over>]<go>t:9<over>',
    ),
    "a template that wants them as text": (
        template(
            calls="{% for c in m.tool_calls or [] %}{{ '=' + c.function.arguments }}{% endfor %}"
        ),
        calling({"n": 1}),
        '<go>u:q<over><go>a:[={"n": 1}<over>]<go>t:9<over>',
    ),
    "a template that prints them as they come": (
        template(calls=CALLS.replace(" | tojson", "")),
        calling('{"n": true}'),
        '<go>u:q<over><go>a:[{"n": true}<over>]<go>t:9<over>',
    ),
    "a template that wants parts": (
        template("{% for part in m.content %}{{ part.text }}{% endfor %}"),
        talk("q", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]),
        "<go>u:q<over><go>a:[ab<over>]",
    ),
    "weight 0": (
        template(),
        [say("user", "q"), say("assistant", "no", weight=0), *talk("r", "b")],
        "<go>u:q<over><go>a:no<over><go>u:r<over><go>a:[b<over>]",
    ),
    "two answers in a row": (
        template(),
        [*talk("q", "a"), say("assistant", "b")],
        "<go>u:q<over><go>a:[a<over>]<go>a:[b<over>]",
    ),
    "the assistant speaks first": (
        template(),
        [say("assistant", "a"), *talk("q", "")],
        "<go>a:[a<over>]<go>u:q<over><go>a:[<over>]",
    ),
    "earlier thoughts are dropped": (
        template(FORGETS),
        talk("q", "<think>x</think>a", "r", "<think>y</think>b"),
        "<go>u:q<over><go>a:[a<over>]<go>u:r<over><go>a:[<think>y</think>b<over>]",
    ),
    "the prompt opens the thought": (
        template(FORGETS, prompt="<think>"),
        talk("q", "<think>x</think>a", "r", "<think>y</think>b"),
        "<go>u:q<over><go>a:[a<over>]<go>u:r<over><go>a:<think>[y</think>b<over>]",
    ),
    "the system message moves": (
        template(
            "{{ messages[0].content if loop.index == messages | length // 2 * 2 }}"
            "{{ m.content if not loop.first }}"
        ),
        [say("system", "S"), *talk("q", "a", "r", "b")],
        "<go>s:<over><go>u:q<over><go>a:[a<over>]<go>u:Sr<over><go>a:[b<over>]",
    ),
    "the template puts in turns of its own": (
        template(
            close="<over>{{ '<go>s:Go on.<over>' if m.role == 'assistant' and not loop.last }}"
        ),
        [*calling({"x": "<over>"}), *talk("", "a", "r")[1:]],
        '<go>u:q<over><go>a:[{"x": "<over>"}<over>]<go>s:Go on.<over><go>t:9<over>'
        "<go>a:[a<over>]<go>s:Go on.<over><go>u:r<over>",
    ),
    "the first token of the chat closes a turn": (
        template(top="Be kind.<over>").replace("<go>", ""),
        talk("q", "a"),
        "Be kind.<over>u:q<over>a:[a<over>]",
    ),
    "the text is changed": (
        template("{{ m.content | trim | upper }}"),
        talk(" q", "\na "),
        "<go>u:Q<over><go>a:[A<over>]",
    ),
    "two closing tokens": (
        template(close="<shut>" + END + "{{ '\\n' }}"),
        talk("q", "a"),
        f"<go>u:q<shut>{END}\n<go>a:[a<shut>{END}]\n",
    ),
    "the chat has an end of its own": (
        template(end=END),
        talk("q", "a"),
        f"<go>u:q<over><go>a:[a<over>]{END}",
    ),
    "the last answer closes otherwise": (
        template(close="{{ '<shut>' if loop.last and m.role == 'assistant' else '<over>' }}"),
        talk("q", "a", "r", "b"),
        "<go>u:q<over><go>a:[a<over>]<go>u:r<over><go>a:[b<shut>]",
    ),
    "a prompt always follows": (
        template(end="<go>a:"),
        talk("q", "a"),
        "<go>u:q<over><go>a:[a<over>]<go>a:",
    ),
    "the next turn's token stops it": (
        OPEN_ENDED,
        [*calling({}), *talk("", "a", "r", "b")[1:]],
        f"<you>q<me>[{{}}<it>]9<me>[a<you>]r<me>[b{END}]",
    ),
    "tools and options": (
        template(top="{{ mood }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"),
        {
            "messages": talk("q", "a"),
            "tools": json.dumps([{"type": "function", "function": {"name": "f"}}]),
            "chat_template_kwargs": {"mood": "calm "},
        },
        "calm f<go>u:q<over><go>a:[a<over>]",
    ),
    "prompt and completion as turns": (
        template(),
        {"prompt": talk("q", "a", "r"), "completion": [say("assistant", "b")]},
        "<go>u:q<over><go>a:a<over><go>u:r<over><go>a:[b<over>]",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_assistants_tokens_are_learnt_and_no_others(case):
    source, row, expected = CASES[case]
    assert shown(source, row) == expected


@pytest.mark.parametrize(
    ("source", "chat", "message"),
    [
        (template(calls=""), calling({}), "leaves out a tool call of message 2"),
        (template("{{ m.content if m.role != 'tool' }}"), calling({}), "leaves out message 3"),
        (template("{{ m.content[:3] }}"), talk("q", "a"), "depends on the very words"),
        (template("{{ raise_exception('No.') }}"), talk("q", "a"), "refuses this row: No. Set"),
        (
            template("{{ m.content }}{{ loop.length }}"),
            talk("q", "a"),
            "before message 2 changes",
        ),
        (None, talk("q", "a"), "need a chat template"),
    ],
)
def test_a_chat_that_is_in_doubt_is_refused(source, chat, message):
    with pytest.raises(ConfigError, match=f"{message}.*chat_template"):
        shown(source, chat)


NO_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|end|>{% endfor %}"
THOUGHT = "<think>x</think>a"


@pytest.mark.parametrize(
    ("source", "row", "part"),
    [
        (NO_SYSTEM, {"messages": talk("q", "a"), "system": "q"}, "system"),
        (NO_SYSTEM, {"messages": talk("q", "a"), "tools": [{"name": "f"}]}, "tools"),
        (NO_SYSTEM, {"messages": [*talk("q"), say("assistant", "a", thinking="a")]}, "reasoning"),
        (template(FORGETS), {"messages": talk("q", THOUGHT, "r")}, "reasoning"),
        (template(FORGETS), {"messages": talk("q", THOUGHT, "r", THOUGHT)}, "earlier_reasoning"),
    ],
)
def test_what_the_template_leaves_out_is_refused_unless_it_is_wanted(tiny, source, row, part):
    settings = {"chat_template": source, "added_tokens": list(MARKERS)}
    with pytest.raises(ConfigError, match=rf"line 2: .*leaves out .*template_may_omit: \[{part}\]"):
        causal_lm(tiny, [{"messages": talk("q", "a")}, row], **settings)
    trainer = causal_lm(tiny, [row], template_may_omit=[part], **settings)
    assert len(trainer.train_dataloader.dataset) == 1


def test_an_answer_that_is_only_shown_may_lose_its_thoughts():
    row = {"prompt": talk("q", THOUGHT, "r"), "completion": [say("assistant", THOUGHT)]}
    tokenizer = make_tokenizer(template(FORGETS), MARKERS)
    (example,) = RowEncoder(tokenizer, ()).encode([row]).examples
    assert marked(tokenizer, *example[:2]).endswith(
        f"a:a<over><go>u:r<over><go>a:[{THOUGHT}<over>]"
    )


@pytest.mark.parametrize("source", dict.fromkeys(source for source, _, _ in CASES.values()))
def test_chats_of_one_shape_get_the_labels_that_marks_give_each_alone(source):
    """A turn with a `name`, which these templates ignore, takes the way of the marks."""
    draw, words = (
        random.Random(0),
        ["a", "B", " ", "\n", "é", "<over>", "<think>", "</think>", "a:"],
    )
    encoder = RowEncoder(make_tokenizer(source, MARKERS), (), may_omit=["reasoning"])

    def encoded(turns):
        with contextlib.suppress(ConfigError):
            return encoder.encode([{"messages": turns}])

    for _ in range(25):
        chat = talk(*("".join(draw.choices(words, k=3)) for _ in range(draw.randint(2, 4))))
        by_marks = encoded([turn | {"name": "n"} for turn in chat])
        assert by_marks is None or encoded(chat) == by_marks, chat


def word_marking_tokenizer(wrap="<s> $A"):
    """Like SentencePiece, it puts a space before each text that it is given."""
    pieces = ["<s>", "</s>", "\u2581", "\n", *map(chr, range(33, 127)), "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        wrap, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


@pytest.mark.parametrize("wrap", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    ("row", "given", "learnt"),
    [
        ({"prompt": "x\n", "completion": "y"}, "<s> _ x \n", "y </s>"),
        ({"prompt": "x", "completion": " y"}, "<s> _ x", "_ y </s>"),
        ({"prompt": "a", "completion": "b"}, "<s> _ a", "b </s>"),
        ({"prompt": "", "completion": "y"}, "<s>", "_ y </s>"),
        ({"prompt": "<s>x", "completion": "y</s>\n"}, "<s> x", "y </s>"),
        ({"text": "<s>x</s>"}, "", "<s> x </s>"),
        ({"text": "x"}, "", "<s> _ x </s>"),
    ],
)
def test_plain_text_gets_the_tokens_of_inference(wrap, row, given, learnt):
    tokenizer = word_marking_tokenizer(wrap)
    ((ids, labels, _),) = RowEncoder(tokenizer, ()).encode([row]).examples
    pieces = [piece.replace("\u2581", "_") for piece in tokenizer.convert_ids_to_tokens(ids)]
    start = labels.count(-100)
    assert (" ".join(pieces[:start]), " ".join(pieces[start:])) == (given, learnt)
