site_name: pcdet
site_description: LiDAR 3D detection in which nothing goes wrong silently
site_dir: build/manual
strict: true
hooks: [manual/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_", "^__call__$"]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
not_in_nav: /code/**

nav:
  - Home: index.md
  - Getting started:
      - tutorial.md
      - starter.md
      - from-openpcdet.md
      - troubleshooting.md
      - changelog.md
  - Data:
      - custom-data.md
      - label-formats.md
      - kitti.md
      - nuscenes.md
      - waymo.md
      - argoverse2.md
      - once.md
      - sequences.md
      - cameras.md
      - data-folders.md
  - Training and using models:
      - commands.md
      - configs.md
      - models.md
      - virconv.md
      - fusion.md
      - guard.md
      - gpu.md
      - distributed.md
      - inference.md
      - recordings.md
      - tracking.md
      - onnx.md
      - performance.md
  - Extending:
      - contributing.md
      - life-of-a-batch.md
      - adding-a-model.md
      - porting-a-fork.md
      - adding-data.md
      - python.md
      - sparse.md
      - architecture.md
  - Reference:
      - reference/config-keys.md
      - reference/flags.md
