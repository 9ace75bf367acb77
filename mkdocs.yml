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
  - Understand my model: [diagnose.md, explain.md, assess.md]
  - My model and data: [own_models.md, loading.md, forecasts.md]
  - Data with a known answer: [data.md, presets.md, components.md]
  - Watch training: [lightning.md]
  - Benchmark methods: [tutorial.md, comparing.md, studies.md]
  - Reference: [attribution.md, metrics.md, api.md, reproducibility.md, xaitimesynth.md, code.md]
  - Reports:
      - reports/shortcuts.md
      - reports/validity.md
      - reports/leaderboard.md
      - reports/class_effects.md
      - reports/published.md
      - reports/performance.md
