site_name: mixedstate
site_description: Mixed-state Markov random fields on JAX
theme:
  font: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/installed]
          options:
            extensions: [scripts/public_names.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            show_root_heading: true
            show_source: false
            members_order: source
nav:
  - Quick start: index.md
  - Which model: models.md
  - Tutorials: [tutorials/define.md, tutorials/verify.md, tutorials/video.md, tutorials/areal.md, tutorials/rain.md]
  - How to: [engines.md, fitting.md, regression.md, realism.md, extending.md, scaling.md]
  - Reference: [theory.md, methods.md, formats.md, commands.md, api.md, benchmarks.md]
