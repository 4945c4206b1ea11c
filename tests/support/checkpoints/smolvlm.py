from tests.support.checkpoints.parts import Weights, llama_config, write_json, write_tokenizer

TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{% if turn.content[0].type != 'image' %} {% endif %}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
CLASSES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


def write(folder, seed=0, dtype="bfloat16", text=None, vision=None, model_type="idefics3", cheap=False, scale_factor=2):
    """Up to 4 x 4 tiles of 64 pixels and 4 rows. `cheap` is one tile of 32 pixels, one row, one layer."""
    tile, longest_edge = (32, 32) if cheap else (64, 256)
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<global-img>", *cells]
    special += ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    name = CLASSES[model_type]
    ids = write_tokenizer(
        folder, special, bos_token="<|im_start|>", eos_token="<end_of_utterance>", pad_token="<|im_end|>"
    )
    text = (
        llama_config(model_type="llama", rope_theta=10000.0, pad_token_id=ids["<|im_end|>"])
        | (small | {"num_key_value_heads": 1} if cheap else {})
        | (text or {})
    )
    vision = (
        {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"image_size": tile, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
        | (small if cheap else {})
        | (vision or {})
    )
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "image_token_id": ids["<image>"],
        "pad_token_id": ids["<|im_end|>"],
        "scale_factor": scale_factor,
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
        "text_config": text,
        "vision_config": vision,
    }
    side = vision["image_size"] // vision["patch_size"]
    image_processor = {
        "image_processor_type": f"{name}ImageProcessor",
        "processor_class": f"{name}Processor",
        "do_image_splitting": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "max_image_size": {"longest_edge": vision["image_size"]},
        "size": {"longest_edge": max(longest_edge, vision["image_size"])},
        "resample": 1,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": ids["<end_of_utterance>"]})
    write_json(folder / "preprocessor_config.json", image_processor)
    write_json(
        folder / "processor_config.json",
        {"image_seq_len": (side // scale_factor) ** 2, "processor_class": f"{name}Processor"},
    )
    write_json(folder / "chat_template.json", {"chat_template": TEMPLATE})

    weights, width, patch = Weights(seed), vision["hidden_size"], vision["patch_size"]
    weights.linear("model.vision_model.embeddings.patch_embedding", width, 3, patch, patch, bias=True)
    weights.random("model.vision_model.embeddings.position_embedding.weight", side**2, width, std=0.3)
    weights.clip_layers("model.vision_model.encoder.layers", vision)
    weights.norm("model.vision_model.post_layernorm", width, bias=True)
    weights.linear("model.connector.modality_projection.proj", text["hidden_size"], width * scale_factor**2)
    weights.llama("model.text_model", "lm_head", text)
    weights.save(folder, dtype)
