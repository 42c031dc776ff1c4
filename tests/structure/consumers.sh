#!/usr/bin/env bash
# Gets legere in every documented way, outside the checkout, and runs the main job with it. The argument is the
# archive from `./run package`; `./run consumers` passes it.
set -euo pipefail

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
models=$root/tests/fixtures/models
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -xf "$1" -C "$work"
archive=$(echo "$work"/legere-*)

# The main job must print the gold answer, and whatever else is given.
answers() {
  diff <("$1" "$models/bert" "$models/span.jsonl" "$(mktemp -d -p "$work")") <(printf '%s\n' "the red café" "${@:2}")
}

# Configures a consumer with the manual's block of CMake that holds these words.
configure_with() {
  awk -v words="$1" '/^```/ { if (index(block, words)) printf "%s", block; block = ""; inside = /cmake/; next }
                     inside { block = block $0 "\n" }' "$root"/docs/*.md >way.cmake
  [[ -s way.cmake ]]
  rm -rf ../built
  cmake -S . -B ../built "${@:2}" >/dev/null
}

build_with() {
  configure_with "$@"
  cmake --build ../built >/dev/null
}

# The first command in a page of the manual that starts with this word.
documented() { sed -e ':a' -e '/\\$/{N;s/\\\n//;ba' -e '}' "$root/docs/$1" | grep "^$2 " | sed -n 1p; }

archived_program() {
  env -i "$archive/bin/legere" train --model "$models/bert" --data "$models/span.jsonl" --out "$work/trained" \
    --epochs 40 --learning-rate 5e-3 --dropout 0 >/dev/null
  env -i "$archive/bin/legere" predict --model "$work/trained" --data "$models/span.jsonl" | grep '"the red café"' >/dev/null
  if ldd "$archive/bin/legere" | grep -F "$root"; then return 1; fi
  # AVX-512 may appear only in the kernels that are chosen after asking the processor.
  objdump -dC "$archive/bin/legere" |
    awk '/>:$/ { chosen = /^[0-9a-f]+ <void legere::cpu::(Bf16|Vnni)Sums::run</ }
         /%zmm|%k[1-7]|vpdp/ && !chosen { stray = 1 } END { exit stray }'
}

installed_package() {
  build_with "find_package(legere REQUIRED)" -D legere_ROOT="$archive"
  answers ../built/app optimised
}

fetched_from_git() {
  git init --quiet --initial-branch main "$work/repository"
  cp -r "$root"/{CMakeLists.txt,cmake,include,single_include} "$work/repository"
  git -C "$work/repository" add .
  git -C "$work/repository" -c user.name=test -c user.email= commit --quiet --message "The working tree"
  build_with FetchContent -D LEGERE_URL="file://$work/repository" -D CMAKE_BUILD_TYPE=Debug -D CMAKE_CXX_FLAGS=-DIN_PARTS
  answers ../built/app
}

subdirectory_with_precompiled() {
  ln -s "$work/repository" legere
  build_with add_subdirectory
  answers ../built/app optimised
}

single_header() {
  cp "$root/single_include/legere.hpp" .
  if grep -E '^ *# *define' legere.hpp | grep -v LEGERE_LOAD; then return 1; fi
  grep -q '^#undef LEGERE_LOAD' legere.hpp
  local line warnings="-Wall -Wextra -Wpedantic -Werror"
  line=$(documented library.md g++)
  eval "${line/main.cpp/main.cpp other.cpp $warnings}"
  answers ./a.out optimised
}

single_header_with_clang() {
  local clang flags=(-std=c++23 -fopenmp -march=x86-64-v3 -I. -Wall -Wextra -Wpedantic -Werror -fsyntax-only)
  clang=$(command -v clang++-22) || { echo "   skipped: there is no clang++-22" && return; }
  "$clang" "${flags[@]}" -isystem "$(dirname "$clang")/../include" -DLEGERE_WITH_{CURL,OPENSSL,ONEDNN} main.cpp
}

single_header_with_nvcc() {
  nvcc --version 2>/dev/null | grep -E 'release 1[3-9]' >/dev/null || { echo "   skipped: there is no nvcc 13" && return; }
  printf '#define LEGERE_CUDA_IMPLEMENTATION\n#include <legere.hpp>\n' >legere.cu
  eval "$(documented gpu.md nvcc)"
  nm -C legere.o | grep ' T legere::gpu::open' >/dev/null
  configure_with "COMPONENTS cuda" -D legere_ROOT="$archive"
}

# Runs checks one after another, in a copy of the consumer.
lane() {
  cd "$(mktemp -d -p "$work")"
  cp -r "$root/tests/structure/consumer" .
  cd consumer
  for check in "$@"; do
    echo "== $check"
    "$check"
  done
}

lane installed_package fetched_from_git subdirectory_with_precompiled &
with_cmake=$!
lane archived_program single_header single_header_with_clang single_header_with_nvcc &
without_cmake=$!
failed=0
for job in $with_cmake $without_cmake; do wait "$job" || failed=1; done
((failed == 0))
echo "== every way passed"
