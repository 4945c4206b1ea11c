site_name: mmpipe
site_description: Batch multimodal inference on Ray
site_dir: build/site
strict: true
theme: {name: readthedocs, highlightjs: false}
exclude_docs: generator/
markdown_extensions: [tables, {toc: {permalink: true}}]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

nav:
  - Start:
      - index.md
      - tutorial.md
  - How to:
      - how-to/caption.md
      - how-to/label.md
      - how-to/extract.md
      - how-to/classify-then-extract.md
      - how-to/documents.md
      - how-to/video.md
      - how-to/cascade.md
      - how-to/evaluate.md
      - how-to/recaption.md
      - how-to/notebooks.md
      - how-to/ray-data.md
      - how-to/choose-a-model.md
      - how-to/cluster.md
      - how-to/troubleshoot.md
  - Look up:
      - reference.md
      - configuration.md
      - files.md
      - inputs.md
      - tasks.md
      - copies.md
      - report.md
      - failures.md
      - state.md
      - limits.md
      - models.md
      - engines.md
      - clusters.md
  - Understand:
      - architecture.md
      - performance.md
      - verified.md
      - contributing.md
