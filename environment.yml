name: halfstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=14
  - cmake
  - ninja
  - ccache
  - eigen
  - onednn=3.13.*=omp*
  - nlohmann_json
  - fmt
  - cli11
  - catch2=3
  - zlib
  - libpng
  - libjpeg-turbo
  - libexif
  - libsentencepiece
  - libcurl
  - openmpi
  - dlpack
