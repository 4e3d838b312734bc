"""Writes an operator's operands so that each takes the type that it was recorded with."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphdsl.graph.records import Declaration, Operand
from graphdsl.ir.index import Symbolic
from graphdsl.ir.tensor import FLOAT64, DType, Tensor
from graphdsl.ops.core.promotion import float_beside, operand_type, size_type, types_beside
from graphdsl.tools.script.body import Body
from graphdsl.tools.script.layout import Brackets, Code, call
from graphdsl.tools.script.literals import elements, literal, quoted


def write_operands(declaration: Declaration, body: Body) -> dict[str, Code]:
    """Return the code for each operand, by the name of its parameter.

    Scalar constants are written as plain numbers, unless that would change an operand's type.
    """
    operands = _Operands(declaration, body, use_numbers=True)
    if not operands.keep_their_types():
        operands = _Operands(declaration, body, use_numbers=False)
    return {
        parameter: Brackets("[", [operands.write(parameter, x) for x in given], "]")
        if isinstance(given, list)
        else operands.write(parameter, given)
        for parameter, given in declaration.arguments.items()
    }


class _Operands:
    """Predicts how `@operator` will promote each operand, and casts those that would change."""

    def __init__(self, declaration: Declaration, body: Body, *, use_numbers: bool) -> None:
        self._declaration, self._body = declaration, body
        tensors = declaration.operands
        self._numbers: dict[Tensor, Any] = {
            x: elements(body.stored[x]) for x in tensors if use_numbers and x in body.scalars
        }
        self._expressions = [x for x in tensors if x not in self._numbers]
        self._beside = [x.dtype for x in self._expressions if not self._is_stored_double(x)]

    def keep_their_types(self) -> bool:
        return bool(self._expressions) and all(
            self._type_of(parameter, operand) == operand.dtype for parameter, operand in self._all()
        )

    def write(self, parameter: str, operand: Operand) -> Code:
        value, dtype = operand.value, quoted(operand.dtype.name)
        keeps_type = self._type_of(parameter, operand) == operand.dtype
        if isinstance(value, Tensor):
            if value in self._numbers:
                return literal(self._numbers[value])
            code = self._body.values[value]
            return code if keeps_type else call("dml.cast", code, dtype)
        size = literal(value, self._body.size)
        return size if keeps_type else call("dml.fill_value_constant", "builder", "[]", dtype, size)

    def _all(self) -> Iterator[tuple[str, Operand]]:
        for parameter, given in self._declaration.arguments.items():
            for operand in given if isinstance(given, list) else [given]:
                yield parameter, operand

    def _type_of(self, parameter: str, operand: Operand) -> DType:
        value, beside = operand.value, types_beside(parameter, self._beside or [FLOAT64])
        if isinstance(value, Symbolic | int):
            return size_type(beside)
        if value in self._numbers:
            return operand_type(self._numbers[value], np.asarray(self._numbers[value]), beside)
        return float_beside(beside) if self._is_stored_double(value) else value.dtype

    def _is_stored_double(self, tensor: Tensor) -> bool:
        return tensor.dtype == FLOAT64 and (
            tensor in self._body.stored or tensor in self._body.views
        )
