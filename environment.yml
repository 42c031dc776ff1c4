name: legere
channels:
  - conda-forge
dependencies:
  - gxx=16
  - cmake>=4.4
  - ninja
  - ccache
  - pkg-config
  - xtensor=0.27
  - xtensor-blas=0.23
  # The newest that xtensor 0.27 accepts.
  - xsimd=13.2
  # The default build of OpenBLAS runs a second thread pool beside OpenMP's.
  - openblas=*=*openmp*
  - onednn=3.13=omp*
  - nlohmann_json=3.12
  - libutf8proc=2.11
  - zlib=1.3
  - libzip=1.12
  - libcurl=8
  - openmpi=5
  - cli11=2.7
  - catch2=3.16
  - clang-tools=22
  # For Clang's own headers, without which clang-tidy parses nothing.
  - clang-22
