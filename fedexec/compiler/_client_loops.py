"""Runs a local function over a share of clients, one client at a time, as a rule in one XLA call.

The number of clients is a run-time value, and the arrays are padded to a capacity, so a new cohort rarely compiles.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedexec.compiler._kernels import Device, LocalFunction
from fedexec.language._arrays import Tree, aligned_zeros, bucket
from fedexec.language._clients import ClientValues
from fedexec.language._cohort import Cohort
from fedexec.language._columns import Local, Ragged, Rows, Stacked
from fedexec.language._errors import ExecutionError
from fedexec.language._listed import Listed
from fedexec.language._local import as_result
from fedexec.language._pinned import fetched
from fedexec.language._sequence import Stored, is_sequence
from fedexec.language._types import AtomType, MemberType, SequenceType, atom_type, flatten

_BLOCK = 64
"""A fold accumulates this many clients from zero, merges this many such blocks, and so on up. One running sum of a
million float32 values is 1% off; these blocks keep it within 1e-5."""

_SMALLEST_CHUNKED, _CHUNK_BYTES = 128 << 10, 16 << 20
"""Large results are made a few clients at a time. That needs little padding, and the allocator recycles the buffers,
where one array for all clients would fault in fresh pages in every call."""


class Cancellation:
    """Stops the loops of one call, each before its next client."""

    def __init__(self) -> None:
        # XLA:CPU reads this memory in place. A loop reads the two bytes in turn, so that the read is not hoisted.
        self.flags = aligned_zeros((2,), np.uint8)

    def cancel(self) -> None:
        self.flags[:] = 1

    def raise_if_cancelled(self) -> None:
        if self.flags[0]:
            raise ExecutionError("The call was cancelled.")


@dataclass(frozen=True)
class ClientLoop:
    """`function` for every client, as one unplaced function.

    Among its arguments, a `ClientValues` differs by client and anything else is shared. Without `merge` it maps,
    and returns `ClientValues`. With `merge` it folds: its arguments are `zero` and the value, and `function`
    accumulates. If it also `keeps`, `function` returns a flat tuple with more atoms after those of the state, and the
    result is the state and the `ClientValues` of those.
    """

    function: LocalFunction
    cohort: Cohort
    cancellation: Cancellation
    merge: LocalFunction | None = None
    keeps: bool = False

    def is_light(self) -> bool:
        return self.function.is_light(self.cohort.count)

    def run(self, device: Device, *arguments: Tree) -> Tree:
        self.cancellation.raise_if_cancelled()
        result = self._map(device, arguments) if self.keeps or not self.merge else self._fold(device, *arguments)
        self.cancellation.raise_if_cancelled()
        return result

    def _fold(self, device: Device, zero: Tree, value: Tree) -> Tree:
        capacity = bucket(self.cohort.count, sum(column.item_bytes for column in _columns(value)))
        levels = _levels(capacity)
        fold = partial(_fold_clients, self.function, self.merge, levels)
        return self._launch(device, (self.merge, levels), fold, (zero, value), capacity, levels)

    def _map(self, device: Device, arguments: Tree) -> Tree:
        result, count, columns = self._result_type(arguments), self.cohort.count, _columns(arguments)
        if self.keeps:
            atoms = result.atoms[len(arguments[0]) :]
            result = MemberType(jax.tree.structure((0,) * len(atoms)), atoms)
        client_bytes = sum(column.item_bytes for column in columns) + result.nbytes + 4
        capacity = bucket(count, client_bytes)
        if result.nbytes >= _SMALLEST_CHUNKED and result.tensors == result.atoms:
            capacity = min(max(_CHUNK_BYTES // client_bytes, 1), _BLOCK)
            if count > capacity:
                return self._map_in_chunks(device, arguments, capacity)
        loops = _levels(capacity) if self.keeps else 1
        # How many rows the clients return is known only afterwards. Guess, and run again if they did not fit.
        given = [int(column.lengths.sum()) + count for column in columns if isinstance(column, Ragged)]
        sequences = {index: atom for index, atom in enumerate(result.atoms) if isinstance(atom, SequenceType)}
        rows = {index: min(count * atom.capacity, max(given, default=math.inf)) for index, atom in sequences.items()}
        while True:
            room = {
                index: bucket(int(rows[index]) + atom.capacity, atom.row.nbytes) for index, atom in sequences.items()
            }
            mapping = partial(_map_clients, self.function, self.merge, result.atoms, capacity, room)
            variant = (self.merge, capacity, *room.values(), "map")
            state, outputs = self._launch(device, variant, mapping, arguments, capacity, loops)
            rows = {index: int(outputs[index].offset) for index in sequences}
            if all(rows[index] + atom.capacity <= room[index] for index, atom in sequences.items()):
                values = ClientValues(result.structure, [_column(output, count) for output in outputs], self.cohort)
                return (state, values) if self.keeps else values

    def _map_in_chunks(self, device: Device, arguments: Tree, size: int) -> Tree:
        """Each chunk is at most one block, so it can go on from the state that the last one left."""
        zero: Tree = arguments[:1] if self.keeps else ()
        leaves, structure = jax.tree.flatten(arguments[len(zero) :])
        state, merged, results = zero, list[Tree](), []
        for start in range(0, self.cohort.count, size):
            clients = slice(start, start + size)
            cohort = self.cohort.take(clients)
            own = [leaf.share(clients, cohort) if isinstance(leaf, ClientValues) else leaf for leaf in leaves]
            result = dataclasses.replace(self, cohort=cohort).run(device, *state, *jax.tree.unflatten(structure, own))
            *state, values = result if self.keeps else [result]
            results.append(ClientValues(values.structure, map(Listed.copy_of, values.columns), cohort))
            if self.merge and (len(results) % (_BLOCK // size) == 0 or start + size >= self.cohort.count):
                merged, state = (
                    [device.run(self.merge, None, self.merge, *merged, *state) if merged else state[0]],
                    zero,
                )
        values = ClientValues.concatenate(results, self.cohort)
        return (*merged, values) if self.keeps else values

    def _result_type(self, arguments: Tree) -> MemberType:
        leaves, structure = flatten(arguments)
        types = tuple([leaf.type.member if isinstance(leaf, ClientValues) else atom_type(leaf) for leaf in leaves])

        def trace() -> MemberType:
            with jax.disable_jit(False):
                members = structure.unflatten([member.abstract() for member in types])
                return MemberType.of(jax.eval_shape(lambda *xs: as_result(self.function(*xs)), *members))

        result: MemberType = self.function.cached((structure, types), trace)
        return result

    def _launch(
        self, device: Device, variant: Any, loop: Callable[..., Tree], arguments: Tree, capacity: int, loops: int
    ) -> Tree:
        def padded(leaf: Any) -> Tree:
            if not isinstance(leaf, ClientValues):
                return leaf
            return leaf.structure.unflatten([_PerClient(c.padded(capacity, device.xla)) for c in _columns(leaf)])

        clients = _Range(np.int32(self.cohort.count), self.cancellation.flags)
        return device.run(self.function, variant, loop, clients, *jax.tree.map(padded, arguments), loops=loops)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _PerClient:
    column: Any

    def member(self, client: jax.Array) -> Any:
        pick = partial(lax.dynamic_index_in_dim, index=client, keepdims=False, allow_negative_indices=False)
        if is_sequence(self.column):
            return dataclasses.replace(self.column, length=pick(self.column.length), offset=pick(self.column.offset))
        return pick(self.column)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Range:
    count: Any
    cancelled: Any

    def loop(self, steps: Any, body: Callable[[jax.Array, Tree], Tree], start: Tree) -> Tree:
        def goes_on(state: tuple[jax.Array, Tree]) -> Any:
            cancelled = lax.dynamic_index_in_dim(self.cancelled, state[0] & 1, keepdims=False)
            return (state[0] < steps) & (cancelled == 0)

        return lax.while_loop(goes_on, lambda state: (state[0] + 1, body(*state)), (jnp.int32(0), start))[1]


def _members(arguments: Tree, client: jax.Array) -> Tree:
    return jax.tree.map(
        lambda leaf: leaf.member(client) if isinstance(leaf, _PerClient) else leaf,
        arguments,
        is_leaf=lambda node: isinstance(node, _PerClient),
    )


def _levels(capacity: int) -> int:
    return next(levels for levels in range(1, 8) if _BLOCK**levels >= capacity)


def _in_blocks(visit: Callable[..., Tree], merge: Any, levels: int, clients: _Range, zero: Tree, outputs: Tree) -> Tree:
    """`visit(client, state, outputs)` gives the next state and outputs. Only the state starts afresh in each block."""

    def block(level: int, first: Any, outputs: Tree) -> Tree:
        def step(index: jax.Array, carry: Tree) -> Tree:
            if level == 1:
                return visit(first + index, *carry)
            state, outputs = block(level - 1, first + index * span, carry[1])
            return merge(carry[0], state), outputs

        span = _BLOCK ** (level - 1)
        return clients.loop(jnp.minimum((clients.count - first + (span - 1)) // span, _BLOCK), step, (zero, outputs))

    return block(levels, 0, outputs)


def _fold_clients(accumulate: LocalFunction, merge: Any, levels: int, clients: _Range, zero: Tree, value: Tree) -> Tree:
    def visit(client: jax.Array, state: Tree, outputs: None) -> Tree:
        return accumulate(state, _members(value, client)), outputs

    return _in_blocks(visit, merge, levels, clients, zero, None)[0]


def _map_clients(
    function: LocalFunction,
    merge: LocalFunction | None,
    types: tuple[AtomType, ...],
    capacity: int,
    room: dict[int, int],
    clients: _Range,
    *arguments: Tree,
) -> Tree:
    """The state, if it also folds, and the outputs.

    Each output is an array with a client axis, or a `Stored` with one on its length, filled up to its offset.
    """

    def empty(index: int, atom: AtomType) -> Any:
        if not isinstance(atom, SequenceType):
            return jnp.zeros((capacity, *atom.shape), atom.dtype)
        buffer = [jnp.zeros((room[index], *leaf.shape), leaf.dtype) for leaf in atom.row.tensors]
        return Stored(jnp.zeros(capacity, jnp.int32), atom.bound, atom.row.structure.unflatten(buffer), jnp.int32(0))

    def write(client: jax.Array, output: Any, atom: Any) -> Any:
        if not is_sequence(atom):
            return lax.dynamic_update_index_in_dim(output, atom, client, 0, allow_negative_indices=False)
        # The whole window is written, and the next client overwrites its unused end.
        append = partial(lax.dynamic_update_slice_in_dim, start_index=output.offset, axis=0)
        buffer = jax.tree.map(append, output.buffer, atom.buffer)
        return Stored(write(client, output.length, atom.length), atom.bound, buffer, output.offset + atom.length)

    def visit(client: jax.Array, state: tuple[Any, ...], outputs: list[Any]) -> Tree:
        given = _members(arguments, client)
        atoms, _ = flatten(as_result(function(state, given[1]) if merge else function(*given)))
        return tuple(atoms[: len(state)]), list(map(partial(write, client), outputs, atoms[len(state) :]))

    outputs = [empty(index, atom) for index, atom in enumerate(types)]
    if merge:
        return _in_blocks(visit, merge, _levels(capacity), clients, arguments[0], outputs)
    return clients.loop(clients.count, lambda client, carry: visit(client, *carry), ((), outputs))


def _columns(arguments: Tree) -> list[Local]:
    clients = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, ClientValues)]
    return [column for values in clients for column in map(fetched, values.columns)]


def _column(output: Any, count: int) -> Local:
    if not is_sequence(output):
        return Stacked.of(output).take(slice(count))
    leaves, structure = jax.tree.flatten(output.buffer)
    rows = Rows.pack(structure, [[Stacked.of(leaf).take(slice(int(output.offset))) for leaf in leaves]])
    return Ragged.over(rows, np.asarray(output.length)[:count], output.bound)
