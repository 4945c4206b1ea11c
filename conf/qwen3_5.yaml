# Qwen3.5-35B-A3B on one node of eight 80 GB GPUs: two encoders and three engines of two GPUs.
# The dense models take the same settings; Qwen/Qwen3.5-0.8B needs only one GPU for everything.
input: {uri: "s3://my-bucket/photos/*.parquet"}
output: {uri: "s3://my-bucket/labels/qwen3_5/"}
model:
  name: Qwen/Qwen3.5-35B-A3B
  max_pixels: 1048576 # 1,024 tokens an image; set min_pixels equal to it for a fixed budget
  chat_template_kwargs: {enable_thinking: false} # otherwise a task with max_tokens above 256 thinks first
encoder: {replicas: 2}
engine: {backend: vllm, replicas: 3, tensor_parallel: 2}
tasks:
  caption: {prompt: "Describe the photo in one sentence.", max_tokens: 64}
  indoors: {prompt: "Was this photo taken indoors? Answer yes or no.", choices: ["yes", "no"]}
