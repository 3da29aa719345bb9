# Included into llama.cpp's build by compile-llama, to make it quicker. No line of it is changed.

# Half of a full build is libraries that warmlane does not load.
set(LLAMA_BUILD_COMMON OFF)

# Only the code that runs for each token is optimized. The rest loads a model, describes the graph of
# one of some 150 architectures, or is never called. Files are compiled together, since most of the
# remaining time would go to their headers.
function(optimize_less)
  set(hot "^(llama-(batch|context|graph|hparams|kv-cache|kv-cache-iswa|memory-recurrent|vocab)|unicode)\\.cpp$")
  get_target_property(sources llama SOURCES)
  get_target_property(folder llama SOURCE_DIR)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    # Some architectures give their private names to others too, so they are kept in two groups.
    if(source MATCHES ${hot})
      set(group hot)
    elseif(source MATCHES "models/[a-f][^/]*$|models/modern-bert")
      set(group graphs)
    elseif(source MATCHES "models/[^/]*$")
      set(group more-graphs)
    else()
      set(group cold)
    endif()
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${folder}")
    string(APPEND ${group}-text "#include \"${source}\"\n")
  endforeach()

  # The hot file comes first, so the linker keeps the optimized copy of each inline function.
  set_target_properties(llama PROPERTIES SOURCES "" UNITY_BUILD OFF)
  foreach(group IN ITEMS hot cold graphs more-graphs)
    set(file "${CMAKE_CURRENT_BINARY_DIR}/llama-${group}.cpp")
    file(WRITE "${file}" "${${group}-text}")
    target_sources(llama PRIVATE "${file}")
    set_source_files_properties(
      "${file}" TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS $<IF:$<STREQUAL:${group},hot>,-O1,-O0>
    )
  endforeach()

  set_source_files_properties(
    ggml/src/ggml-backend-meta.cpp ggml/src/ggml-backend-reg.cpp ggml/src/ggml-opt.cpp
    TARGET_DIRECTORY ggml-base PROPERTIES COMPILE_OPTIONS -O0
  )
  set_source_files_properties(ggml/src/gguf.cpp TARGET_DIRECTORY ggml-base PROPERTIES COMPILE_OPTIONS -O1)
endfunction()

cmake_language(DEFER CALL optimize_less)
