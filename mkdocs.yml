site_name: pyromix
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - data.md
  - models.md
  - outcomes.md
  - covariates.md
  - trials.md
  - events.md
  - groups.md
  - subtypes.md
  - images.md
  - ppca.md
  - inference.md
  - diagnostics.md
  - arviz.md
  - choosing.md
  - geometry.md
  - command_line.md
  - scale.md
  - leaspy.md
  - lme4.md
  - jmbayes2.md
  - lcmm.md
  - benchmarks.md
  - api.md
  - architecture.md
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: benchmarks/results
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            docstring_options:
              warnings: false
