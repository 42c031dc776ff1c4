name: legere
channels:
  - conda-forge
dependencies:
  - gxx=14
  - cmake>=3.25
  - ninja
  - ccache
  - pkg-config
  - xtensor=0.27
  - xtensor-blas=0.23
  - xsimd
  # The default build of OpenBLAS runs a second thread pool beside OpenMP's.
  - openblas=*=*openmp*
  - onednn=3.13=omp*
  - range-v3=0.12
  - nlohmann_json=3
  - libutf8proc=2
  - zlib=1
  - libzip=1
  - libcurl=8
  - openmpi=5
  - cli11=2
  - catch2=3
  - clang-tools=22
  # For Clang's own headers, without which clang-tidy parses nothing.
  - clang-22
