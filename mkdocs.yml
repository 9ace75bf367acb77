site_name: xts_torch
theme: readthedocs
exclude_docs: "*.py"

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            inherited_members: true
            merge_init_into_class: true
            filters: ["!^_"]
            extensions: [docs/runtime_docs.py]
            docstring_section_style: list

nav:
  - index.md
  - Data with a known answer: [data.md, presets.md, components.md]
  - Maps and scores: [attribution.md, metrics.md]
  - Watch training: [lightning.md]
  - Compare methods: [tutorial.md, comparing.md, studies.md]
  - Understand my model: [assess.md, diagnose.md, explain.md]
  - My model and data: [own_models.md, loading.md, forecasts.md]
  - More: [api.md, reproducibility.md, xaitimesynth.md, code.md]
  - Reports:
      - reports/shortcuts.md
      - reports/validity.md
      - reports/leaderboard.md
      - reports/class_effects.md
      - reports/published.md
      - reports/performance.md
