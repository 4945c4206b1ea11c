# Sort the pages of PDFs and TIFFs, and read those that are not blank. It runs on a CPU; see docs/how-to/documents.md.
input: {uri: scans/, pages: each}
output: {uri: out/documents/}
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, max_tiles: 1}
media: {measure: true}
tasks:
  kind:
    prompt: "What kind of page is this?"
    choices: [Cover, Invoice, Letter]
    when: media_info[0].blankness < 1
  text:
    prompt: "Read the text on this page."
    when: media_info[0].blankness < 1
    max_tokens: 48
