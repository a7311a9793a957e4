"""From a chat with images to its tokens, as the model's processor makes them."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...data.batches import IGNORED_LABEL
from ..data.cells import DataError
from ..data.chat.spans import Span, WrittenChat, answers_to_learn
from ..data.chat.tokens import Chat, ChatTokens
from ..data.chat.turns import Turn, template_options
from ..data.formats import where_is
from ..data.images import IMAGE_MARK, RowImage
from ..data.token_store import TokenStore
from ..data.tokenize import Example, turns_of
from .collator import TOKEN_TYPES


class ImageChatEncoder:
    """Makes the example of a chat with images. Its field `images` names the files to load.

    The chat is written and labelled as any other. In between, each image's token gives way to the
    text that the processor puts there. `max_length` is the key of that name.
    """

    def __init__(
        self,
        processor: Any,
        stops: Collection[str],
        may_omit: Collection[str],
        max_length: int | None,
    ) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._chats = ChatTokens(self._tokenizer, stops, may_omit)
        self._max_length = max_length
        self._texts_by_sizes: dict[tuple[Any, ...], list[str]] = {}

    def encode(
        self, row: Mapping[str, Any], images: list[RowImage], store: TokenStore
    ) -> tuple[Example, set[int]]:
        """The example, and the tokens with which its answers stop."""
        where = where_is(row)
        turns = _with_places(turns_of(row), len(images), where)
        if not answers_to_learn(turns):
            return Example([], []), set()
        (chat,) = self._chats.write([Chat(turns, template_options(row, where), where, True)])
        token = self._processor.image_token
        if (written := chat.text.count(token)) != len(images):
            raise DataError(
                f"{where}: the row has {_count(len(images), 'image')}, and the chat template "
                f"writes {token} {_count(written, 'time')}. Take that token out of the text, or "
                "set `chat_template` to one that writes it for each image."
            )
        chat, places = _expanded(chat, token, self._texts_for(chat, images, where))
        ((ids, labels, stops),) = self._chats.label([chat], where)
        example = with_start_token(Example(ids, labels), self._tokenizer)
        stretches = self._tokens_at(places, chat.text, len(example.input_ids) - len(ids))
        if any(example.labels[at] != IGNORED_LABEL for each in stretches for at in each):
            raise DataError(
                f"{where}: an image would be learnt as part of an answer. Give each turn with an "
                "image some words, or set `chat_template` to another."
            )
        kept = [_in_a_file(image, store) for image in images[: self._fitting(stretches, where)]]
        return example.with_fields({"images": kept} if kept else {}), stops

    def _texts_for(self, chat: WrittenChat, images: list[RowImage], where: str) -> list[str]:
        """What stands for each image. It depends on their sizes, and processing them is slow."""
        pictures = [image.load() for image in images]  # also to refuse a damaged one in good time
        sizes = tuple(picture.size for picture in pictures)
        if sizes not in self._texts_by_sizes:
            self._texts_by_sizes[sizes] = self._ask_processor(chat, pictures, where)
        return self._texts_by_sizes[sizes]

    def _ask_processor(self, chat: WrittenChat, pictures: list[Any], where: str) -> list[str]:
        processor, name = self._processor, type(self._processor).__name__
        options = {"add_special_tokens": False, "return_text_replacement_offsets": True}
        try:
            theirs = processor(text=[chat.text], images=[pictures], **options)
        except (ValueError, TypeError) as error:
            raise DataError(f"{where}: {name} refuses this row: {error}") from error
        ids = list(theirs["input_ids"][0])
        texts = [each["replacement"] for each in theirs.pop("text_replacement_offsets", [[]])[0]]
        remedy = "Make the batches yourself: pass train_data with a collate_fn."
        ours = len(texts) == len(pictures) and _expanded(chat, processor.image_token, texts)[0].text
        if not ours or self._tokenizer(ours, add_special_tokens=False)["input_ids"] != ids:
            raise DataError(f"{where}: {name} does not say where it puts the images. {remedy}")
        if not self._texts_by_sizes and (key := self._input_for_tokens(chat.text, pictures)):
            raise DataError(f"{where}: {name} gives each token a `{key}` of its own. {remedy}")
        return texts

    def _input_for_tokens(self, text: str, pictures: list[Any]) -> str | None:
        """The name of an input that depends on the text, and that the collator cannot make."""
        inputs, longer = (
            self._processor(text=[each], images=[pictures], return_tensors="pt")
            for each in (text, f"{text} and more")
        )
        types = self._processor.create_mm_token_type_ids(inputs["input_ids"])
        for key in inputs.keys() - {"input_ids", "attention_mask"}:
            if key in TOKEN_TYPES and inputs[key].tolist() == types:
                continue
            if getattr(inputs[key], "shape", None) != getattr(longer[key], "shape", None):
                return str(key)
        return None

    def _tokens_at(self, places: list[range], text: str, shift: int) -> list[range]:
        """For each stretch of characters, the positions of its tokens, plus `shift`."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        offsets = self._tokenizer(text, **options)["offset_mapping"]
        return [
            range(
                shift + sum(end <= place.start for _, end in offsets),
                shift + sum(start < place.stop for start, _ in offsets),
            )
            for place in places
        ]

    def _fitting(self, stretches: list[range], where: str) -> int:
        """How many of the images come before the cut at `max_length`."""
        limit = self._max_length or stretches[-1].stop
        for number, tokens in enumerate(stretches, 1):
            if tokens.start < limit < tokens.stop:
                raise DataError(
                    f"{where}: max_length ({limit}) would cut the row within image {number}, whose "
                    f"tokens end at {tokens.stop:,}. Raise or unset max_length, or shorten the row."
                )
        return sum(tokens.stop <= limit for tokens in stretches)


