// The parts of ggml's internal interface that the hook uses. Its headers are not installed, and
// these layouts hold only for the release that build.py names.
#pragma once

#include <vector>

#include "ggml-cpu.h"

struct ggml_compute_params;

// From ggml-backend-impl.h.
struct ggml_backend_buffer_type {
    void* functions[8];
    ggml_backend_dev_t device;
    void* context;
};

// From traits.h.
namespace ggml::cpu {

class tensor_traits {
  public:
    virtual ~tensor_traits();
    virtual bool work_size(int threads, const ggml_tensor* op, size_t& size) = 0;
    virtual bool compute_forward(ggml_compute_params* params, ggml_tensor* op) = 0;
};

class extra_buffer_type {
  public:
    virtual ~extra_buffer_type();
    virtual bool supports_op(ggml_backend_dev_t device, const ggml_tensor* op) = 0;
    virtual tensor_traits* get_tensor_traits(const ggml_tensor* op) = 0;
};

}  // namespace ggml::cpu

std::vector<ggml_backend_buffer_type_t>& ggml_backend_cpu_get_extra_buffer_types();
