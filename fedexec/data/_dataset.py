"""`FederatedDataset`: a population of clients, with all rows in one buffer. A cohort is only an index into it."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, NoReturn, Self

import jax
import numpy as np

from fedexec.data._schema import Schema
from fedexec.data._seeds import generator
from fedexec.language._arrays import HostArray, Tree, enter
from fedexec.language._clients import ClientValues, at_clients
from fedexec.language._cohort import ClientId, Cohort
from fedexec.language._columns import Ragged, Rows, Stacked
from fedexec.language._errors import DataError, Error, ExecutionError, bad_data, misuse
from fedexec.language._local import as_jax, tracing_local
from fedexec.language._sequence import view_as_sequence
from fedexec.language._types import MemberType, TensorType

_LEAF = jax.tree.structure(0)
_ROWS_MAPPED_AT_ONCE = 4096

RowFunction = Callable[[Tree], Tree]


class FederatedDataset:
    """Rows by client id, from `{id: rows}`. The rows are a pytree of arrays with a leading row axis, and are copied."""

    schema: Schema | None = None
    """For a table: each column's type and categories. `map` drops it."""

    def __init__(self, clients: Mapping[Any, Tree]) -> None:
        if not isinstance(clients, Mapping) or not clients:
            raise bad_data(
                f"FederatedDataset needs a dict from client id to rows, but got {clients!r:.60}",
                'Write FederatedDataset({"a": {"x": xa, "y": ya}, ...}), with at least one client.',
            )
        values = at_clients([_sequence_of(client, rows) for client, rows in clients.items()], ids=clients)
        self._adopt(values.columns[0], values.cohort)

    @classmethod
    def _packed(
        cls,
        structure: Any,
        fields: list[Stacked],
        lengths: HostArray,
        ids: Iterable[Any],
        order: HostArray | None = None,
    ) -> Self:
        """The rows are client by client, once they are put in `order`."""
        dataset = cls.__new__(cls)
        rows = Rows.pack(structure, [fields]) if order is None else Rows.gather(structure, fields, order)
        dataset._adopt(Ragged.over(rows, lengths), Cohort.of(len(lengths), ids))
        return dataset

    @classmethod
    def _from_table(cls, table: Tree, lengths: HostArray, ids: Iterable[Any]) -> Self:
        leaves, structure = jax.tree.flatten(table)
        return cls._packed(structure, list(map(Stacked, leaves)), lengths, ids)

    def _adopt(self, column: Any, cohort: Cohort) -> None:
        if isinstance(column, Ragged):
            column = replace(column, rows=replace(column.rows, is_population=True))
        self._column, self._clients = column, ClientValues(_LEAF, [column], cohort)

    @property
    def client_ids(self) -> list[ClientId]:
        return self._clients.ids or []

    @property
    def row_type(self) -> MemberType:
        """The type of one row, as computations see it."""
        row: MemberType = self._column.type.row
        return row

    @property
    def row_counts(self) -> HostArray:
        """How many rows each client has, in the order of `client_ids`."""
        return np.array(self._column.lengths)

    def __len__(self) -> int:
        return len(self._clients)

    def __getitem__(self, client: ClientId) -> Tree:
        """One client's rows, read-only."""
        return self.select([client])[0].rows

    def __iter__(self) -> Any:
        return iter(self.client_ids)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise misuse(
            "A FederatedDataset is not a value", "Pass a cohort: data.all(), data.select(ids) or data.sample(n)."
        )

    def __repr__(self) -> str:
        return f"<FederatedDataset: {len(self):,} clients, {self.row_counts.sum():,} rows of {self.row_type}>"

    def all(self) -> ClientValues:
        """Every client's sequence of rows."""
        return self._clients

    def select(self, ids: Iterable[ClientId]) -> ClientValues:
        """The sequences of the clients `ids`, in that order."""
        return self._clients.select(ids)

    def sample(self, count: int, seed: Any = None, *, weights: Any = None) -> ClientValues:
        """The sequences of `count` clients, drawn without replacement. A `seed` fixes the draw.

        With `weights`, such as `data.row_counts`, each next client is drawn in proportion to its weight.
        """
        chances, most = None, len(self)
        if weights is not None:
            chances = np.asarray(weights)
            if (
                chances.shape != (most,)
                or chances.dtype.kind not in "biuf"
                or not np.all((chances >= 0) & (chances < np.inf))
            ):
                raise bad_data(
                    f"Cannot sample by weights={weights!r:.60}", f"Pass {most} finite numbers of at least 0."
                )
            most = int(np.count_nonzero(chances))
        if not isinstance(count, int | np.integer) or not 0 <= count <= most:
            raise bad_data(f"Cannot sample {count!r} of {most} clients", f"Ask for 0 to {most}.")
        shares = chances / chances.sum(dtype=float) if chances is not None and most else None
        return self._clients.take(generator(seed).choice(len(self), count, replace=False, p=shares))

    def sample_poisson(self, rate: float, seed: Any = None) -> ClientValues:
        """Each client is in it with probability `rate`, whatever the others. The work follows the cohort's size."""
        if not isinstance(rate, int | float | np.number) or not 0 <= rate <= 1:
            raise bad_data(f"Cannot sample at rate={rate!r}", "Pass a probability from 0 to 1.")
        random = generator(seed)
        return self.sample(int(random.binomial(len(self), rate)), random)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the new folder `path`, which `fx.data.load` maps into memory."""
        from fedexec.data._saved import save

        save(path, self)

    def map(self, fn: Callable[..., Tree], *server_values: Tree) -> Self:
        """The dataset of `fn(row, *server_values)`, where `fn` is a JAX function of one row."""
        function, result = self._row_function("FederatedDataset.map", fn, server_values)
        if not result.atoms or result.tensors != result.atoms:
            raise bad_data("FederatedDataset.map got a function that returns no array", "Return the new row.")
        return self._mapped(function)

    def filter(self, predicate: Callable[..., Any], *server_values: Tree) -> Self:
        """The rows for which `predicate(row, *server_values)` holds. A client that loses all rows stays, empty."""
        function, result = self._row_function("FederatedDataset.filter", predicate, server_values)
        if result != MemberType(_LEAF, (TensorType((), np.dtype(bool)),)):
            raise bad_data("FederatedDataset.filter needs one boolean for each row", "Return a scalar comparison.")
        return self._filtered(function)

    def split(self, test_fraction: float, seed: Any = 0, by: Literal["rows", "clients"] = "rows") -> tuple[Self, Self]:
        """A random `(train, test)` pair: of each client's rows, or of whole clients. Order is kept."""
        if not 0 < test_fraction < 1 or by not in ("rows", "clients"):
            raise bad_data(
                f"Cannot split off {test_fraction!r} by {by!r}",
                'Pass a fraction between 0 and 1, and by="rows" or by="clients".',
            )
        random, lengths, owners = generator(seed), self._column.lengths, self._owners()
        if by == "clients":
            held_out = random.permutation(len(self)) < round(test_fraction * len(self))
            if held_out.all() or not held_out.any():
                raise bad_data(f"{test_fraction} of {len(self)} clients leaves a part with none", 'Split by="rows".')
            return self._keeping(~held_out[owners], ~held_out), self._keeping(held_out[owners], held_out)
        ranks = np.empty(len(owners), np.intp)
        ranks[np.lexsort((random.random(len(owners)), owners))] = np.arange(len(owners))
        # Rounding the running total keeps the fraction right even if every client is tiny.
        quotas = np.diff(np.round(test_fraction * np.cumsum(lengths)), prepend=0)
        held_out = ranks - (np.cumsum(lengths) - lengths)[owners] < quotas[owners]
        return self._keeping(~held_out), self._keeping(held_out)

    def _owners(self) -> HostArray:
        return np.repeat(np.arange(len(self)), self._column.lengths)

    def _row_function(self, subject: str, fn: Any, shared: tuple[Tree, ...]) -> tuple[RowFunction, MemberType]:
        """`fn` as a function of the row alone, and the type of its result."""
        shared = jax.tree.map(lambda leaf: leaf if type(leaf) in (int, float) else enter(leaf, subject), shared)
        shared = jax.tree.map(as_jax, shared)
        function = jax.jit(lambda row: jax.tree.map(as_jax, fn(row, *shared)))
        with tracing_local(subject, "fn", fn, (self.row_type, *map(MemberType.of, shared))):
            return function, MemberType.of(function.eval_shape(self.row_type.abstract()))

    def _mapped(self, function: RowFunction) -> Self:
        leaves, structure = jax.tree.flatten(self._per_row(function))
        return self._packed(structure, leaves, self._column.lengths, self.client_ids)

    def _filtered(self, predicate: RowFunction) -> Self:
        return self._keeping(jax.tree.leaves(self._per_row(predicate))[0].data)

    def _keeping(self, rows: HostArray, clients: HostArray | None = None) -> Self:
        """Takes a mask of the rows, and one of the clients if not all stay."""
        kept = slice(None) if clients is None else clients
        lengths = np.bincount(self._owners()[rows], minlength=len(self))[kept]
        buffer, ids = self._column.rows, np.array(self.client_ids, object)[kept]
        dataset = self._packed(buffer.structure, list(buffer.fields), lengths, ids, np.flatnonzero(rows))
        dataset.schema = self.schema
        return dataset

    def _per_row(self, function: RowFunction) -> Tree:
        """A pytree of `Stacked` results."""
        buffer, apply, chunks = self._column.rows, jax.jit(jax.vmap(function)), []
        for start in range(0, max(buffer.count, 1), _ROWS_MAPPED_AT_ONCE):
            fields = buffer.take(slice(start, min(start + _ROWS_MAPPED_AT_ONCE, buffer.count)))
            chunk = Rows(buffer.structure, tuple(fields), fields[0].count).entered()
            rows = buffer.structure.unflatten([field.member(...) for field in chunk.take(slice(chunk.count))])
            try:
                chunks.append(jax.tree.map(Stacked.of, apply(rows)))
            except jax.errors.JaxRuntimeError as error:  # a failed fx.check arrives inside one
                raise ExecutionError(f"A dataset's row function failed: {str(error).splitlines()[-1]}") from error
        return jax.tree.map(lambda *parts: Stacked.concatenate(parts), *chunks)


def _sequence_of(client: ClientId, rows: Tree) -> Any:
    try:
        return view_as_sequence(rows, "FederatedDataset")
    except Error as error:
        raise DataError(f"Client {client!r}: {error}") from None
