"""Which images a model takes, and what a gateway reads of each."""

from dataclasses import dataclass
from hashlib import sha256

from tokenizers import Tokenizer

from gateway.limits.threads import stop_if_caller_left
from gateway.prompt.images.layouts import Expansion, Layout, layout_of
from gateway.prompt.images.marks import MARK
from steeple.common.images import InvalidImage, viewed_size
from steeple.connection import MAX_IMAGES_BYTES
from steeple.content import error_at, place_of
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb
from steeple.v1.scheduler_pb2 import Model


@dataclass(frozen=True, slots=True)
class ChatImage:
    # As errors name it.
    place: str
    # The request's own message, so that the bytes are held only once.
    file: pb.Image
    hash: bytes
    expansion: Expansion


class ImageInputs:
    def __init__(self, model: Model, tokenizer: Tokenizer | None) -> None:
        self._model = model
        # None for a model that takes no images.
        self.layout: Layout | None = None
        # The image token as text, where the tokenizer has it.
        self.spelling = MARK
        if tokenizer and model.vision.max_images:
            self.layout = layout_of(model.vision, tokenizer)
            self.spelling = tokenizer.id_to_token(model.vision.image_token_id) or MARK

    def check_count(self, count: int) -> None:
        if count > (limit := self._model.vision.max_images):
            raise InvalidRequestError(
                f"the request has {count} images; the limit is {limit} (--limit-mm-per-prompt)", param="messages"
            )

    def read(self, chat: pb.Chat) -> list[ChatImage]:
        """Its images in order, each checked as far as its header tells."""
        if not (files := images_by_place(chat)):
            return []
        if self.layout is None:
            why = self._model.why_no_images or "it is a text model, or a GGUF file without its projector (--mmproj)"
            raise error_at(next(iter(files)), f"the model takes no images: {why}")
        self.check_count(len(files))
        images = []
        num_bytes = 0
        for place, file in files.items():
            stop_if_caller_left()
            data = file.data
            num_bytes += len(data)
            try:
                expansion = _expand(data, self.layout)
            except InvalidImage as error:
                raise image_error(place, error) from None
            if num_bytes > MAX_IMAGES_BYTES:
                raise error_at(place, f"the images come to {num_bytes} bytes; the limit is {MAX_IMAGES_BYTES}")
            images.append(ChatImage(place, file, sha256(data).digest(), expansion))
        return images


def images_by_place(chat: pb.Chat) -> dict[str, pb.Image]:
    return {
        place_of(index, number): part.image
        for index, message in enumerate(chat.messages)
        for number, part in enumerate(message.parts)
        if part.HasField("image")
    }


def image_error(place: str, cause: object) -> InvalidRequestError:
    """`cause` is an InvalidImage or its message."""
    return error_at(place, f"the image {cause}")


def _expand(data: bytes, layout: Layout) -> Expansion:
    size = viewed_size(data)
    expansion = layout.expand(size)
    if not expansion.num_tokens:
        raise InvalidImage(f"has {size.width} x {size.height} pixels, which is too narrow for this model")
    return expansion
