"""What the checkpoint writers share: a tokenizer, random tensors and sharded files."""

import json
import math

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

VOCAB_SIZE = 512
PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = "yes no cat dog the this is photo image Describe user assistant system"


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def byte_pairs():
    """A byte-level vocabulary with merges for a few words, each with and without a leading space."""
    vocab = {symbol: number for number, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for word in ["ĊĊ", *("Ġ" + word for word in WORDS.split()), *WORDS.split()]:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab[word[:end]] = len(vocab)
                merges.append((word[: end - 1], word[end - 1]))
    return vocab, merges


def write_tokenizer(folder, special, added=(), pattern=None, nfc=False, opening=None, first=0, **settings):
    """Write tokenizer.json and its config. Returns the ids of the special and added tokens, from `first` at least."""
    vocab, merges = byte_pairs()
    vocab |= {f"Ġw{number}": number for number in range(len(vocab), first)}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    if pattern:
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in added])
    # Every id that a random model can emit must decode.
    spare = VOCAB_SIZE - tokenizer.get_vocab_size()
    assert spare >= 0 or first
    tokenizer.add_tokens([AddedToken(f"<spare_{number}>", normalized=False) for number in range(spare)])
    ids = {token: tokenizer.token_to_id(token) for token in (*special, *added)}
    if opening:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{opening} $A", special_tokens=[(opening, ids[opening])]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    write_json(folder / "tokenizer_config.json", defaults | settings)
    return ids


class Weights(dict):
    """Random tensors that keep activations near unit size, so that every input moves the logits."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def random(self, name, *shape, std=1.0, mean=0.0):
        self[name] = torch.randn(shape, generator=self.generator) * std + mean

    def linear(self, name, outputs, *inputs, bias=False, gain=1.0):
        self.random(f"{name}.weight", outputs, *inputs, std=gain / math.sqrt(math.prod(inputs)))
        if bias:
            self.random(f"{name}.bias", outputs, std=0.1)

    def norm(self, name, size, bias=False, centre=1.0):
        self.random(f"{name}.weight", size, std=0.1, mean=centre)
        if bias:
            self.random(f"{name}.bias", size, std=0.1)

    def gated_mlp(self, name, width, inner):
        self.linear(f"{name}.gate_proj", inner, width)
        self.linear(f"{name}.up_proj", inner, width)
        self.linear(f"{name}.down_proj", width, inner)

    def experts(self, name, count, width, inner, fused=False):
        """The same values in either layout. Fused is [experts, outputs, inputs], with gate before up."""
        for number in range(count):
            self.gated_mlp(f"{name}.{number}", width, inner)
        if fused:
            gate, up, down = (
                torch.stack([self.pop(f"{name}.{number}.{part}_proj.weight") for number in range(count)])
                for part in ("gate", "up", "down")
            )
            self[f"{name}.gate_up_proj"], self[f"{name}.down_proj"] = torch.cat([gate, up], 1), down

    def attention(self, name, text, gain=1.5):
        """The gain sharpens attention, so that it tells positions apart."""
        width, head = text["hidden_size"], text["head_dim"]
        self.linear(f"{name}.q_proj", text["num_attention_heads"] * head, width, gain=gain)
        self.linear(f"{name}.k_proj", text["num_key_value_heads"] * head, width, gain=gain)
        self.linear(f"{name}.v_proj", text["num_key_value_heads"] * head, width)
        self.linear(f"{name}.o_proj", width, text["num_attention_heads"] * head)

    def decoder_ends(self, model, head, text, centre=1.0):
        self.random(f"{model}.embed_tokens.weight", text["vocab_size"], text["hidden_size"])
        self.norm(f"{model}.norm", text["hidden_size"], centre=centre)
        if head:
            self.linear(head, text["vocab_size"], text["hidden_size"], gain=2.0)

    def layer_norms(self, layer, text, centre=1.0):
        self.norm(f"{layer}.input_layernorm", text["hidden_size"], centre=centre)
        self.norm(f"{layer}.post_attention_layernorm", text["hidden_size"], centre=centre)

    def llama(self, model, head, text):
        self.decoder_ends(model, head, text)
        for number in range(text["num_hidden_layers"]):
            layer = f"{model}.layers.{number}"
            self.layer_norms(layer, text)
            self.attention(f"{layer}.self_attn", text)
            self.gated_mlp(f"{layer}.mlp", text["hidden_size"], text["intermediate_size"])

    def fused_layers(self, name, count, vision, parts):
        """Tower layers with one matrix for queries, keys and values. `parts` names two norms and four matrices."""
        width, inner = vision["hidden_size"], vision["intermediate_size"]
        shapes = (3 * width, width), (width, width), (inner, width), (width, inner)
        for number in range(count):
            for part in parts[:2]:
                self.norm(f"{name}.{number}.{part}", width, bias=True)
            for part, shape in zip(parts[2:], shapes, strict=True):
                self.linear(f"{name}.{number}.{part}", *shape, bias=True)

    def clip_layers(self, name, vision):
        width = vision["hidden_size"]
        for number in range(vision["num_hidden_layers"]):
            layer = f"{name}.{number}"
            for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
                self.linear(f"{layer}.self_attn.{projection}", width, width, bias=True)
            self.linear(f"{layer}.mlp.fc1", vision["intermediate_size"], width, bias=True)
            self.linear(f"{layer}.mlp.fc2", width, vision["intermediate_size"], bias=True)
            self.norm(f"{layer}.layer_norm1", width, bias=True)
            self.norm(f"{layer}.layer_norm2", width, bias=True)

    def save(self, folder, dtype, tower=None):
        """One file, or with `tower` (name prefixes) three and an index: the tower's, and two of the rest."""
        stored = {name: tensor.to(getattr(torch, dtype)).contiguous() for name, tensor in self.items()}
        if tower is None:
            save_file(stored, folder / "model.safetensors", {"format": "pt"})
            return
        rest = [name for name in stored if not name.startswith(tower)]
        groups = [
            [name for name in stored if name.startswith(tower)],
            rest[: len(rest) // 2],
            rest[len(rest) // 2 :],
        ]
        groups = [group for group in groups if group]
        weight_map = {}
        for number, group in enumerate(groups, 1):
            file = f"model-{number:05}-of-{len(groups):05}.safetensors"
            save_file({name: stored[name] for name in group}, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(group, file)
        metadata = {"total_size": sum(tensor.nbytes for tensor in stored.values())}
        write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def llama_config(**changes):
    return {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    } | changes
