# Recaption a WebDataset, and keep thumbnails, blurred and blank pictures from the model. It runs on a CPU.
# docs/how-to/recaption.md goes on to export the result as tars.
input: {uri: shards/}
output: {uri: out/recaption/}
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, max_tiles: 1}
media: {measure: true}
tasks:
  recaption:
    prompt: "Describe this photo in one sentence."
    max_tokens: 48
    when: >-
      media_info[0].width >= 256 and media_info[0].height >= 256
      and media_info[0].sharpness > 0.2 and media_info[0].blankness < 0.95
