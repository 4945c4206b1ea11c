# Ask about each stretch of some clips. It runs on a CPU; see docs/how-to/video.md.
input: {uri: clips/}
output: {uri: out/video/}
model: {name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct, max_tiles: 1}
media:
  video: {frames: 4, segment_seconds: 4}
tasks:
  first:
    prompt: "What color is the circle in the first frame?"
    choices: [Red, Green, Blue]
  last:
    prompt: "What color is the circle in the last frame?"
    choices: [Red, Green, Blue]
