site_name: agentfault
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
hooks: [scripts/mkdocs_hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_"]
markdown_extensions: [admonition, pymdownx.superfences]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - README.md
  - tutorial.md
  - How to:
      - own-tasks.md
      - models.md
      - own-faults.md
      - own-guards.md
      - server.md
      - teams.md
      - campaigns.md
      - cluster.md
      - results.md
      - search.md
      - expectations.md
      - explorer.md
      - lecturer.md
  - Concepts and methods:
      - overview.md
      - faults.md
      - api-faults.md
      - guards.md
      - agents.md
      - tasks.md
      - chat-formats.md
      - outcomes.md
      - statistics.md
      - engine.md
      - study.md
      - store.md
      - limits.md
  - reference.md
