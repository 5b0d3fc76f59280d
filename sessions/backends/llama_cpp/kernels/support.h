// What the kernels share: tensor addressing, scratch memory and the division of work.
#pragma once

#include <type_traits>

#include "ggml_internal.h"
#include "simd.h"

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
INLINE T* row_of(const ggml_tensor* tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    const size_t* stride = tensor->nb;
    return (T*)((char*)tensor->data + i1 * stride[1] + i2 * stride[2] + i3 * stride[3]);
}

// Whether the tensor has this type, in ggml's usual layout, with no gaps within a row.
inline bool has_rows_of(const ggml_tensor* tensor, ggml_type type) {
    return tensor->type == type && tensor->nb[0] == ggml_type_size(type);
}

// Calls `run` with `count`, which is from 1 to MOST, as a compile-time constant.
template <int MOST, class Run>
INLINE void with_constant(int count, Run run) {
    if (count == MOST) run(std::integral_constant<int, MOST>{});
    else if constexpr (MOST > 1) with_constant<MOST - 1>(count, run);
}

// Arrays for several threads or tasks.
template <class T>
struct Arrays {
    intptr_t first, stride;
    T* operator[](int index) const { return (T*)(first + index * stride); }
};

// Hands out parts of ggml's work buffer to one thread. With no buffer, it only adds up their sizes.
class Scratch {
  public:
    const int threads;

    Scratch(void* buffer, int thread, int threads)
        : threads(threads), thread(thread), next(round_up((intptr_t)buffer, CACHE_LINE)) {}

    template <class T>
    Arrays<T> arrays(int count, int64_t length) {
        Arrays<T> taken{next, round_up(length * sizeof(T), CACHE_LINE) + GAP};
        next += count * taken.stride;
        return taken;
    }

    template <class T>
    T* shared(int64_t length) { return arrays<T>(1, length)[0]; }

    template <class T>
    T* own(int64_t length) { return arrays<T>(threads, length)[thread]; }

    size_t needed() const { return next - GAP + CACHE_LINE; }

  private:
    // A core prefetches past the end of its array, and would take lines that another is writing.
    static constexpr int GAP = 4096 + 256;
    int thread;
    intptr_t next;
};

// Runs tasks 0 to count - 1, each on whichever thread is free. All threads must call it, and a
// barrier must come before the next call.
template <class Run>
INLINE void share_tasks(const ggml_compute_params& thread, int count, Run run) {
    bool has_queue = count > thread.nth;
    if (has_queue) {
        if (thread.ith == 0) ggml_threadpool_chunk_set(thread.threadpool, thread.nth);
        ggml_barrier(thread.threadpool);
    }
    for (int task = thread.ith; task < count;) {
        run(task);
        task = has_queue ? ggml_threadpool_chunk_add(thread.threadpool, 1) : count;
    }
}
