input: {uri: "in/*.parquet"}
output: {uri: out}
model: {name: ./model}
dedupe: {near: mark}
tasks:
  caption: {prompt: "Describe {{ title }}.", system: Be brief., max_tokens: 4}
  story: {prompt: "Tell a story.", temperature: 1, n: 2, max_tokens: 4}
  indoors: {prompt: "Indoors?", choices: ["Yes", "No"]}
  scene: {prompt: "What?", schema: {properties: {lit: {type: boolean}}, required: [lit]}}
  states: {prompt: "What?", hidden_states: {}}
  vector: {embedding: true}
  why: {prompt: "Why {{ tasks.indoors }}?", when: "title != 'one'", max_tokens: 4}
  day:
    prompt: "By day?"
    choices: ["Yes", "No"]
    cascade: {model: {name: ./model, max_tiles: 1}, agreement: 0.5, confidence: 0.5, sample: 1}
