# Qwen2.5-VL-7B, or an OCR model that is tuned from it, on one 80 GB GPU, which the encoder and the engine share.
input: {uri: "s3://my-bucket/scans/"}
output: {uri: "s3://my-bucket/text/qwen2_5_vl/"}
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  max_pixels: 3211264 # 4,096 tokens an image; the checkpoint's own limit is four times that
engine: {backend: vllm}
tasks:
  text: {prompt: "Write out all the text on this page.", max_tokens: 2048}
