# Zensical reads this file. `make docs` first gathers the pages in build/manual.
site_name: keras-optim
docs_dir: build/manual
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - moving.md
      - recipes.md
      - troubleshooting.md
  - Train:
      - optimizers.md
      - modifiers.md
      - lbfgs.md
      - own-rules.md
  - Compare:
      - tracking.md
      - studies.md
      - findings.md
  - Reference:
      - guarantees.md
      - performance.md
      - api.md
      - architecture.md

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warnings: false }
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
