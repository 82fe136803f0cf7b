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
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins/spcore-train]
          options:
            docstring_style: google
            filters: ["!^_"] # a class with internal members lists the public ones on its page
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Overview: index.md
  - Using spcore:
      - using/installing.md
      - using/guide.md
      - using/training.md
      - using/trainer.md
      - using/expert-and-tensor-parallelism.md
      - using/generation.md
      - using/shared-prefixes.md
      - using/vision.md
      - using/audio.md
      - using/encoder-decoders.md
      - using/recurrent-layers.md
      - using/sparse-attention.md
      - using/long-sequences.md
      - using/accelerators.md
      - using/attention.md
      - using/deepspeed-autosp.md
      - using/troubleshooting.md
  - Writing plugins:
      - plugins/tutorial.md
      - plugins/hooks.md
      - plugins/patches.md
      - plugins/token-mixers.md
      - plugins/kernels.md
      - plugins/guard.md
      - plugins/testing.md
  - Reference:
      - reference/models.md
      - reference/cli.md
      - API:
          - reference/api/index.md
          - reference/api/models.md
          - reference/api/attention.md
          - reference/api/plugins.md
          - reference/api/mixers.md
          - reference/api/kernels.md
          - reference/api/testing.md
          - reference/api/train.md
      - reference/planner.md
      - reference/benchmarks.md
      - reference/glossary.md
  - Contributing:
      - architecture.md
      - contributing/developing.md
      - contributing/devices.md