def with_start_token(example: Example, tokenizer: Any) -> Example:
    """A processor lets its tokenizer add that to a chat, unless the template has written it."""
    start = [tokenizer.bos_token_id]
    if example.input_ids[:1] in ([], start) or tokenizer("a")["input_ids"][:1] != start:
        return example
    return Example(start + example.input_ids, [IGNORED_LABEL, *example.labels])


def _with_places(turns: Sequence[Turn], images: int, where: str) -> list[Turn]:
    """With a mark for each image. If they have none, the images go before the first question."""
    places = sum(turn["content"].count(IMAGE_MARK) for turn in turns)
    questions = [turn for turn in turns if turn["role"] == "user"]
    if not places and questions and 1 in (images, len(questions)):
        opened = questions[0] | {"content": IMAGE_MARK * images + questions[0]["content"]}
        return [opened if turn is questions[0] else turn for turn in turns]
    if places != images:
        raise DataError(
            f"{where}: the row has {_count(images, 'image')}, and its turns have "
            f'{_count(places, "place")} for one. Write {IMAGE_MARK} or {{"type": "image"}} where '
            "each belongs."
        )
    if any(turn["role"] == "assistant" and IMAGE_MARK in turn["content"] for turn in turns):
        raise DataError(f"{where}: an answer has an image. Move it to a turn of the user's.")
    return list(turns)


def _expanded(chat: WrittenChat, token: str, texts: list[str]) -> tuple[WrittenChat, list[range]]:
    """The chat with `texts` in place of its image tokens, and the characters that each takes up."""
    text, *pieces = chat.text.split(token)
    places = []
    for inserted, piece in zip(texts, pieces, strict=True):
        places.append(range(len(text), len(text) + len(inserted)))
        text += inserted + piece

    def moved(position: int) -> int:
        earlier = texts[: chat.text.count(token, 0, position)]
        return position + sum(len(inserted) - len(token) for inserted in earlier)

    spans = {i: Span(moved(s.start), moved(s.end), s.stop) for i, s in chat.spans.items()}
    return WrittenChat(text, spans), places


def _in_a_file(image: RowImage, store: TokenStore) -> RowImage:
    """One that came as bytes is written beside the tokens, so that no dataset holds it."""
    if not isinstance(image.source, bytes):
        return image
    file = store.folder / f"{image.fingerprint}.image"
    try:
        if not file.exists() or file.read_bytes() != image.source:
            store.folder.mkdir(parents=True, exist_ok=True)
            draft = file.with_stem(f"{file.stem}-{secrets.token_hex(4)}")  # others write it too
            draft.write_bytes(image.source)
            draft.replace(file)
    except OSError as error:
        raise DataError(f"Cannot write an image to {store.folder}: {error.strerror}.") from error
    store.in_use.add(file.stem)
    return _StoredImage(file, image, store)


class _StoredImage(RowImage):
    """An image in a store's folder. It holds the store, since a temporary one goes when let go."""

    def __init__(self, file: Any, image: RowImage, store: TokenStore) -> None:
        super().__init__(file, image.where)
        self.fingerprint, self._store = image.fingerprint, store


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
