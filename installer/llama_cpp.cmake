# Shortens the build of llama.cpp. CMake reads this file right after llama.cpp's project() line.

# The service loads only libllama and ggml's libraries.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)

function(sessions_shorten_build)
    set_target_properties(vendor-hash PROPERTIES EXCLUDE_FROM_ALL ON)
    # Beside a GPU's short steps, the time spent in libllama would count.
    if(NOT SESSIONS_QUICK_BUILD)
        return()
    endif()

    # ggml does the arithmetic, and keeps its flags. Most of libllama only loads models and
    # describes their graphs, so it is compiled without optimisation and in a few large units.
    get_target_property(cold llama SOURCES)
    list(FILTER cold INCLUDE REGEX "^[^/]+\\.cpp$")
    target_compile_options(llama PRIVATE -O0)
    set_target_properties(llama PROPERTIES UNITY_BUILD_BATCH_SIZE 64)

    # These parts loop over tokens, KV cache cells or the vocabulary.
    set(hot llama-batch.cpp llama-kv-cache.cpp llama-vocab.cpp unicode.cpp)
    # The last file's static names clash with those of its model.
    list(REMOVE_ITEM cold ${hot} llama-kv-cache-dsv4.cpp)
    list(TRANSFORM hot PREPEND "${PROJECT_SOURCE_DIR}/src/")
    list(TRANSFORM cold PREPEND "${PROJECT_SOURCE_DIR}/src/")
    set_source_files_properties(${hot} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O2)
    set_source_files_properties(${cold} TARGET_DIRECTORY llama PROPERTIES
        SKIP_UNITY_BUILD_INCLUSION OFF)
endfunction()

# The targets exist only once llama.cpp's own file has been read.
cmake_language(DEFER CALL sessions_shorten_build)
