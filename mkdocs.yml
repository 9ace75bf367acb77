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
  - Begin here: [tutorial.md, reading_scores.md, own_models.md, loading.md]
  - Data: [data.md, components.md, presets.md, real_data.md, audit.md]
  - Scoring: [attribution.md, metrics.md, comparing.md, lightning.md, studies.md]
  - Evidence: [reports/leaderboard.md, reports/published.md, reports/class_effects.md, reports/performance.md]
  - Reference: [api.md, reproducibility.md, xaitimesynth.md, code.md]
