// Plugs the kernels into ggml's CPU back end, which offers each op to its "extra buffer types"
// before it runs its own code. This is the only translation unit.

#include "attention.h"
#include "matmul.h"

namespace {

// Whether the graphs that this thread starts use the kernels. Models in one process may differ.
thread_local bool is_enabled = false;
thread_local int64_t accepted_ops = 0;

template <class Kernel>
class Traits : public ggml::cpu::tensor_traits {
    // ggml plans each run of a graph on the thread that starts it. The other threads learn the plan
    // from the result's `extra`, which the CPU back end uses only for weights. It is null for a
    // declined op, and otherwise points into this array, at the planned number of threads.
    char plans[GGML_MAX_N_THREADS + 1];

    bool work_size(int threads, const ggml_tensor* op, size_t& size) override {
        bool accepts = is_enabled && !ggml_is_empty(op) && Kernel::supports(op);
        const_cast<ggml_tensor*>(op)->extra = accepts ? &plans[threads] : nullptr;
        if (!accepts) return false;
        accepted_ops++;
        Scratch scratch(nullptr, 0, threads);
        Kernel(op, scratch);
        size = scratch.needed();
        return true;
    }

    // OpenMP may supply fewer threads than planned.
    bool compute_forward(ggml_compute_params* thread, ggml_tensor* op) override {
        uintptr_t planned = (uintptr_t)op->extra - (uintptr_t)plans;
        if (planned >= sizeof plans) return false;
        Scratch scratch(thread->wdata, thread->ith, planned);
        Kernel(op, scratch).run(*thread);
        return true;
    }
};

class Plugin : public ggml::cpu::extra_buffer_type {
    Traits<attention::Attention> attention;
    Traits<matmul::Product> product;

    // Asked only about tensors in buffers of this type, and there are none.
    bool supports_op(ggml_backend_dev_t, const ggml_tensor*) override { return false; }

    ggml::cpu::tensor_traits* get_tensor_traits(const ggml_tensor* op) override {
        if (op->op == GGML_OP_FLASH_ATTN_EXT) return &attention;
        if (op->op == GGML_OP_MUL_MAT) return &product;
        return nullptr;
    }
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Call it once, while no graph is running.
EXPORT void kernels_install() {
    // Models choose buffers for their weights from a copy of the list, made at its first use. This
    // entry cannot allocate, so have the copy made without it.
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    void* copy_list = ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
    ((ggml_backend_dev_get_extra_bufts_t)copy_list)(ggml_backend_reg_dev_get(cpu, 0));

    static ggml_backend_buffer_type entry = {{}, nullptr, new Plugin};
    ggml_backend_cpu_get_extra_buffer_types().push_back(&entry);
}

EXPORT void kernels_enable(bool enable) { is_enabled = enable; }

// How many ops of this thread's graphs the kernels have taken.
EXPORT int64_t kernels_accepted_ops() { return accepted_ops; }
