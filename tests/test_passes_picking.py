"""Rows that are thrown away aren't computed. A case gives how many rows each product is left with."""

import numpy as np
import pytest
from op_cases_base import Case, L, N, f
from pass_checks import assert_true_shapes, optimized

TOKENS = f(N, 5, 8)


def block(g, x):
    x = g.Add(g.MatMul(x, g.w(8, 8)), x)
    hidden = g.Tanh(g.Add(g.MatMul(g.LayerNormalization(x, g.w(8), g.w(8)), g.w(8, 6)), g.w(6)))
    return g.Add(g.MatMul(hidden, g.w(6, 8)), x)


def project(g, x):
    return g.MatMul(x, g.w(8, 8))


def first(g, x, axis=1):
    return g.Gather(x, 0, axis=axis)


def shared(g, x):
    y = project(g, x)
    return [first(g, project(g, g.Tanh(y))), g.Softmax(y)]


CASES = [
    (Case("class token", lambda g, x: first(g, block(g, x)), TOKENS), [1, 1, 1]),
    (Case("last of any length", lambda g, x: g.Gather(block(g, x), [-1], axis=-2), f(N, L, 8)), [1, 1, 1]),
    (Case("slice", lambda g, x: g.Slice(block(g, x), [4], [0], [1], [-2]), TOKENS), [2, 2, 2]),
    (Case("int32 slice", lambda g, x: g.Slice(project(g, x), *np.int32([[1], [3], [1]])), TOKENS), [2]),
    (Case("bias by row", lambda g, x: first(g, g.Mul(g.Add(project(g, x), g.w(5, 8)), g.w(1, 8))), TOKENS), [1]),
    (Case("one row spread", lambda g, x, y: first(g, g.Add(project(g, x), y)), f(N, 1, 8), TOKENS), [1]),
    (Case("needed elsewhere", shared, TOKENS), [5, 1]),
    (Case("columns", lambda g, x: first(g, project(g, x), 2), TOKENS), [5]),
    (Case("rows mix", lambda g, x: first(g, g.Softmax(project(g, x), axis=1)), TOKENS), [5]),
    (
        Case("norm over rows", lambda g, x: first(g, g.LayerNormalization(project(g, x), g.w(5, 8), axis=1)), TOKENS),
        [5],
    ),
    (Case("rows as depth", lambda g, x: first(g, g.MatMul(g.w(5, 5), x)), TOKENS), [5]),
    (Case("matrix of indices", lambda g, x: g.Gather(project(g, x), np.array([[2]]), axis=1), TOKENS), [5]),
]


@pytest.mark.parametrize(("case", "rows"), CASES, ids=[case.name for case, _ in CASES])
def test_products_keep_only_the_rows_in_use(case, rows):
    model = optimized(case.model(), case.feeds())
    assert [node.outputs[0].shape[1] for node in model.graph if node.op_type == "MatMul"] == rows
    assert_true_shapes(model, case.feeds())
