# Qwen3-VL-8B on one 80 GB GPU, which the encoder and the engine share. The MoE models take the same settings.
input: {uri: "s3://my-bucket/photos/*.parquet"}
output: {uri: "s3://my-bucket/labels/qwen3_vl/"}
model:
  name: Qwen/Qwen3-VL-8B-Instruct
  max_pixels: 1048576 # 1,024 tokens an image; the checkpoint's own limit is 16 times that
engine: {backend: vllm}
tasks:
  caption: {prompt: "Describe the photo in one sentence.", max_tokens: 64}
