// Plugs the kernels into ggml's CPU back end, which offers each op to its "extra buffer types"
// before it runs its own code.

#include <cstring>

#include "ggml_internal.h"

using ggml::cpu::extra_buffer_type;
using ggml::cpu::tensor_traits;

// The bytes of scratch memory that the kernel needs for the op, or -1 if it declines.
using Plan = int64_t (*)(const ggml_tensor* op, int64_t threads);
using Run = int64_t (*)(const ggml_tensor* op, int64_t planned_threads, ggml_compute_params*);

namespace {

// Whether this thread's graphs and models use the kernels. Models in one process may differ.
thread_local bool is_enabled = false;
thread_local int64_t accepted_ops = 0;

struct Kernel {
    Plan plan;
    Run run;
};

// The kernels for one kind of op.
struct Kernels : tensor_traits {
    std::vector<Kernel> all;

    // The index of the kernel that accepts the op, or -1.
    int choose(const ggml_tensor* op, int threads, int64_t& scratch) const {
        if (!is_enabled || ggml_is_empty(op)) return -1;
        for (size_t i = 0; i < all.size(); i++) {
            if ((scratch = all[i].plan(op, threads)) >= 0) return i;
        }
        return -1;
    }

    // ggml plans each run of a graph on the thread that starts it. The other threads learn the
    // plan from the result's `extra`, which the CPU back end uses only for weights.
    bool work_size(int threads, const ggml_tensor* op, size_t& size) override {
        int64_t scratch;
        intptr_t index = choose(op, threads, scratch);
        const_cast<ggml_tensor*>(op)->extra = index < 0 ? nullptr : (void*)(index << 32 | threads);
        if (index < 0) return false;
        accepted_ops++;
        size = scratch;
        return true;
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        intptr_t plan = (intptr_t)op->extra;
        if (plan) all[plan >> 32].run(op, (int32_t)plan, params);
        return plan;
    }
};

Kernels* const kernels = new Kernels[GGML_OP_COUNT];

struct Hook : extra_buffer_type {
    // Asked only about tensors in buffers of this type, and there are none.
    bool supports_op(ggml_backend_dev_t, const ggml_tensor*) override { return false; }

    tensor_traits* get_tensor_traits(const ggml_tensor* op) override {
        return kernels[op->op].all.empty() ? nullptr : &kernels[op->op];
    }
};

// While a model loads, ggml copies some weights into a layout of its own. This wrapper keeps it
// from those that a kernel accepts, so they stay in the mapped file.
struct Repacker : extra_buffer_type {
    extra_buffer_type* original;

    explicit Repacker(void* original) : original((extra_buffer_type*)original) {}

    bool supports_op(ggml_backend_dev_t device, const ggml_tensor* op) override {
        int64_t scratch;
        return kernels[op->op].choose(op, 1, scratch) < 0 && original->supports_op(device, op);
    }

    tensor_traits* get_tensor_traits(const ggml_tensor* op) override {
        return original->get_tensor_traits(op);
    }
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void kernels_add(int op, Plan plan, Run run) { kernels[op].all.push_back({plan, run}); }

// Call it once, after adding the kernels, while no graph is running.
EXPORT void kernels_install() {
    // Models choose buffers for their weights from a copy of the list, made at its first use. The
    // hook cannot allocate, so have the copy made without it.
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    void* copy_list = ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
    auto copy = ((ggml_backend_dev_get_extra_bufts_t)copy_list)(ggml_backend_reg_dev_get(cpu, 0));
    for (; *copy; copy++) {
        bool repacks = !strcmp(ggml_backend_buft_name(*copy), "CPU_REPACK");
        if (repacks) (*copy)->context = new Repacker((*copy)->context);
    }

    static ggml_backend_buffer_type entry = {{}, nullptr, new Hook};
    ggml_backend_cpu_get_extra_buffer_types().push_back(&entry);
}

EXPORT void kernels_enable(bool enable) { is_enabled = enable; }

// How many ops of this thread's graphs the kernels have taken.
EXPORT int64_t kernels_accepted_ops() { return accepted_ops; }
