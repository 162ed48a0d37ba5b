site_name: jaxkf
site_description: Differentiable Kalman filters and task-parameterized mixtures on JAX
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            heading_level: 3
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - index.md
  - Guides: [state-space.md, fitting.md, data.md, mixtures.md, movements.md, plots.md, files.md, devices.md]
  - Help: [choosing.md, coming-from.md, troubleshooting.md, limits.md]
  - Reference: [conventions.md, equations.md, performance.md, api.md, architecture.md]
