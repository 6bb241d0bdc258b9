"""Checks a graph before anything runs, and lists its live nodes in one fixed order."""

import heapq
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter

from fedexec.language._errors import FederatedTypeError
from fedexec.language._graph import Graph, Node, Ref
from fedexec.language._local import TracedFunction


def live_nodes(graph: Graph, known_ops: Collection[str]) -> list[Node]:
    """The nodes that a result or a user's check depends on: inputs first, and otherwise by id."""
    nodes: dict[int, Node] = {}
    for node in graph.nodes:
        if nodes.setdefault(node.id, node) is not node:
            raise _invalid(graph, f"{node} has the id of {nodes[node.id]}")
    for node in graph.nodes:
        if node.op not in known_ops:
            raise _invalid(graph, f"{node} is an unknown kind of node")
        if not all(isinstance(function, TracedFunction) for function in node.functions):
            raise _invalid(graph, f"{node} holds a function that is not local, and so may hold federated intrinsics")
        _require_known(graph, nodes, node.inputs, str(node))
    for result in graph.results:
        _require_known(graph, nodes, result.refs, "a result")

    ordered = _ordered(graph, nodes)
    live = {ref.node for result in graph.results for ref in result.refs}
    for node in reversed(ordered):
        if node.id in live or any(function.checks for function in node.functions):
            live.update([node.id], [ref.node for ref in node.inputs])
    return [node for node in ordered if node.id in live]


def _ordered(graph: Graph, nodes: dict[int, Node]) -> list[Node]:
    sorter = TopologicalSorter({node.id: {ref.node for ref in node.inputs} for node in graph.nodes})
    try:
        sorter.prepare()
    except CycleError as error:
        raise _invalid(graph, "it has a cycle: " + " -> ".join(str(nodes[i]) for i in error.args[1])) from None
    ordered: list[Node] = []
    ready: list[int] = []
    while sorter.is_active():
        for node_id in sorter.get_ready():
            heapq.heappush(ready, node_id)
        ordered.append(nodes[heapq.heappop(ready)])
        sorter.done(ordered[-1].id)
    return ordered


def _require_known(graph: Graph, nodes: dict[int, Node], refs: tuple[Ref, ...], reader: str) -> None:
    for ref in refs:
        if ref.node not in nodes or not 0 <= ref.atom < len(nodes[ref.node].type.member.atoms):
            raise _invalid(graph, f"{reader} reads the unknown node v{ref.node}[{ref.atom}]")


def _invalid(graph: Graph, problem: str) -> FederatedTypeError:
    return FederatedTypeError(f"The graph of `{graph.name}` is invalid: {problem}.\nTrace the computation again.")
