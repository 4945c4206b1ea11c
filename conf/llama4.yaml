# Llama 4 Scout (about 220 GB of weights) on five 80 GB GPUs: one encoder and one engine of four.
# The repository is gated: accept its licence and set HF_TOKEN on every node.
input: {uri: "s3://my-bucket/photos/*.parquet"}
output: {uri: "s3://my-bucket/labels/llama4/"}
model:
  name: meta-llama/Llama-4-Scout-17B-16E-Instruct
  max_tiles: 16 # 144 tokens a tile, and as many for the overview
encoder: {replicas: 1}
engine: {backend: vllm, replicas: 1, tensor_parallel: 4}
tasks:
  caption: {prompt: "Describe the photo in one sentence.", max_tokens: 64}
