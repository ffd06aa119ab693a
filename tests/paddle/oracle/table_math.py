"""Element-wise ops, products, reductions and new tensors."""

from .case import both, each, f32, f64, flags, given, i32, i64, legacy, pir, tensor

X, POSITIVE, UNIT = f32("n", 3, "w"), f32("n", 3, "w", low=0.1, high=4), f32("n", 3, "w", low=-0.9, high=0.9)
WIDE = f32("n", 3, "w", low=-30, high=30)
SPECIAL = given("float32", [0, -0.0, 1.5, float("inf"), float("-inf"), float("nan")], [float("nan"), 2])
HALVES = given("float32", [0.5, 1.5, 2.5, -0.5, -1.5, 8.5, 0.49999997, -2.4], [3.5, -3.7])

CASES = [
    *(
        both(f"P.{name}(x)", X)
        for name in [
            "abs",
            "atan",
            "asinh",
            "ceil",
            "cos",
            "cosh",
            "erf",
            "exp",
            "floor",
            "sign",
            "sin",
            "sinh",
            "square",
            "tanh",
            "trunc",
        ]
    ),
    *(both(f"P.{name}(x)", POSITIVE) for name in ["log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "sqrt"]),
    *(both(f"P.{name}(x)", UNIT) for name in ["acos", "asin", "atanh", "tan", "expm1"]),
    *(both(f"P.{name}(x)", f32("n", low=-1e-5, high=1e-5)) for name in ("log1p", "expm1")),
    *(both(f"P.{name}(x)", SPECIAL) for name in ["isnan", "isinf", "isfinite"]),
    *(both(f"P.{name}(x)", i32("n", 3, low=1, high=9)) for name in ["abs", "sign", "square", "exp", "log", "isnan"]),
    both("P.acosh(x + 1)", POSITIVE),
    both("P.logit(x, 0.2)", f32("n", 3, low=0, high=1)),
    both("P.round(x)", HALVES),
    pir("P.round(x, 1), P.round(x, -1)", WIDE),
    *each(
        """
        F.relu(x), F.relu6(x), F.sigmoid(x), F.silu(x), F.swish(x), F.softsign(x), F.tanhshrink(x)
        F.leaky_relu(x, 0.2), F.elu(x, 0.7), F.celu(x, 1.3), F.selu(x), F.selu(x, 1.2, 0.4)
        F.gelu(x), F.gelu(x, True), F.mish(x), F.log_sigmoid(x), F.hardswish(x)
        F.hardsigmoid(x), F.hardsigmoid(x, 0.3, 0.2), F.hardtanh(x, -0.5, 2.0), P.stanh(x, 0.4, 1.2)
        F.hardshrink(x, 0.8), F.softshrink(x, 0.8), F.thresholded_relu(x, 0.7)
        F.softplus(x), F.softplus(x, 2.0, 1.5)
        F.softmax(x), F.softmax(x, 1), F.log_softmax(x, 0)
        F.prelu(x, weight(1)), F.prelu(x, weight(3))
        P.scale(x, 2.0, 1.0), P.scale(x, 2.0, 1.0, False), P.scale(x, x.mean().reshape([1])), P.increment(x.sum())
        P.clip(x, -1, 0.5), P.clip(x, min=0.2), P.clip(x, x.min() / 2, x.max() / 2)
        x**2, x**3, P.pow(x.abs(), 0.7), P.pow(x.abs(), x)
        F.dropout(x, 0.3, training=False), F.dropout(x, 0.3, training=False, mode="downscale_in_infer")
        P.assign(x), P.static.Print(x, summarize=1) + 1
        """,
        X,
    ),
    both("F.softplus(x), F.mish(x), F.log_sigmoid(x), F.sigmoid(x), F.gelu(x), F.softmax(x * 9)", WIDE),
    both("F.log_softmax(x * 9), F.log_softmax(x * 9, 1)", WIDE),
    *each(
        """
        F.leaky_relu(x, 0.25), F.elu(x), F.hardsigmoid(x, 0.25), F.hardswish(x), F.softplus(x), F.softsign(x)
        P.cosh(x), P.sinh(x), P.tan(x), P.atan(x), P.atan(x * 1e99), P.erf(x), P.erf(x * 4), F.gelu(x), P.asinh(x * 99)
        P.asin(x / 3), P.acos(x / 3), P.acos(x.sign()), P.atanh(x / 3), P.acosh(x + 4), P.asinh(x * 1e-30)
        """,
        f64("n", 3, "w"),
        tolerance=1e-13,
    ),
    both(
        "F.selu(x), F.gelu(x, True), F.mish(x), F.prelu(x, weight(3, dtype='float64')), P.atan2(x, 1 - x)", f64("n", 3)
    ),
    both("F.relu(x), F.softmax(x), F.log_softmax(x) + 1, F.prelu(x, weight(1)), x * 2, P.cumsum(x), x.sum()", f32()),
    both("F.prelu(x, weight(4), 'NHWC')", f32("n", "h", 2, 4)),
    legacy("raw('prelu', X=x, Alpha=weight(1, 3, 4), mode='element')", f32("n", 3, 4)),
    pir("F.thresholded_relu(x, 0.5, 2.0), C.share_data_(x + 1), P.assign(x * 2, x + 1)", X),
    legacy("raw('share_data', X=x), raw('brelu', X=x, t_min=-1.0, t_max=1.0)", X),
    both("P.clip(x, -1, 1), P.clip(x, max=1), P.scale(x, 3, 2), x**2, -x", i64("n", 3)),
    both("P.clip(x, min=0), P.scale(x, 2.5, 0.5)", i32("n", 3)),
    *(
        both("[x.astype(t) for t in ('bool', 'uint8', 'int8', 'int16', 'int32', 'int64', 'float16', 'float64')]", x)
        for x in (given("float32", [0, 0.5, 2.75], [100, 1.5]), flags("n", 3), i64("n", low=0, high=99))
    ),
    *(
        both(
            "x + y, x - y, x * y, P.maximum(x, y), P.minimum(x, y), P.divide(x, y), x // y, x % y, x // -y, x % -y",
            a,
            b,
        )
        for dtype in ("float32", "float64", "int32", "int64")
        for a, b in [(tensor(dtype, "n", 3, "w", low=-9, high=9), tensor(dtype, 3, 1, low=1, high=5))]
    ),
    *(
        both("x == y, x != y, x < y, x <= y, x > y, x >= y", tensor(dtype, "n", 1, 3), tensor(dtype, "w", 1))
        for dtype in ("float32", "int32", "int64", "bool")
    ),
    *(
        both("x & y, x | y, x ^ y, ~x", tensor(dtype, "n", 3, low=-99, high=99), tensor(dtype, 3, low=-99, high=99))
        for dtype in ("bool", "uint8", "int8", "int16", "int32", "int64")
    ),
    *(
        both(
            "P.logical_and(x, y), P.logical_or(x, y), P.logical_xor(x, y), P.logical_not(x)",
            tensor(t, "n", 9),
            tensor(t, 9),
        )
        for t in ("bool", "int32", "float32")
    ),
    both("P.pow(x, y)", i64("n", 3), i64(3, low=0, high=4)),
    pir("P.divide(x, y, rounding_mode='trunc')", WIDE, X),
    pir("x + y, x * y, x > y", f32("n", 3), f64(3)),
    both("P.fmax(x, x.flip(0)), P.fmin(x, x.flip(0))", SPECIAL),
    both("P.atan2(x, y)", X, X),
    both("P.atan2(x, y)", given("float32", [0, 0, 1, -1, 0, -0.0]), given("float32", [0, -1, 0, 0, 1, -2])),
    *each(
        """
        P.add_n([x, y, x]), P.lerp(x, y, 0.3), P.where(x > 0, x, y), P.where(x > 0, x[0], y[:, :1])
        P.isclose(x, y, 0.5, 0.3), P.heaviside(x.floor(), y), x.diagonal(1, 1, 2), x.trace(-1), P.diag(x[0, 0], -2, 9),
            P.diag(x[0], 1)
        P.masked_fill(x, y > 0, 2.0), P.equal_all(x, y), P.equal_all(x, x)
        P.dist(x, y), P.dist(x, y, 1), P.dist(x, y, 0), P.dist(x, y, inf), P.dist(x, y, -inf), P.dist(x, y, 3.5)
        P.matmul(x, y, transpose_y=True), P.matmul(x, y, transpose_x=True), P.bmm(x, y.transpose([0, 2, 1]))
        P.matmul(x, y[0, 0]), P.matmul(x[0, :, 0], y), P.mv(x[0], y[0, 0]), P.dot(x[0], y[0]), P.dot(x[0, 0], y[0, 0])
        P.einsum("bij,bkj->bik", x, y), P.einsum("...j,...j->...", x, y), P.einsum("bij->ji", x),
            P.einsum("bij,bik", x, y)
        P.addmm(weight(3), x[0], y[0].T, 0.5, 2.0), F.linear(x.transpose([0, 2, 1]), weight(3, 4), weight(4))
        """,
        X,
        X,
    ),
    pir("P.matmul(x, y)", i64("n", 3), i64(3, 4)),
    *each(
        """
        raw("elementwise_add", X=x, Y=weight(3), axis=1), raw("elementwise_sub", X=weight(3, 4), Y=x, axis=1)
        raw("matmul", X=x, Y=x, transpose_X=False, transpose_Y=True, alpha=0.5)
        raw("mul", X=x, Y=weight(24, 5)), raw("mul", X=x, Y=weight(4, 2, 5), x_num_col_dims=2, y_num_col_dims=2)
        raw("mean", X=x), raw("fill_zeros_like", X=x) + x, raw("norm", "Out _Norm", X=x, axis=1, epsilon=1e-3)
        raw("top_k", "Out Indices:int64", X=x, k=2)
        raw("fill_constant_batch_size_like", Input=x, shape=[4, -1], value=2.5, dtype=5, output_dim_idx=1)
        """,
        f32("n", 3, 4, 2),
        make=legacy,
    ),
    *each(
        """
        C.norm(x, 1, 1e-3, False)[0], C.mean_all(x), C.squared_l2_norm(x), C.shape(x), C.shape64(x),
            C.assign_out_(x * 2, x + 1)
        C.full_batch_size_like(x, [4, -1], P.pir.core.DataType.FLOAT32, 2.5, 0, 1, P.CPUPlace())
        """,
        X,
        make=pir,
    ),
    *(
        both(f"P.{name}(x), P.{name}(x, 1), P.{name}(x, [0, -1], keepdim=True), P.{name}(x, keepdim=True)", x)
        for names, inputs in {
            "sum max min prod": (X, f64("n", 3, 2), i32("n", 3, 2, low=1), i64("n", 3, 2, low=1)),
            "mean amax amin logsumexp": (X,),
            "all any sum": (flags("n", 2, 2),),
        }.items()
        for name in names.split()
        for x in inputs
    ),
    both("x.max(), x.min(), P.cumsum(x), x + 2 * x, x // 3", given("int64", [2**53 + 1, 2, -3], [2**60 + 1, 1])),
    pir("x.max(), x.min(), x[:2].max(), P.maximum(x, x.flip(0)), x.clip(0, 1)", SPECIAL),
    pir("x[:0].sum(0), (x[:0] > 0).all(0), (x[:0] > 0).any(0)", X),
    *each(
        """
        P.sum(x, 1, "float64"), P.var(x, 1), P.std(x), P.numel(x), P.shape(x), P.is_empty(x)
        [P.linalg.norm(x, p, 1) for p in (0, 1, 2, 3, inf, -inf)], P.linalg.norm(x),
            P.linalg.norm(x, "fro", [1, 2], True)
        F.normalize(x), F.cosine_similarity(x, x.flip(2))
        x.argmax(), x.argmax(1), x.argmin(-1, True), x.argmin(keepdim=True), x.argmax(0, dtype="int32")
        x.argsort(), x.argsort(1, True), x.sort(0), P.kthvalue(x, 2, 1)
        x.topk(2), x.topk(2, 1, False), x.topk(P.shape(x)[:1].astype("int32"))
        x.cumsum(), x.cumsum(1), x.cumsum(-1, "float64")
        P.full([2, 3], 1.5) + x.sum(), P.full(P.shape(x), 7, "int64"), P.full([P.shape(x)[0], 2], True, "bool")
        P.full([2], x.sum()), P.full_like(x, -inf), P.ones_like(x, "int32"), P.empty(P.shape(x)).shape[0] * x
        P.arange(P.shape(x)[2]), P.arange(9, P.shape(x)[0], -2, "int32"), P.arange(0.5, x.max(), 0.25, "float32")
        P.linspace(0, x.max(), 7), P.linspace(-3, 9, P.shape(x)[2].astype("int32"), "int32"), P.linspace(2, 5, 1)
        P.linspace(0, 91, (P.shape(x)[2] * 6).astype("int32") + 1).astype("int32"),
            P.linspace(-1, 1, P.shape(x)[0].astype("int32"))
        P.eye(3) * x.sum(), P.eye(P.shape(x)[:1], P.shape(x)[2:], "int32")
        [P.assign(np.array([[1, 0], [3, 4]], t)) for t in ("float32", "int32", "int64", "bool")], x
        """,
        X,
    ),
    legacy("raw('cumsum', X=x, axis=1, exclusive=True, reverse=True), P.full([2], 2**53 + 1, 'int64')", X),
    pir("C.swiglu(x, x + 1), C.swiglu(x.tile([1, 1, 2]) * P.arange(16.0), None)", f32("n", 3, 8)),
    pir("C.cumsum(x, 1, False, True, True)", X),
    both("x.argmax(1), x.argmin(1), x.topk(2)[0], x.sort(), x.cumsum(1)", i32("n", "w")),
    both("x.argmax(1), x.argsort(), x.cumsum(1)", i64("n", 4)),
    both("P.unique(x, True, True, True), P.unique(x, False, True, True, axis=0, dtype='int32')", i64("k", 2, low=0)),
    both("F.one_hot(x, 5), F.one_hot(x.astype('int32'), P.shape(x)[1].astype('int32'))", i64("n", "w", low=0, high=5)),
    both("F.sequence_mask(x), F.sequence_mask(x, 6, 'float32')", i64("m", low=0, high=5)),
    both(
        "F.softmax_with_cross_entropy(x, y, ignore_index=1, return_softmax=True)",
        f32("m", 4),
        i64("m", 1, low=0, high=4),
    ),
    both("F.softmax_with_cross_entropy(x, y, True, axis=1)", X, POSITIVE),
    both("F.cross_entropy(x, y, use_softmax=False)", f32("m", 4, low=0.1, high=1), i64("m", low=0, high=4)),
    *each(
        """
        P.fft.rfft(x).abs(), P.as_real(P.fft.rfft(x, axis=1, norm="ortho"))
        P.fft.fft2(x, norm="forward").real(), P.fft.ihfft(x).imag(), P.fft.rfft2(x).transpose([2, 0, 1]).abs()
        P.as_real(P.fft.ifft(P.complex(x, x * x))), P.as_complex(P.stack([x, -x], -1)).conj().imag()
        P.signal.frame(x, 4, 2), P.signal.frame(x, 2, 1, 0)
        """,
        X,
    ),
    both("P.signal.stft(x, 16, 4).abs()", f32("n", "k")),
    *each(
        """
        P.allclose(x, y), P.allclose(x, y, 0.0, 9.0), P.isclose(x.floor(), y.floor(), 0.0, 1.0), P.kron(x[0], y)
        P.equal_all(x, y[:1]), P.equal_all(x * 0, y[:1] * 0), P.equal_all(x, x[0]), P.equal_all(x * 1e-10, y * 1e-10)
        x * 1e-8 == y * 1e-8, x * 1e-15 != y * 1e-15, P.maximum(x.log(), y.log()), P.minimum(x.log(), y.log())
        P.cross(x, y, 1), P.cross(x[0].T, y[0].T), P.linalg.multi_dot([x[0], y[0].T, x[0]])
        F.bilinear(x[..., 0], y[..., 0], weight(4, 3, 3), weight(1, 4))
        (P.fft.fft(x) * P.fft.fft(y)).real(), (P.complex(x, y) - y).angle(), P.as_real(P.fft.fft(x).roll(2, 1) * 2)
        P.as_real(P.fft.fft(x) @ P.fft.fft(y).transpose([0, 2, 1])), (y.astype("complex64") * P.fft.fft(x)).imag()
        """,
        X,
        X,
    ),
    pir("P.copysign(x, y), F.rrelu(x, training=False), P.as_real(P.concat([P.fft.fft(x), P.fft.fft(y)]))", X, X),
    pir("C.cumprod(x, 1, True, True), P.empty(P.shape(x)).isnan().astype('int32') * 0", X),
    *each(
        """
        x.cumprod(1), x.cumprod(-1), x[:1].cumprod(0), P.cummax(x.floor(), 2), P.cummin(x.floor(), 1, "int32")
        P.cummax(x.log(), 2), P.cummin(x.log(), 2), P.logsumexp(x * 100, 1), P.logsumexp(x - inf, 1)
        P.diag_embed(x), P.diag_embed(x, -1, 2, 0), P.diag_embed(x, 2, 1, 3), P.angle(x)
        P.tril_indices(4, 3, 1), P.triu_indices(4, 5, -1, "int32"), P.logspace(0, x.max(), 5)
        P.bincount(x.flatten().abs().astype("int64")), P.bincount(x.flatten().abs().astype("int32"), x.flatten(), 9)
        P.fft.irfft(P.fft.rfft(x)), P.fft.irfft2(P.fft.rfft2(x) * 2, norm="ortho"), P.fft.hfft(P.fft.fft(x), axis=1)
        P.fft.irfft(P.fft.fft(x), 5, 1), P.signal.overlap_add(x, 2), P.signal.overlap_add(x, 3, 0)
        [P.arange(a / 10, b / 10, c / 10, "float32") for a in (0, 1) for b in (3, 7, 12) for c in (1, 3, 4)], x
        P.arange(0, 4.5, 1.5, "int64"), nn.SpectralNorm([6, 4, 3], 1, 2)(weight(6, 4, 3)) * x.sum()
        """,
        X,
    ),
    both("P.linalg.inv(x), P.linalg.inv(x[0].tril().flip(0)), P.linalg.det(x)", f32("n", 4, 4)),
]

# Checked by shape, type and distribution.
RANDOM = each(
    """
    P.normal(1.0, 2.0, [P.shape(x)[0], 4000])
    P.uniform([P.shape(x)[0], 4000], "float64", -1.0, 3.0)
    P.randint(2, 7, [P.shape(x)[0], 4000])
    P.bernoulli(P.full([P.shape(x)[0], 4000], 0.3))
    P.multinomial(x, 4000, True)
    P.multinomial(x.tile([2000, 1]), 2)
    """,
    given("float32", [[1, 0, 2, 5]] * 2, [[4, 1, 0, 1]] * 3),
)
