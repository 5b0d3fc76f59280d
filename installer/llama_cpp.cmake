# Shortens the build of llama.cpp. CMake reads this file right after llama.cpp's project() line.

# The service loads only libllama and ggml's libraries.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)

# The service compiles libmtmd once a model needs it. Until then, the package has only its source.
foreach(part tools/mtmd vendor/hash vendor/miniaudio vendor/sheredom vendor/stb src)
    install(DIRECTORY ${PROJECT_SOURCE_DIR}/${part}/ DESTINATION llama_cpp/mtmd-source/${part}
        FILES_MATCHING REGEX "\\.h$|/(tools|vendor)/(mtmd|hash)/.*\\.c(pp)?$")
endforeach()

function(sessions_shorten_build)
    set_target_properties(vendor-hash PROPERTIES EXCLUDE_FROM_ALL ON)
    # Beside a GPU's short steps, the time spent in libllama would count.
    if(NOT SESSIONS_QUICK_BUILD)
        return()
    endif()

    # ggml does the arithmetic, and keeps its flags. So do the parts of libllama that run in every
    # step, or that loop over the vocabulary.
    set(hot llama-batch.cpp llama-context.cpp llama-graph.cpp llama-hparams.cpp llama-kv-cache.cpp
        llama-vocab.cpp unicode.cpp)
    get_target_property(cold llama SOURCES)
    list(REMOVE_ITEM cold ${hot})
    set_target_properties(llama PROPERTIES SOURCES "${cold}")
    list(TRANSFORM hot PREPEND "${PROJECT_SOURCE_DIR}/src/")
    add_library(llama-hot OBJECT ${hot})
    set_target_properties(llama-hot PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_STANDARD 17)
    target_include_directories(llama-hot PRIVATE $<TARGET_PROPERTY:llama,INCLUDE_DIRECTORIES>)
    target_compile_definitions(llama-hot PRIVATE $<TARGET_PROPERTY:llama,COMPILE_DEFINITIONS>)
    # As link options they come first, so the linker keeps their optimised copies of templates.
    target_link_options(llama PRIVATE $<TARGET_OBJECTS:llama-hot>)
    add_dependencies(llama llama-hot)

    # The rest loads models and describes their graphs. It gets a few large, unoptimised units.
    target_compile_options(llama PRIVATE -O0)
    # Some files use the same static names, so check the build after changing this size.
    set_target_properties(llama PROPERTIES UNITY_BUILD_BATCH_SIZE 64)
    list(FILTER cold INCLUDE REGEX "^[^/]+\\.cpp$")
    list(REMOVE_ITEM cold llama-kv-cache-dsv4.cpp)  # Its static names clash with its model's.
    list(TRANSFORM cold PREPEND "${PROJECT_SOURCE_DIR}/src/")
    set_source_files_properties(${cold} TARGET_DIRECTORY llama PROPERTIES
        SKIP_UNITY_BUILD_INCLUSION OFF)
endfunction()

# The targets exist only once llama.cpp's own file has been read.
cmake_language(DEFER CALL sessions_shorten_build)
