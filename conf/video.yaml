# Ask about each stretch of some clips. It runs on a CPU; see docs/how-to/video.md.
input: {uri: clips/}
output: {uri: out/video/}
model: {name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct, max_tiles: 1}
media:
  video: {frames: 4, segment_seconds: 4}
tasks:
  change:
    prompt: "How does the color of the circle change in this video?"
    max_tokens: 24
