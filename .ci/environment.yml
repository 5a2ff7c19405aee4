name: halfstep-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22
  - ruff
  - mypy
  - shellcheck
