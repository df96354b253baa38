"""Linear maps and their algebra."""

from jaxpet.operators.base import LinearOperator
from jaxpet.operators.matrix import MatrixOperator

__all__ = ["LinearOperator", "MatrixOperator"]
