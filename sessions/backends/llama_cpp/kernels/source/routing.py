"""Which inputs each expert multiplies. A dense layer is a mixture with one expert."""

from collections.abc import Iterator

from sessions.backends.llama_cpp.kernels.language import (
    I32,
    I64,
    Value,
    Variable,
    loop,
    when,
    where,
)
from sessions.backends.llama_cpp.kernels.source.runtime import Scratch, Tensor

NO_EXPERT = -1


class Routing:
    """An entry is one row of the result. `sort` orders the entries by their expert."""

    def __init__(self, op: Tensor, scratch: Scratch) -> None:
        self._op = op
        self._experts = op.source(0).shape[2]
        self.outputs = scratch.own(op.rows, I64)
        """For each entry, the number of its row in the result."""
        self.inputs = scratch.own(op.rows, I64)
        self.chosen = scratch.own(self._experts + 1, I64)
        """The experts that have entries."""
        self._ends = scratch.own(self._experts + 2, I64) + 2
        """By expert. Before the first come the end for `NO_EXPERT`, and the 0 where that starts."""

    def entries(self, expert: Value | int) -> tuple[Value, Value]:
        """The start and the end of the expert's entries."""
        return self._ends[expert - 1], self._ends[expert]

    def sort(self) -> Value:
        """A counting sort. Returns how many experts are chosen."""
        ends = self._ends
        for expert in loop(self._experts, start=NO_EXPERT - 1):
            ends[expert] = 0
        for expert, _, _ in self._choices():
            ends[expert] += 1
        start, chosen = Variable(0), Variable(0)
        for expert in loop(self._experts, start=NO_EXPERT):
            count = ends[expert]
            ends[expert] = start.value
            start.value += count
            with when((count > 0) & (expert != NO_EXPERT)):
                self.chosen[chosen.value] = expert
                chosen.value += 1
        for expert, output, input in self._choices():
            self.outputs[ends[expert]], self.inputs[ends[expert]] = output, input
            ends[expert] += 1
        return chosen.value

    def _choices(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the result's rows, with the expert and the input of each."""
        op = self._op
        is_mixture = op.is_op("MUL_MAT_ID")
        choices = where(is_mixture, op.shape[1], 1)
        inputs = where(is_mixture, op.source(1).shape[1], 1)  # For each token.
        for token in loop(op.rows // choices):
            for choice in loop(choices):
                expert = Variable(0)
                with when(is_mixture):
                    ids = op.source(2)
                    expert.value = (
                        (ids.bytes(token) + choice * ids.strides[0]).to(I32)[0].astype(I64)
                    )
                yield expert.value, token * choices + choice, token * inputs + choice % inputs
