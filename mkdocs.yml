site_name: paddletrainer
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc:
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode
hooks: [docs/zh/search_terms.py]
exclude_docs: |
  *.py
  __pycache__/
plugins:
  - search:
      # Japanese makes the index keep Chinese characters. Chinese itself needs a library that browsers lack.
      lang: [en, ja]
      min_search_length: 2
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
nav:
  - Start: index.md
  - Moving from PaddleNLP: migrating.md
  - Moving from PaddleFormers: paddleformers.md
  - Upgrading: upgrading.md
  - 简体中文:
      - 快速开始: zh/index.md
      - 从 PaddleNLP 迁移: zh/migrating.md
      - 从 PaddleFormers 迁移: zh/paddleformers.md
  - The Trainer:
      - Your own model: own-model.md
      - Callbacks: callbacks.md
      - Optimizers: optimizers.md
      - LoRA and new tokens: lora.md
      - Quantization: quantization.md
      - Gradients and memory: gradients.md
      - Mixed precision: precision.md
      - Parallel layouts: parallel.md
      - Checkpoints: checkpoints.md
      - Stopping and failing: stopping.md
      - Failures and restarts: failures.md
      - Tracking: tracking.md
  - Language models:
      - Models: models.md
      - Mixtures of experts: experts.md
      - Long contexts: long-contexts.md
      - Fine-tuning and DPO: recipes.md
      - From Python: python.md
      - Classifiers and reward models: classifiers.md
      - Data files: data.md
      - Rows and conversations: conversations.md
      - Pretraining: pretraining.md
      - Check: check.md
      - Evaluation by generation: generation-metrics.md
      - Generate and export: commands.md
  - Reference:
      - Arguments: arguments.md
      - API: api.md
      - Performance: performance.md
      - Limits: limits.md
  - Development:
      - Architecture: architecture.md
      - Adding a family: adding-a-family.md
      - Adding a recipe: adding-a-recipe.md
      - Testing: testing.md
      - The simulator: simulator.md
