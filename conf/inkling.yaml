# Inkling (about 2 TB of weights in bf16) on three nodes of eight 141 GB GPUs: one engine in three stages.
# Rows may hold images, audio clips or both. Its encoders are tiny, so they run inside the engine.
input: {uri: "s3://my-bucket/media/*.parquet"}
output: {uri: "s3://my-bucket/labels/inkling/"}
model:
  name: thinkingmachines/Inkling
  chat_template_kwargs: {reasoning_effort: "none"} # otherwise a task with max_tokens above 256 thinks first
encoder: {mode: engine}
engine: {backend: vllm, replicas: 1, tensor_parallel: 8, pipeline_parallel: 3}
tasks:
  description: {prompt: "Describe what you see and hear.", max_tokens: 128}
