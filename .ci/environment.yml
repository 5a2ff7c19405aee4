name: halfstep-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22
  - clang-22  # This and the next have headers that clang-tidy needs.
  - llvm-openmp
  - ruff
  - mypy
  - shellcheck
