# `make demo` writes the photos and runs this.
input: {uri: out/demo/photos}
output: {uri: out/demo/captions}
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, max_tiles: 1}
tasks:
  caption: {prompt: "Describe this photo in one short sentence.", max_tokens: 32}
