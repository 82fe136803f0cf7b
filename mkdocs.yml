# `make docs` builds the site in site/. The pages must also read well as plain Markdown in a repository browser.
site_name: spcore
site_description: Sequence (context) parallelism for unmodified Hugging Face models, in one call
strict: true
use_directory_urls: false # so that the site can be opened from disk

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - admonition
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search

nav:
  - Using spcore:
      - using/installing.md
      - using/guide.md
      - using/training.md
      - using/trainer.md
      - using/generation.md
      - using/vision.md
      - using/sparse-and-linear-attention.md
      - using/long-sequences.md
      - using/accelerators.md
      - using/attention.md
      - using/deepspeed-autosp.md
  - Writing plugins:
      - plugins/tutorial.md
      - plugins/hooks.md
      - plugins/patches.md
      - plugins/guard.md
  - Reference:
      - reference/models.md
      - reference/cli.md
      - reference/planner.md
      - reference/benchmarks.md
  - Contributing:
      - architecture.md
      - contributing/developing.md
      - contributing/devices.md
