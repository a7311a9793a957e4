"""Tiny random vision-language models with their processors, and chats with images for them."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as T
from PIL import Image
from tiny_lm import END, make_tokenizer, write_rows

FAMILIES = ["llava", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
_TEXT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 264}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": 258, "eos_token_id": 256, "pad_token_id": 257, "initializer_range": 0.2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}

# As in the three families: LLaVA's reads only parts, puts images first, and writes no start or end
# token. Gemma's trims each part.
LLAVA = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for p in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}{% endfor %}"
    "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.content is string %}{{ m.content TRIM }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text TRIM }}"
    "{% endif %}{% endfor %}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
GEMMA = "<s>" + _TURNS.replace("TRIM", "| trim").replace("IMAGE", "<boi>")
QWEN = _TURNS.replace("TRIM", "").replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")


def _tokenizer(markers, starts, **named):
    """`markers` get the numbers from 260."""
    backend = make_tokenizer(markers=("<pad>", "<s>", "<|turn|>", *markers)).backend_tokenizer
    if starts:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 258)]
        )
    special = {"eos_token": END, "pad_token": "<pad>", "bos_token": "<s>" if starts else None}
    return T.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named, padding_side="left", **special
    )


def _llava(folder, kind):
    size = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    images, tokenizer = T.CLIPImageProcessorPil(**size), _tokenizer(["<image>"], True)
    T.LlavaProcessor(
        images, tokenizer, 4, "default", LLAVA, num_additional_image_tokens=1
    ).save_pretrained(folder)
    # LLaVA 1.5 keeps its template where only the processor looks.
    Path(folder, "chat_template.jinja").unlink()
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": LLAVA}))
    text, tower = T.LlamaConfig(**_TEXT), T.CLIPVisionConfig(**_TOWER)
    return T.LlavaConfig(text_config=text, vision_config=tower, image_token_index=260)


def _gemma(folder, kind):
    named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    images = T.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    tokenizer = _tokenizer(named.values(), True, **named)
    T.Gemma3Processor(images, tokenizer, GEMMA, image_seq_length=4).save_pretrained(folder)
    tokens = {"boi_token_index": 260, "eoi_token_index": 261, "image_token_index": 262}
    parts = {"text_config": _TEXT | {"head_dim": 8}, "vision_config": _TOWER}
    return T.Gemma3Config(mm_tokens_per_image=4, **parts, **tokens)


class QwenForImages(T.Qwen2VLProcessor):
    """Qwen's processor without its part for videos, which cannot be built without torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


def _qwen(folder, kind):
    names = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    size = {"shortest_edge": 64, "longest_edge": 1024}
    images = T.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    QwenForImages(images, _tokenizer(names, False), chat_template=QWEN).save_pretrained(folder)
    cls = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[kind]
    for file in map(Path(folder).joinpath, ("processor_config.json", "tokenizer_config.json")):
        settings = json.loads(file.read_text()) | {"processor_class": f"{cls}Processor"}
        if "image_processor" in settings:
            settings["video_processor"] = {"video_processor_type": "Qwen2VLVideoProcessor"}
        file.write_text(json.dumps(settings))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = _TEXT | {"rope_parameters": rope} | ({"head_dim": 8} if kind == "qwen3_vl" else {})
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 4}
    tower |= {"embed_dim": 16} if kind == "qwen2_vl" else {"out_hidden_size": 16}
    tower |= {} if kind == "qwen2_vl" else {"intermediate_size": 16}
    if kind == "qwen3_vl":
        tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    keys = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    tokens = dict(zip(keys, range(260, 264), strict=True))
    return T.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **tokens)


def make_vlm(kind, folder="base"):
    T.utils.logging.disable_progress_bar()
    settings = {"llava": _llava, "gemma3": _gemma}.get(kind, _qwen)(folder, kind)
    torch.manual_seed(0)
    model = T.AutoModelForImageTextToText.from_config(settings)
    if kind == "gemma3":  # it starts at zero, where images would make no difference
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    model.save_pretrained(folder)
    return str(folder)


def processor_of(folder):
    is_qwen = "Qwen" in Path(folder, "processor_config.json").read_text()
    return (QwenForImages if is_qwen else T.AutoProcessor).from_pretrained(folder)


def picture(number):
    shape = 16 + 8 * (number % 3), 16 + 8 * (number % 2), 3
    return Image.fromarray(np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8))


def say(role, *parts):
    """A number stands for the image of that number."""
    return {
        "role": role,
        "content": [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "path": f"pictures/{part}.png"}
            for part in parts
        ],
    }


CHATS = [
    [say("user", 0, "What is it?"), say("assistant", "A cat.")],
    [say("user", 1, 2, "Which?"), say("assistant", "The second one.")],
    [say("user", "Hello"), say("assistant", "Hi")],
    [say("user", "2+2?"), say("assistant", "Four, I think.")],
    [say("user", 3), say("assistant", "Noise")],
    [
        *(say("user", "Look", 4), say("assistant", "Yes")),
        *(say("user", 5, "And?"), say("assistant", "Yes")),
    ],
]


def write_chats(chats=CHATS, folder="data", name="chats.jsonl"):
    Path(folder, "pictures").mkdir(parents=True, exist_ok=True)
    for number in range(6):
        picture(number).save(Path(folder, f"pictures/{number}.png"))
    rows = [chat if isinstance(chat, dict) else {"messages": chat} for chat in chats]
    return write_rows(rows, f"{folder}/{name}")
