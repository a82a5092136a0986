# `make docs` builds the manual into build/docs, and fails on a dead link, a dead anchor or a page that the nav lacks.
site_name: Headway
site_description: An OpenAI-compatible LLM server whose requests have priorities
site_dir: build/docs
use_directory_urls: false # so that the pages also open from disk
strict: true

theme:
  name: readthedocs
  highlightjs: false # it would be loaded from a CDN
extra_css:
  - tables.css

validation:
  omitted_files: warn
  not_found: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - quickstart.md
      - hardware.md
      - migrating.md
      - upgrading.md
  - Guides:
      - agents.md
      - scheduling.md
      - live-view.md
      - tracing.md
      - keys.md
      - batch-api.md
      - batch.md
      - tools.md
      - responses.md
      - structured-output.md
      - images.md
      - embeddings.md
      - prefix-caching.md
      - kv-cache.md
      - speculation.md
      - quantization.md
      - gguf.md
      - lora.md
      - operations.md
      - store.md
      - docker.md
      - kubernetes.md
      - cuda.md
      - gpu-check.md
      - scaling.md
      - bench.md
  - Reference:
      - serving.md
      - api.md
      - anthropic.md
      - metrics.md
      - python.md
      - models.md
      - chat-templates.md
      - performance.md
      - glossary.md
  - Internals:
      - architecture.md
      - kernels.md
