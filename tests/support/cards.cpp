// Made-up graphics cards for ggml. They keep their memory apart, count it, and compute on the CPU.

#include <sys/mman.h>

#include <string>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"

namespace {

struct Card {
    std::string name;
    size_t size, used;
    ggml_backend_device device;
    ggml_backend_buffer_type memory;
};

Card cards[4];
size_t card_count;
size_t hidden;  // Bytes that look free on each card, and cannot be allocated.
ggml_backend_reg registry;
ggml_guid guid = {1};

Card& card_of(ggml_backend_dev_t device) { return *(Card*)device->context; }

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    Card& card = card_of(type->device);
    if (card.used + size + hidden > card.size) {
        GGML_LOG_ERROR("%s: allocating %zu bytes: out of memory\n", __func__, size);
        return nullptr;
    }
    card.used += size;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(data, size);
    buffer->buft = type;
    buffer->iface.free_buffer = [](ggml_backend_buffer_t buffer) {
        card_of(buffer->buft->device).used -= buffer->size;
        munmap(buffer->context, buffer->size);
    };
    return buffer;
}

ggml_backend_t start(ggml_backend_dev_t device, const char*) {
    auto backend = new ggml_backend{&guid, {}, device, ggml_backend_cpu_init()};
    ggml_backend_cpu_set_n_threads((ggml_backend_t)backend->context, 1);
    backend->iface.get_name = [](ggml_backend_t self) { return card_of(self->device).name.c_str(); };
    backend->iface.graph_compute = [](ggml_backend_t self, ggml_cgraph* graph) {
        return ggml_backend_graph_compute((ggml_backend_t)self->context, graph);
    };
    backend->iface.free = [](ggml_backend_t self) {
        ggml_backend_free((ggml_backend_t)self->context);
        delete self;
    };
    return backend;
}

void describe(Card& card) {
    card.device = {{}, &registry, &card};
    auto& device = card.device.iface;
    device.get_name = [](ggml_backend_dev_t self) { return card_of(self).name.c_str(); };
    device.get_description = [](ggml_backend_dev_t) { return "made up"; };
    device.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    device.get_memory = [](ggml_backend_dev_t self, size_t* free, size_t* total) {
        *total = card_of(self).size;
        *free = *total - card_of(self).used;
    };
    device.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* props) {
        *props = {card_of(self).name.c_str(), "made up", 0, 0, GGML_BACKEND_DEVICE_TYPE_GPU};
        ggml_backend_dev_memory(self, &props->memory_free, &props->memory_total);
    };
    device.init_backend = start;
    device.get_buffer_type = [](ggml_backend_dev_t self) { return &card_of(self).memory; };
    device.supports_op = [](ggml_backend_dev_t, const ggml_tensor*) { return true; };
    device.supports_buft = [](ggml_backend_dev_t self, ggml_backend_buffer_type_t type) {
        return type->device == self;
    };
    // As CUDA does, it fetches the CPU's weights for a large batch.
    device.offload_op = [](ggml_backend_dev_t, const ggml_tensor* op) {
        return op->op != GGML_OP_GET_ROWS && op->ne[op->op == GGML_OP_MUL_MAT_ID ? 2 : 1] >= 32;
    };

    card.memory = {{}, &card.device, nullptr};
    auto& memory = card.memory.iface;
    memory.get_name = [](ggml_backend_buffer_type_t self) { return card_of(self->device).name.c_str(); };
    memory.alloc_buffer = allocate;
    memory.get_alignment = [](ggml_backend_buffer_type_t) { return size_t{64}; };
}

}  // namespace

extern "C" void cards_install(size_t count, const size_t* sizes, size_t hidden_bytes) {
    if (card_count) ggml_backend_unload(&registry);
    card_count = count;
    hidden = hidden_bytes;
    registry = {GGML_BACKEND_API_VERSION, {}, nullptr};
    registry.iface.get_name = [](ggml_backend_reg_t) { return "Cards"; };
    registry.iface.get_device_count = [](ggml_backend_reg_t) { return card_count; };
    registry.iface.get_device = [](ggml_backend_reg_t, size_t n) { return &cards[n].device; };
    for (size_t n = 0; n < count; n++) {
        cards[n].name = "Card" + std::to_string(n);
        cards[n].size = sizes[n];
        describe(cards[n]);
    }
    if (count) ggml_backend_register(&registry);
}

extern "C" size_t cards_used(size_t n) { return cards[n].used; }
