# Included into llama.cpp's build by scripts/compile-llama. No line of llama.cpp is changed.

# Half of a full build is libraries that warmlane does not load.
set(LLAMA_BUILD_COMMON OFF)

# Points ggml's calls of `original` at warmlane_`kernel`, in `kernel`.cpp, which may pass them on.
function(put_in_front_of original kernel)
  target_sources(ggml-cpu PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${kernel}.cpp")
  set_property(
    SOURCE ggml/src/ggml-cpu/ggml-cpu.c TARGET_DIRECTORY ggml-cpu
    APPEND PROPERTY COMPILE_DEFINITIONS ${original}=warmlane_${kernel}
  )
endfunction()

function(add_kernels)
  if(NOT TARGET ggml-cpu) # GGML_CPU_ALL_VARIANTS makes one for each CPU instead.
    return()
  endif()
  put_in_front_of(ggml_compute_forward_flash_attn_ext attention)
  if(GGML_LLAMAFILE)
    put_in_front_of(llamafile_sgemm matmul)
  endif()
endfunction()

cmake_language(DEFER CALL add_kernels)
