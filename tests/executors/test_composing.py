import threading

import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from fedexec.executors import IDENTITY, BroadcastValue, ComposingExecutor, EagerExecutor, ServerValue
from tests.executors.doubles import Hooked, Recording
from tests.support import eventually, ragged

total = fx.federated_computation(fx.federated_sum)


def over(children, server=None):
    return fx.Runtime(ComposingExecutor(server or EagerExecutor(), children))


def test_children_accumulate_and_the_server_merges_and_reports_once():
    @fx.federated_computation
    def negated_total(values):
        return fx.federated_aggregate(values, 0, lambda a, v: a + 10 * v, jnp.add, jnp.negative)

    server, children = Recording(EagerExecutor()), [Recording() for _ in range(3)]
    assert over(children, server).run(negated_total, fx.at_clients([1, 2, 3, 4, 5], ids=list("abcde"))) == -150

    for child, ids, partial in zip(children, ["ab", "cd", "e"], [30, 70, 50], strict=True):
        ((intrinsic, ((clients,), zero, accumulate, merge, report)),) = child.calls
        assert (intrinsic.name, intrinsic.cohort.ids, clients.ids) == ("federated_aggregate", list(ids), list(ids))
        assert (zero, accumulate((1,), [(2,)]), merge((1,), (2,))) == ((0,), (21,), (3,))
        assert report is IDENTITY
        assert report(partial) is partial
        assert child.fetched == [ServerValue((partial,))]
    *merges, (report, merged) = server.calls
    assert merges == [(merge, ((30,), (70,))), (merge, ("call 0", (50,)))]
    assert (merged, report((np.int32(1),))) == (("call 1",), (-1,))


def test_neighbours_merge_as_soon_as_both_exist_and_always_in_one_tree():
    gate, server = threading.Event(), Recording(EagerExecutor())
    children = [Hooked(lambda value: gate.wait(30) and value), *[Hooked(lambda value: value) for _ in range(3)]]
    opener = threading.Thread(target=lambda: (eventually(lambda: server.calls), gate.set()))
    opener.start()
    # In float32, only (a + b) + (c + d) gives 0. In arrival order it would be 1.
    assert over(children, server).run(total, fx.at_clients([1e8, 1.0, -1e8, 1.0])) == 0
    opener.join()
    assert server.calls[0][1] == ((-1e8,), (1.0,))


def test_one_failed_child_fails_the_call_without_waiting_for_the_others():
    def broken(value):
        raise RuntimeError("the child broke")

    gate, answered = threading.Event(), []
    runtime = over([Hooked(lambda value: gate.wait(30) and (answered.append(1) or value)), Hooked(broken)])
    with pytest.raises(fx.ExecutionError, match="the child broke"):
        runtime.run(total, fx.at_clients([1.0, 2.0]))
    assert not answered
    gate.set()


def test_a_childs_result_must_be_at_the_server():
    with pytest.raises(fx.ExecutionError, match="Child 1 must answer federated_aggregate with a value at the server"):
        over([Recording(), Hooked(lambda value: value.value)]).run(total, fx.at_clients([1.0]))


def test_shares_are_contiguous_and_balanced_by_rows_for_every_argument():
    children = [Recording(), Recording()]
    count = fx.federated_computation(lambda rows, x: fx.federated_sum((fx.sequence_sum(rows), x)))
    assert over(children).run(count, ragged([1] * 40, *[[1] * 9] * 4), fx.at_clients([0, 1, 2, 3, 4])) == (76, 10)
    assert [list(child.calls[0][1][0][1]) for child in children] == [[(0,)], [(1,), (2,), (3,), (4,)]]


def test_a_broadcast_value_is_shared():
    children, array = [Recording(), Recording()], jnp.ones(1000)
    over(children).run(
        fx.federated_computation(lambda a, x: fx.federated_sum(fx.federated_broadcast(a))),
        array,
        fx.at_clients([0] * 9),
    )
    for child in children:
        (sent,) = child.calls[0][1][0]
        assert isinstance(sent, BroadcastValue)
        assert sent.value[0] is array


def test_a_child_is_sent_only_the_rows_that_its_clients_select():
    @fx.federated_computation
    def rows(table, keys):
        return fx.federated_sum(fx.sequence_sum(fx.federated_select(keys, 999, table, lambda t, k: t[k])))

    children = [Recording(), Recording()]
    assert over(children).run(rows, np.arange(1000), fx.at_clients(stacked=[[1, 2], [30, 40]])) == 73
    for child, expected in zip(children, [[1, 2], [30, 40]], strict=True):
        ((_, (values, *_)),) = child.calls
        assert not any(isinstance(value, BroadcastValue) for value in values)
        assert [atom.rows.tolist() for value in values for atom in value[0] if isinstance(atom, fx.Sequence)] == [
            expected
        ]
