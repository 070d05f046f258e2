site_name: rl_lightning
site_description: Deep reinforcement learning as PyTorch Lightning modules, tracked in MLflow.
site_dir: build/site
strict: true
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: |
  /repository/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/site_hooks.py]
watch: [src, examples]

theme:
  name: material
  font: false # the default fonts would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra:
  generator: false
extra_css: [style.css]

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
  - A Gymnasium env:
      - Your own environment: environments.md
      - A policy with no tuning: auto.md
      - Choosing an algorithm: algorithms.md
  - A GPU simulator:
      - Simulators: simulators.md
      - Robots and cameras: robots.md
      - Coming from rsl_rl: from-rsl-rl.md
  - A plant:
      - From a PID to a better controller: equipment.md
  - Logs:
      - Offline RL and imitation: logged-data.md
  - A game:
      - Multi-agent RL and self-play: multi-agent.md
  - Judge and improve:
      - Evaluation: evaluation.md
      - It does not learn: it-does-not-learn.md
      - Hyperparameter search: experiments.md
      - Fine-tuning: fine-tuning.md
      - Recipes: recipes.md
      - Coming from Stable-Baselines3: from-stable-baselines3.md
  - Run and deploy:
      - Tracking in MLflow: tracking.md
      - Checkpoints and resuming: reliability.md
      - Making it faster: performance.md
      - GPUs, DDP and Docker: scaling.md
      - Deployment: deployment.md
  - Change the code:
      - Extending: extending.md
      - Architecture: architecture.md
      - Contributing: contributing.md
  - Reference:
      - Commands: commands.md
      - Configuration: configuration.md
      - Python API: api.md
      - Glossary: glossary.md
      - Results: results.md
      - Changelog: repository/CHANGELOG.md
