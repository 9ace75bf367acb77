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
            filters: ["!^_", "!^(as_source|function)$"]
            extensions: [docs/runtime_docs.py]
            docstring_section_style: list

nav:
  - index.md
  - Assess my model: [assess.md, own_models.md]
  - Load my data: [loading.md]
  - Benchmark my method:
      [tutorial.md, reading_scores.md, comparing.md, studies.md, data.md, real_data.md, audit.md]
  - Watch training: [lightning.md]
  - Explain a forecast: [forecasts.md]
  - Reports:
      - reports/leaderboard.md
      - reports/carry_over.md
      - reports/class_effects.md
      - reports/published.md
      - reports/performance.md
  - Reference:
      [attribution.md, metrics.md, presets.md, components.md, api.md, reproducibility.md,
       xaitimesynth.md, code.md]
