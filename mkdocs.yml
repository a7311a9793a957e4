site_name: callback_trainer
site_dir: build/site
strict: true
exclude_docs: "*.py"
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - tutorial.md
  - How to:
      - how-to/change-the-loop.md
      - how-to/research.md
      - how-to/experiments.md
      - how-to/language-models.md
      - how-to/machines.md
  - Topics:
      - callbacks.md
      - loop.md
      - optimizers.md
      - evaluation.md
      - config.md
      - checkpoints.md
      - unattended.md
      - processes.md
      - devices.md
      - language-models.md
      - language-data.md
      - preferences.md
      - built-in-callbacks.md
      - other-trainers.md
      - debugging.md
      - tested.md
      - performance.md
      - architecture.md
  - Reference:
      - reference/trainer.md
      - reference/config.md
      - reference/callbacks.md
      - reference/api.md
      - reference/commands.md
