site_name: syncnorm
theme:
  name: material
  font: false  # system fonts: the manual loads nothing from the web
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
nav:
  - Start:
      - index.md
      - installation.md
      - tutorial.md
      - migrating.md
  - Guides:
      - conversion.md
      - trainers.md
      - losses.md
      - segmentation-and-detection.md
      - layers.md
      - batches.md
      - running-moments.md
      - compile.md
      - gpus.md
  - Checking:
      - verify.md
      - diagnosis.md
      - troubleshooting.md
  - Reference:
      - reference.md
      - api.md
      - performance.md
  - Internals:
      - internals/architecture.md
      - internals/transports.md
      - internals/peer-memory.md
      - internals/failures.md
      - internals/cpu-kernels.md
      - internals/cuda-kernels.md
      - internals/emulator.md
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
