"""The typed graph that tracing yields: flat, and with each value assigned once."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from fedexec.language._digest import digest_of
from fedexec.language._errors import Source
from fedexec.language._local import TracedFunction
from fedexec.language._settings import Settings
from fedexec.language._types import FederatedType, Structure


class Ref(NamedTuple):
    """One atom of a node's value. Zipping and indexing only regroup these, so they need no nodes."""

    node: int
    atom: int


class Argument(NamedTuple):
    name: str
    position: int
    """Of its first atom, among the flattened arguments of a call. A whole `ClientValues` counts as one."""


@dataclass(frozen=True, eq=False)
class Node:
    id: int
    op: str
    """`argument`, `constant`, or the name of an intrinsic."""
    inputs: tuple[Ref, ...]
    type: FederatedType
    source: Source
    functions: tuple[TracedFunction, ...] = ()
    data: Any = None
    """What is fixed while tracing: an `Argument`, a constant's atoms, an aggregate's zero, a secure sum's bounds."""

    @property
    def outputs(self) -> tuple[Ref, ...]:
        return tuple(Ref(self.id, atom) for atom in range(len(self.type.member.atoms)))

    def __str__(self) -> str:
        return f"{self.op} v{self.id} at {self.source}"


class Result(NamedTuple):
    type: FederatedType
    refs: tuple[Ref, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced computation. `str` gives its listing."""

    name: str
    nodes: tuple[Node, ...]
    results: tuple[Result, ...]
    result_structure: Structure
    settings: Settings

    @property
    def result_type(self) -> Any:
        """A `FederatedType`, or a pytree of them."""
        return self.result_structure.unflatten([result.type for result in self.results])

    def digest(self) -> str:
        """Equal for graphs that compute the same, with the same constants, under the same library versions."""
        return digest_of(self.nodes)

    def __repr__(self) -> str:
        nodes = {node.id: node for node in self.nodes}

        def names(refs: tuple[Ref, ...]) -> list[str]:
            runs = [(node, tuple(run)) for node, run in groupby(refs, key=lambda ref: ref.node)]
            return [
                f"v{node}" if node in nodes and run == nodes[node].outputs else f"v{node}{[ref.atom for ref in run]}"
                for node, run in runs
            ]

        lines = [f"computation {self.name} -> {self.result_type}"]
        for node in self.nodes:
            operands = [node.data.name] if node.op == "argument" else [f.name for f in node.functions]
            call = f"{node.op}({', '.join(operands + names(node.inputs))})"
            lines.append(f"  v{node.id}: {node.type} = {call}  # {node.source}")
        returned = [name for result in self.results for name in names(result.refs)]
        return "\n".join([*lines, f"  return {', '.join(returned)}"])
