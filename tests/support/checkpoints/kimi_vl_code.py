"""The code inside the tiny Kimi-VL checkpoint. It stands in for the publisher's, and uses none of mmpipe."""

import base64
from pathlib import Path
from typing import ClassVar

import numpy as np
import tiktoken
import torch
from PIL import Image
from transformers import BaseImageProcessor, BatchFeature, PreTrainedTokenizer, ProcessorMixin


class TinyImageProcessor(BaseImageProcessor):
    model_input_names: ClassVar = ["pixel_values", "image_grid_hws"]
    merge_kernel_size = (2, 2)

    def preprocess(self, images, **_):
        patch, cut, grids = self.patch_size, [], []
        for image in images:
            image = image if isinstance(image, Image.Image) else Image.fromarray(np.asarray(image))
            excess = (image.width // patch) * (image.height // patch)
            if excess > self.in_token_limit:
                scale = (self.in_token_limit / excess) ** 0.5
                image = image.resize([int(side * scale) for side in image.size], Image.Resampling.BICUBIC)
            image = image.crop((0, 0, *(side + -side % (2 * patch) for side in image.size)))
            grids.append((image.height // patch, image.width // patch))
            if max(grids[-1]) >= 512:
                raise ValueError("The image has too many patches on a side.")
            values = torch.tensor(np.array(image.convert("RGB"))) / 255
            values = (values - torch.tensor(self.image_mean)) / torch.tensor(self.image_std)
            cut.append(values.unfold(0, patch, patch).unfold(1, patch, patch).flatten(0, 1))
        return BatchFeature({"pixel_values": torch.cat(cut), "image_grid_hws": torch.tensor(grids)})


class TinyProcessor(ProcessorMixin):
    image_token = "<|media_pad|>"

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **_):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(self, images=None, text=None, **_):
        seen = dict(self.image_processor(images)) if images else {}
        if text is None:
            return BatchFeature(seen)
        first, *rest = "".join(text).split(self.image_token)
        runs = [self.image_token * (int(grid.prod()) // 4) for grid in seen.get("image_grid_hws", ())]
        whole = first + "".join(run + after for run, after in zip(runs, rest, strict=True))
        return BatchFeature(seen | {"input_ids": torch.tensor([self.tokenizer.encode(whole)])})


class TinyTokenizer(PreTrainedTokenizer):
    """Like the publisher's, it reads every special token that a text spells, reserved ones included."""

    vocab_files_names: ClassVar = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder, total_tokens, **settings):
        lines = map(str.split, Path(vocab_file).read_text().splitlines())
        ranks = {base64.b64decode(piece): int(rank) for piece, rank in lines}
        self.special_tokens = {
            str(added_tokens_decoder.get(number, f"<|reserved_token_{number}|>")): number
            for number in range(len(ranks), total_tokens)
        }
        self.model = tiktoken.Encoding(
            "tiny", pat_str=r" ?\w+| ?[^\w\s]+|\s+", mergeable_ranks=ranks, special_tokens=self.special_tokens
        )
        self.spellings = [self.model.decode_single_token_bytes(n).decode("latin-1") for n in range(total_tokens)]
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    @property
    def vocab_size(self):
        return len(self.spellings)

    def get_vocab(self):
        return {spelling: number for number, spelling in enumerate(self.spellings)}

    def _tokenize(self, text, **_):
        return [self.spellings[number] for number in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self.spellings.index(token)

    def _convert_id_to_token(self, index):
        return self.spellings[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).encode("latin-1").decode(errors="replace")
