# A small model labels every picture, and a larger one only the doubtful ones. It runs on a CPU; see docs/how-to/cascade.md.
input: {uri: crops/}
output: {uri: out/cascade/}
model: {name: HuggingFaceTB/SmolVLM-500M-Instruct, max_tiles: 1}
tasks:
  animal:
    prompt: "Is there an animal in this photo?"
    choices: ["Yes", "No"]
    cascade:
      model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, max_tiles: 1}
      agreement: 0.97
      confidence: 0.95
      sample: 100
