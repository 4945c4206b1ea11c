from tests.support.checkpoints.parts import Weights, llama_config, write_json, write_tokenizer

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | upper }}: {% for part in turn.content %}"
    "{{ '<image>\\n' if part.type == 'image' else part.text + ' ' }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def write(folder, seed=0, dtype="bfloat16", text=None, vision=None):
    """A LLaVA, which mmpipe has no tower for. An image is 16 tokens."""
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    ids = write_tokenizer(folder, [*named.values(), "<image>"], opening="<s>", **named)
    text = llama_config(model_type="llama", architectures=["LlamaForCausalLM"], eos_token_id=ids["</s>"]) | (text or {})
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 56,
        "patch_size": 14,
    } | (vision or {})
    side, patch, width = vision["image_size"], vision["patch_size"], vision["hidden_size"]
    selection = {"vision_feature_select_strategy": "default"}
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_token_index": ids["<image>"],
        "vision_feature_layer": -2,
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
        "text_config": text,
        "vision_config": vision,
    }
    image_processor = {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": side},
        "crop_size": {"height": side, "width": side},
    }
    processor = {"processor_class": "LlavaProcessor", "patch_size": patch, "num_additional_image_tokens": 1}
    write_json(folder / "config.json", config | selection)
    write_json(folder / "generation_config.json", {"eos_token_id": ids["</s>"]})
    write_json(folder / "preprocessor_config.json", image_processor)
    write_json(folder / "processor_config.json", processor | selection)
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    weights, tower = Weights(seed), "vision_tower.vision_model"
    weights.random(f"{tower}.embeddings.class_embedding", width, std=0.3)
    weights.linear(f"{tower}.embeddings.patch_embedding", width, 3, patch, patch)
    weights.random(f"{tower}.embeddings.position_embedding.weight", (side // patch) ** 2 + 1, width, std=0.3)
    weights.norm(f"{tower}.pre_layrnorm", width, bias=True)
    weights.clip_layers(f"{tower}.encoder.layers", vision)
    weights.norm(f"{tower}.post_layernorm", width, bias=True)
    weights.linear("multi_modal_projector.linear_1", text["hidden_size"], width, bias=True)
    weights.linear("multi_modal_projector.linear_2", text["hidden_size"], text["hidden_size"], bias=True)
    weights.llama("language_model.model", "language_model.lm_head", text)
    weights.save(folder, dtype, tower=("vision_tower.", "multi_modal_projector."))
