"""Turns a jaxpr into a graph's nodes. Calls are inlined, and scans are unrolled."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core

from spmd._core import ShardingError, Value
from spmd._graph import GraphBuilder
from spmd.jax._emitter import Emitter, spec_of_aval
from spmd.jax._labels import Label
from spmd.jax._primitives import translate

# The primitives that call a closed jaxpr once, and the param that holds it.
CALLS = {"closed_call": "call_jaxpr", "jit": "jaxpr"}
# These do too, but their derivative is not that of the jaxpr, so they are never taken apart to run.
OPAQUE_CALLS = {
    "composite": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclass
class Imported:
    """What one equation became, in one call or iteration of its jaxpr."""

    nodes: range  # Those of its bodies included.
    operands: list[Value]
    results: list[Value]
    bodies: list[Body] = field(default_factory=list)  # A scan has one for each index.


@dataclass
class Body:
    inputs: list[Value]
    equations: list[Imported]  # One for each of `live_equations`.
    outputs: list[Value]


def live_equations(jaxpr: Any) -> list[Any]:
    """Those that lead to a result or have an effect."""
    needed = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
    live = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            live.append(equation)
            needed.update(var for var in equation.invars if isinstance(var, core.Var))
    return live[::-1]


def scan_parts(equation: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a scan's operands, or its body's, into constants, carries and stacks."""
    first = equation.params["num_consts"]
    end = first + equation.params["num_carry"]
    return list(operands[:first]), list(operands[first:end]), list(operands[end:])


class Importer:
    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._nodes = 0
        self._constants: dict[Any, Value] = {}
        self._opaque_depth = 0

    def add_body(self, jaxpr: Any, inputs: Sequence[Value], label: Label) -> Body:
        values = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            return (
                values[atom]
                if isinstance(atom, core.Var) and atom in values
                else self._constant(atom)
            )

        equations, imported = live_equations(jaxpr), []
        for equation, own in zip(equations, label.of_each(equations), strict=True):
            first, operands = self._nodes, [read(atom) for atom in equation.invars]
            results, bodies = self._add_equation(equation, operands, own)
            values.update(zip(equation.outvars, results, strict=True))
            imported.append(Imported(range(first, self._nodes), operands, results, bodies))
        return Body(list(inputs), imported, [read(atom) for atom in jaxpr.outvars])

    def _constant(self, atom: Any) -> Value:
        """A graph needs no values, so all literals of one type are one constant."""
        spec = spec_of_aval(atom.aval, "a value that the function closes over")
        key = atom if isinstance(atom, core.Var) else str(spec)
        if key not in self._constants:
            self._constants[key] = self._builder.constant("constant", spec)
        return self._constants[key]

    def _add_equation(
        self, equation: Any, operands: list[Value], label: Label
    ) -> tuple[list[Value], list[Body]]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            jaxpr = params[CALLS[name]].jaxpr
            body = self.add_body(jaxpr, operands, label.of_call(params.get("name", ""), jaxpr))
            return body.outputs, [body]
        if name == "remat2":
            with self._builder.recompute() if _saves_nothing(params) else contextlib.nullcontext():
                body = self.add_body(params["jaxpr"], operands, label)
            return body.outputs, [body]
        if name in OPAQUE_CALLS:
            return self._add_opaque_call(equation, operands, label), []
        if name == "scan" and params["length"] > 0:
            return self._add_scan(equation, operands, label)
        emit = Emitter(self._builder, equation, label.scope, label.line)
        try:
            results = translate(emit, operands)
        except ShardingError as error:
            raise ShardingError(f"cannot capture {emit.where}: {error}") from None
        self._nodes += emit.added
        return results, []

    def _add_opaque_call(self, equation: Any, operands: list[Value], label: Label) -> list[Value]:
        """The primal's nodes stand for the call, and their backward for its derivative."""
        jaxpr = equation.params[OPAQUE_CALLS[equation.primitive.name]].jaxpr
        self._opaque_depth += 1
        results = self.add_body(jaxpr, operands, label.of_call("", jaxpr)).outputs
        self._opaque_depth -= 1

        # The derivative passes a gradient even where the primal has none, as through a rounding.
        emit = Emitter(self._builder, equation, label.scope, label.line)
        trained = [operand for operand in operands if operand.requires_grad]
        for i, (result, var) in enumerate(zip(results, equation.outvars, strict=True)):
            is_float = jax.dtypes.issubdtype(var.aval.dtype, jax.numpy.inexact)
            if not trained or not is_float or result.requires_grad:
                continue
            alike = [operand for operand in trained if operand.spec.shape == result.spec.shape]
            if alike:
                [results[i]] = emit.node("add", result, alike[0], results=[result.spec])
            else:
                [results[i]] = emit.fallback([result, *trained], [result.spec])
        self._nodes += emit.added
        return results

    def _add_scan(
        self, equation: Any, operands: list[Value], label: Label
    ) -> tuple[list[Value], list[Body]]:
        jaxpr, length = equation.params["jaxpr"].jaxpr, equation.params["length"]
        constants, carries, stacks = scan_parts(equation, operands)
        emit = Emitter(self._builder, equation, label.scope, label.line)
        entries = [emit.unstack(stack) for stack in stacks]
        self._nodes += len(entries)

        bodies: dict[int, Body] = {}
        for index in range(length)[:: -1 if equation.params["reverse"] else 1]:
            inputs = [*constants, *carries, *(entry[index] for entry in entries)]
            # Nothing in an opaque call can be recomputed by itself, so it holds no layers.
            inner = label.of_iteration(jaxpr, index, is_layer=not self._opaque_depth)
            bodies[index] = self.add_body(jaxpr, inputs, inner)
            carries = bodies[index].outputs[: len(carries)]

        ordered = [bodies[index] for index in range(length)]
        columns = zip(*(body.outputs[len(carries) :] for body in ordered), strict=True)
        stacked = [emit.step("stack", list(column), 0) for column in columns]
        self._nodes += len(stacked)
        return carries + stacked, ordered


def _saves_nothing(remat: dict[str, Any]) -> bool:
    """Under another policy, all is priced as saved, which is the most that it may hold."""
    is_plain = remat["policy"] in (None, jax.checkpoint_policies.nothing_saveable)
    return is_plain and not remat["differentiated"]
