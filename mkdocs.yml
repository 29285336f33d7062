site_name: jaxloop
site_description: Small, independent parts for writing your own JAX training loop.
strict: true
use_directory_urls: false  # The pages also open from the disk. Search needs a server.
hooks: [docs/hooks.py]
watch: [jaxloop, examples, README.md, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  /hooks.py
  __pycache__/
not_in_nav: /examples/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - all_of_jaxloop.md
  - migrating.md
  - examples.md
  - Guides:
      - steps.md
      - recipes.md
      - data.md
      - logging.md
      - checkpoints.md
      - predicting.md
      - devices.md
      - research.md
      - debugging.md
      - own_parts.md
      - embedding.md
      - faq.md
  - Reference:
      - reference/index.md
      - reference/steps.md
      - reference/loops.md
      - reference/metrics.md
      - reference/data.md
      - reference/actions.md
      - reference/writers.md
      - reference/checkpoints.md
      - reference/partitioning.md
      - reference/models.md
      - reference/debugging.md
      - reference/errors.md
      - reference/runs.md
      - reference/extending.md
      - reference/types.md
      - formats.md
  - Background:
      - performance.md
      - architecture.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md

theme:
  name: material
  font: false  # Nothing is loaded from another host.
  features: [content.code.copy, navigation.footer, navigation.indexes, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"`/]+'  # "TrainLoop" finds "jaxloop.TrainLoop".
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py:PublicView]
            filters: ["!^_", "!^tree_", "^__call__$"]
            heading_level: 3
            members_order: source
            group_by_category: false
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 80
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
