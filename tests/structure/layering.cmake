# Fails if a header under ${ROOT}/include/legere includes a folder that is not on a lower layer.
cmake_minimum_required(VERSION 4.4)

# Lowest first. Folders on one layer never include each other.
set(layers
  "core"
  "backend"
  "text|checkpoint|data"
  "nn|augment"
  "task"
  "encoders|heads|losses|optimizers|long_input"
  "train"
  "pipeline"
  "report")
# Everything else reaches a backend through a template argument.
set(may_name_a_backend pipeline/defaults.hpp)

# Sets `folder` and `layer` (-1 if it has none) for a path below include/legere.
function(place path)
  string(REGEX MATCH "^backend/[^/]+/|^[^/]+/" folder "${path}")
  set(layer -1)
  foreach(names IN LISTS layers)
    if(path MATCHES "^(${names})/" AND NOT path MATCHES "\\.\\./")
      list(FIND layers "${names}" layer)
    endif()
  endforeach()
  return(PROPAGATE folder layer)
endfunction()

file(GLOB_RECURSE headers RELATIVE "${ROOT}/include/legere" "${ROOT}/include/legere/*")
list(REMOVE_ITEM headers legere.hpp)
if(NOT headers)
  message(FATAL_ERROR "no headers under ${ROOT}/include/legere")
endif()

foreach(header IN LISTS headers)
  place(${header})
  set(own_folder "${folder}")
  set(own_layer ${layer})
  if(layer EQUAL -1)
    message(SEND_ERROR "${header} is in no known layer")
  endif()
  file(STRINGS "${ROOT}/include/legere/${header}" lines REGEX "^ *# *include *(\"|<legere)")
  foreach(line IN LISTS lines)
    if(NOT line MATCHES "^#include \"legere/([^\"]+)\"")
      message(SEND_ERROR "${header} must spell this as \"legere/<folder>/<file>\": ${line}")
      continue()
    endif()
    set(included "${CMAKE_MATCH_1}")
    place(${included})
    if(folder STREQUAL own_folder AND NOT layer EQUAL -1)
      continue()
    endif()
    if(layer EQUAL -1 OR NOT layer LESS own_layer
       OR (folder MATCHES "^backend/" AND NOT header IN_LIST may_name_a_backend))
      message(SEND_ERROR "${header} may not include ${included}")
    endif()
  endforeach()
endforeach()
