site_name: Roundel
site_dir: build/site
strict: true
# Pages stay files, so that a relative link means the same here as in the repository.
use_directory_urls: false
hooks: [scripts/mkdocs_hooks.py]
theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another site.
validation:
  omitted_files: warn
  absolute_links: warn
  anchors: warn

# The hooks give the site the repository's layout, so these paths start at its root.
nav:
  - Roundel: README.md
  - Contents: docs/index.md
  - Start:
      - docs/start/install.md
      - docs/start/tutorial.md
      - docs/start/horovod.md
  - Training:
      - docs/guides/training.md
      - docs/guides/sharded-optimizer.md
      - docs/guides/compression.md
      - docs/guides/non-finite.md
      - docs/guides/batch-norm.md
      - docs/guides/adasum.md
  - Frameworks:
      - docs/guides/collectives.md
      - docs/guides/torch-distributed.md
      - docs/guides/recipes.md
      - docs/guides/tensorflow.md
      - docs/guides/keras.md
      - docs/guides/jax.md
  - Running jobs:
      - docs/guides/launching.md
      - docs/guides/clusters.md
      - docs/guides/ray.md
      - docs/guides/spark.md
      - docs/guides/elastic.md
      - docs/guides/gpus.md
      - docs/guides/networks.md
      - docs/guides/monitoring.md
      - docs/guides/timeline.md
  - Troubleshooting:
      - docs/guides/troubleshooting.md
      - docs/guides/failures.md
      - docs/guides/doctor.md
  - Performance:
      - docs/guides/performance.md
      - docs/guides/tuning.md
      - docs/guides/scale.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/cpp.md
      - docs/reference/commands.md
      - docs/reference/settings.md
      - docs/reference/horovodrun.md
      - docs/reference/formats.md
      - SECURITY.md
      - CHANGELOG.md
  - Developers:
      - docs/developers/architecture.md
      - docs/developers/adding-an-algorithm.md
      - docs/developers/adding-a-fabric.md
      - docs/developers/adding-a-framework.md
      - docs/developers/adding-a-launcher-backend.md
      - CONTRIBUTING.md
