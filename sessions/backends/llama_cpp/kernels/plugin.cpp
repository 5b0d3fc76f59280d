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

// ggml plans each run of a graph on the thread that starts it. The other threads learn the choice
// from the result's `extra`, a pointer that the CPU back end uses only for weights.
struct Choice {
    int32_t kernel;
    int32_t threads;  // 0 leaves the op to ggml.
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

    bool work_size(int threads, const ggml_tensor* op, size_t& size) override {
        int64_t scratch;
        int index = choose(op, threads, scratch);
        Choice choice = index < 0 ? Choice{} : Choice{index, threads};
        memcpy(&const_cast<ggml_tensor*>(op)->extra, &choice, sizeof choice);
        if (index < 0) return false;
        accepted_ops++;
        size = scratch;
        return true;
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        Choice choice;
        memcpy(&choice, &op->extra, sizeof choice);
        if (choice.threads) all[choice.kernel].run(op, choice.threads, params);
        return choice.threads;
    }
};

Kernels* const kernels = new Kernels[GGML_OP_COUNT];

// Stands in for the buffer type into which ggml repacks weights while a model loads.
struct Hook : extra_buffer_type {
    extra_buffer_type* repacker;

    explicit Hook(void* repacker) : repacker((extra_buffer_type*)repacker) {}

    // Weights that a kernel accepts are not repacked, so they stay in the mapped file.
    bool supports_op(ggml_backend_dev_t device, const ggml_tensor* op) override {
        int64_t scratch;
        return kernels[op->op].choose(op, 1, scratch) < 0 && repacker->supports_op(device, op);
    }

    tensor_traits* get_tensor_traits(const ggml_tensor* op) override {
        if (tensor_traits* of_repacked = repacker->get_tensor_traits(op)) return of_repacked;
        return kernels[op->op].all.empty() ? nullptr : &kernels[op->op];
    }
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void kernels_add(int op, Plan plan, Run run) { kernels[op].all.push_back({plan, run}); }

// Call it once, after adding the kernels. It changes one pointer, so graphs may be running.
EXPORT void kernels_install() {
    for (ggml_backend_buffer_type_t type : ggml_backend_cpu_get_extra_buffer_types()) {
        if (strcmp(ggml_backend_buft_name(type), "CPU_REPACK")) continue;
        __atomic_store_n(&type->context, new Hook(type->context), __ATOMIC_RELEASE);
    }
}

EXPORT void kernels_enable(bool enable) { is_enabled = enable; }

// How many ops of this thread's graphs the kernels have taken.
EXPORT int64_t kernels_accepted_ops() { return accepted_ops; }
