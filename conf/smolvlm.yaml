# Captions and labels photos with a model small enough for a laptop.
input: {uri: "s3://bucket/photos/*.parquet"}
output: {uri: "s3://bucket/labels/"}
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, max_tiles: 4}
tasks:
  caption: {prompt: "Describe the photo.", max_tokens: 64}
  indoors: {prompt: "Was this photo taken indoors?", choices: ["Yes", "No"]}
