# Included into llama.cpp's build by scripts/compile-llama. No line of llama.cpp is changed.

# Half of a full build is libraries that warmlane does not load.
set(LLAMA_BUILD_COMMON OFF)

# Points ggml's one call of its flash attention at ours.
function(use_warmlane_attention)
  target_sources(ggml-cpu PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/attention.cpp")
  set_property(
    SOURCE ggml/src/ggml-cpu/ggml-cpu.c TARGET_DIRECTORY ggml-cpu
    APPEND PROPERTY COMPILE_DEFINITIONS ggml_compute_forward_flash_attn_ext=warmlane_attention
  )
endfunction()
cmake_language(DEFER CALL use_warmlane_attention)
