"""What a kernel gets from ggml: tensors, scratch memory and threads."""

from collections.abc import Iterator
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from sessions.backends.llama_cpp.kernels import ggml
from sessions.backends.llama_cpp.kernels.language import (
    ADDRESS,
    F32,
    I8,
    I32,
    I64,
    Number,
    Pointer,
    Type,
    Value,
    Variable,
    call,
    constant,
    loop_while,
    round_up,
    when,
)

CACHE_LINE = 64


def _field(structure: Value, field: Any, type: Type) -> Pointer:
    return (Pointer(structure) + int(field.offset)).to(type)


class Tensor:
    """A ggml tensor. `shape` and `strides` list the innermost dimension first."""

    def __init__(self, address: Value) -> None:
        self._address = address

    @property
    def exists(self) -> Value:
        return self._address != Value(ADDRESS.llvm(None), ADDRESS)

    @property
    def shape(self) -> list[Value]:
        return [_field(self._address, ggml.Tensor.ne, I64)[axis] for axis in range(4)]

    @property
    def strides(self) -> list[Value]:
        """In bytes."""
        return [_field(self._address, ggml.Tensor.nb, I64)[axis] for axis in range(4)]

    @property
    def rows(self) -> Value:
        return self.shape[1] * self.shape[2] * self.shape[3]

    @property
    def is_contiguous(self) -> Value:
        return call("ggml_is_contiguous", I8, None, self._address) != 0

    @property
    def is_repacked(self) -> Value:
        """Whether ggml holds these weights in a layout of its own."""
        return _field(self._address, ggml.Tensor.extra, I64)[0] != 0

    def is_op(self, name: str) -> Value:
        return _field(self._address, ggml.Tensor.op, I32)[0] == ggml.op_code(name)

    def source(self, index: int) -> "Tensor":
        return Tensor(_field(self._address, ggml.Tensor.src, ADDRESS)[index])

    def parameter(self, index: int, type: Type) -> Value:
        return _field(self._address, ggml.Tensor.op_params, type)[index]

    def has_rows_of(self, type_name: str) -> Value:
        """Whether the tensor has this type, with no gaps within a row."""
        code = GGMLQuantizationType[type_name]
        has_type = _field(self._address, ggml.Tensor.type, I32)[0] == code
        return has_type & (self.strides[0] == GGML_QUANT_SIZES[code][1])

    def row(self, *indices: Number, type: Type = F32) -> Pointer:
        """`indices` are for the dimensions after the first."""
        return self.bytes(*indices).to(type)

    def numbered_row(self, number: Value) -> Pointer:
        _, rows, matrices, _ = self.shape
        return self.row(number % rows, number // rows % matrices, number // rows // matrices)

    def bytes(self, *indices: Number) -> Pointer:
        row = Pointer(_field(self._address, ggml.Tensor.data, ADDRESS)[0])
        for index, stride in zip(indices, self.strides[1:], strict=False):
            row += stride * index
        return row


class Thread:
    """One of the threads that run an op together."""

    def __init__(self, params: Value) -> None:
        self.index = _field(params, ggml.ComputeParams.ith, I32)[0].astype(I64)
        self.count = _field(params, ggml.ComputeParams.nth, I32)[0].astype(I64)
        self.work_buffer = _field(params, ggml.ComputeParams.wdata, ADDRESS)[0]
        self._pool = _field(params, ggml.ComputeParams.threadpool, ADDRESS)[0]

    def barrier(self) -> None:
        call("ggml_barrier", None, None, self._pool)

    def share(self, count: Number) -> tuple[Value, Value]:
        """The start and the end of this thread's equal part of `count` items."""
        return self.index * count // self.count, (self.index + 1) * count // self.count

    def tasks(self, count: Value, *, after_barrier: bool = False) -> Iterator[Value]:
        """Loops over the tasks from 0 to `count` - 1, each on whichever thread is free.

        All threads must take part, and a barrier must come before the next such loop.
        """
        has_queue = count > self.count
        with when(has_queue & (self.index == 0)):
            call("ggml_threadpool_chunk_set", None, None, self._pool, self.count.astype(I32))
        with when(has_queue | after_barrier):
            self.barrier()
        task = Variable(self.index)
        for _ in loop_while(lambda: task.value < count):
            yield task.value
            task.value = count
            with when(has_queue):
                taken = call("ggml_threadpool_chunk_add", I32, None, self._pool, constant(1, I32))
                task.value = taken.astype(I64)


class Arrays:
    """Arrays of one length, for several threads or tasks."""

    def __init__(self, first: Pointer, stride: Value, type: Type) -> None:
        self._first, self._stride, self._type = first, stride, type

    def __getitem__(self, index: Number) -> Pointer:
        return (self._first + self._stride * index).to(self._type)


class Scratch:
    """Hands out parts of ggml's work buffer to one thread, and adds up their sizes."""

    # A core prefetches past the end of its array, and would take lines that another is writing.
    _GAP = 4096 + 256

    def __init__(self, buffer: Value, thread: Number, threads: Value) -> None:
        self.threads = threads
        """As many as ggml planned for. OpenMP may supply fewer."""
        self.size = constant(CACHE_LINE, I64)
        self._thread = thread
        self._next = Pointer(buffer).aligned(CACHE_LINE)

    def arrays(self, count: Number, length: Number, type: Type = I8) -> Arrays:
        stride = round_up(length * type.size, CACHE_LINE) + self._GAP
        taken = Arrays(self._next, stride, type)
        self._next += stride * count
        self.size += stride * count
        return taken

    def shared(self, length: Number, type: Type = I8) -> Pointer:
        return self.arrays(1, length, type)[0]

    def own(self, length: Number, type: Type = I8) -> Pointer:
        return self.arrays(self.threads, length, type)[self._thread]
