# Sort pictures, read the total of each receipt, and check it. It runs on a CPU; see docs/how-to/classify-then-extract.md.
input: {uri: photos/}
output: {uri: out/receipts/}
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, max_tiles: 1}
tasks:
  receipt:
    prompt: "Is this a printed receipt?"
    choices: ["Yes", "No"]
  fields:
    when: tasks.receipt == 'Yes'
    prompt: "What is the total on this receipt? Answer in JSON."
    schema:
      type: object
      properties: {total: {type: number}}
      required: [total]
    confidence: true
    max_tokens: 24
    retry: [{max_tokens: 64, repetition_penalty: 1.2}]
  checked:
    prompt: "Is the total on this receipt {{ tasks.fields.total }}?"
    choices: ["Yes", "No"]
