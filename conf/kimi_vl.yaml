# Kimi-VL-A3B (about 33 GB of weights) on four 80 GB GPUs: one encoder and three engines.
input: {uri: "s3://my-bucket/photos/*.parquet"}
output: {uri: "s3://my-bucket/labels/kimi_vl/"}
model:
  name: moonshotai/Kimi-VL-A3B-Instruct
  # Its tokenizer is Python code in the repository, and needs tiktoken.
  # Read that code, and set `revision` to the commit that you read.
  trust_remote_code: true
encoder: {replicas: 1}
engine: {backend: vllm, replicas: 3}
tasks:
  caption: {prompt: "Describe the photo in one sentence.", max_tokens: 64}
