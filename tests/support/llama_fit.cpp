// Lets Python call llama.cpp's own fit, and ask llama.cpp what any placement would allocate.

#include "common.h"
#include "fit.h"

llama_model* common_model_load(const std::vector<std::string>& paths, const llama_model_params& params) {
    return llama_model_load_from_file(paths[0].c_str(), params);
}

extern "C" int fit(const char* path, llama_model_params* model, llama_context_params* context) {
    static std::vector<float> split(llama_max_devices());
    static std::vector<llama_model_tensor_buft_override> overrides(llama_max_tensor_buft_overrides());
    std::fill(split.begin(), split.end(), 0);
    overrides[0] = {};
    std::vector<size_t> margins(split.size(), 1 << 30);
    return common_fit_params({path}, model, context, split.data(), overrides.data(), margins.data(),
                             4096, nullptr, GGML_LOG_LEVEL_ERROR);
}

// Writes the bytes of weights, and of everything, for each card and then for the host.
extern "C" void measure(const char* path, llama_model_params* model, llama_context_params* context,
                        size_t* weights, size_t* total) {
    std::vector<ggml_backend_dev_t> devices;
    uint32_t unused;
    for (auto& each : common_get_device_memory_data({path}, model, context, devices, unused, unused,
                                                    unused, unused, GGML_LOG_LEVEL_ERROR)) {
        *weights++ = each.model;
        *total++ = each.model + each.context + each.compute;
    }
}
