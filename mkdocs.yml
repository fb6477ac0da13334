site_name: coarsefine
site_description: Train a PyTorch CNN coarse to fine, to the same quality in less time.
site_dir: build/site
# The pages then also open from a folder, without a server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [style.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/docstrings.py]
            heading_level: 3
            members: false
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            show_signature: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}

validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn}

nav:
  - Start:
      - Overview: index.md
      - Tutorial on images: tutorial.md
      - Tutorial on volumes: tutorial-volumes.md
      - Will it help on my data?: will-it-help.md
  - Benchmarks:
      - The scoreboard: benchmarks.md
      - The papers' methods: benchmarks-papers.md
      - Costs and savings: benchmarks-costs.md
      - Repeating them: benchmarks-running.md
  - How to:
      - Train your own model: python.md
      - Train from files: data.md
      - Evaluate, predict and export: using.md
      - Resume a run: runs.md
      - Measure a speed-up: compare.md
      - Use several inputs or targets: batches.md
      - Write your own step: step.md
      - Stay on a coarse grid: resolution.md
      - Train on large samples: large-samples.md
      - Restore images: restoration.md
      - Run CosmoFlow and Neuron Inverter: science.md
      - Keep your own loop: own-loop.md
      - Write a method: own-method.md
      - Use a GPU or Slurm: gpu.md
      - Use several ranks: distributed.md
      - Examples: examples.md
  - Methods:
      - Auto: auto.md
      - Progressive: progressive.md
      - Windows: windows.md
      - Model fusion: mrmf.md
      - Multiscale gradients: mge.md
      - Layer-parallel: layer-parallel.md
      - The optimizer: optimizer.md
  - Reference:
      - Python: reference-python.md
      - Commands: reference-command.md
      - File formats: files.md
      - The cache: cache.md
      - Settings for speed: tuning.md
      - Architecture: architecture.md
