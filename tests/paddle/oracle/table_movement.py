"""Ops that move elements about."""

from .case import both, each, f32, flags, given, i32, i64, legacy, pir, tensor

X, IMAGE = f32("n", 6, "w"), f32("n", 8, "h", "w")

CASES = [
    *each(
        """
        x.reshape([0, -1]), x.reshape([-1, 2, 3]), x.reshape([P.shape(x)[2], -1, 2]), x.reshape(P.shape(x).flip(0))
        x.flatten(), x.flatten(1), x.flatten(0, 1), x.sum().flatten(), x.transpose([2, 0, 1])
        x.unsqueeze(0), x.unsqueeze([1, -1]), x.unsqueeze([3, 0, 2]), x.sum().unsqueeze(0)
        x[:, :1].squeeze(1), x.squeeze(1), x[:, :1].squeeze(), x[:, :1].squeeze([0, 1]) * 2
        x[:1].squeeze(0).transpose([1, 0])
        P.concat([x, x * 2], 1), P.concat([x, x[:0], x]), P.concat([x], -1), P.stack([x, x + 1], -1), P.stack([x], 1)
        P.concat([x, x], P.full([1], 2, "int32"))
        x.split(3, 1), x.split([1, -1, 2], 1), x.split([2, -1], -1), x.chunk(1), x.unbind(1), P.unstack(x, -2)
        x.split([P.shape(x)[:1], -1], 2)
        x[:, :1].expand([2, -1, 4, -1]), x[0, 0].expand(P.shape(x)), x[0].expand([P.shape(x)[0], 6, -1])
        P.ones([2, 2]).expand([5, -1, -1]) * x.sum(), x[:1, :, :1].expand_as(x), P.broadcast_tensors([x[:, :1], x[0]])
        x.tile([2]), x.tile([2, 1, 1, 3]), x.tile([P.shape(x)[0].astype("int32"), 1, 2])
        P.meshgrid(x[0, 0], x[0, :, 0], x[:, 0, 0]), x.flip([0, -1]), x.flip(1)
        x.roll(3), x.roll([1, -9], [0, 2]), x.roll(13, 1), x.roll(P.shape(x)[:1], 2)
        x.repeat_interleave(2, 1), x.repeat_interleave(3), x.repeat_interleave(P.to_tensor([1, 0, 2, 0, 0, 3]), 1)
        x.tril(), x.triu(1), x.tril(-2), x[0].triu(-1)
        F.pad(x, [1, 0, 0, 2, 3, 1], value=1.5), F.pad(x, [1, 2], "reflect", data_format="NCL")
        x[1], x[-1], x[:, 1:-1], x[..., -3:], x[0, 2, 1], x[:, None, 2], x[:, 9:], x[-1, -1, -1]
        x[::-1], x[:, ::2], x[:, 4:1:-1, ::3], x[0, ::-2], x[..., -2::-3], x[:, :-3:-1]
        x[:, P.shape(x)[0]], x[..., 1 : P.shape(x)[0] + 1], x[:, P.shape(x)[0] - 3],
            P.strided_slice(x, [2], [7], [1], -P.shape(x)[:1])
        P.concat([P.shape(x)[:1], P.shape(x)[2].unsqueeze(0)]), P.crop(x, [1, 2, -1], [1, 3, 0])
        x[:, [0, 2]], x[[0, 1], [3, 4]], x[x > 0], x[x[:, 0, 0] > -9], x[[0, 1], :, [3, 4]]
        P.nonzero(x > 1), P.nonzero(x > 9), P.masked_select(x, x > 0)
        put(x + 0, (1, 1), 1.0), put(x + 0, (slice(None), slice(1, 3)), 5), put(x + 0, -1, inf)
        put(x + 0, (..., slice(None, None, 2)), 2.5), put(x + 0, (slice(None), slice(4, 0, -2)), x[:, :2])
        put(x + 0, (slice(None), 2), x[:, 0]), put(x + 0, (0, None, slice(1, 3)), x[1, 0]), put(x + 0, ..., x[0])
        put(x + 0, (0, slice(0, 2), 0), np.float32([7, 8])), put(x + 0, (slice(None), P.shape(x)[0]), x[0, 0])
        put(x + 0, (..., slice(1, P.shape(x)[0])), -1.0), put(x + 0, (slice(None), slice(3, 3)), 1.0)
        put(x + 0, x > 0, 0.5), put(x + 0, ([0, 1], [2, 3]), 4.0), put(x + 0, (slice(None), [1, 4]), x[:, :2])
        """,
        X,
    ),
    both("x.squeeze(0), x.squeeze([0, 1]) + 1, x.squeeze()", given("float32", [[1, 2]], [[3], [4]])),
    pir("x[-14:-9:-2], x[:, 4:1], x[:, 1:4:-1], put(x + 0, (0, slice(-11, None, -2)), 9.0)", X),
    pir("C.set_value_with_tensor(x, x[:, :2] * 2, [1], [5], [2], [1], [], [])", X),
    pir("programs.assign_in_place", X, layer=True),
    *each(
        """
        raw("reshape", X=x, shape=[0, -1]), raw("transpose", X=x, axis=[1, 0, 2])
        raw("flatten2", "Out _XShape", X=x, axis=2)
        raw("expand", X=x, expand_times=[1, 2, 1])
        """,
        X,
        make=legacy,
    ),
    legacy(
        "[raw(kind, X=[x, -x * x], start_index=1, length=n) "
        "for kind in ('partial_concat', 'partial_sum') for n in (2, -1)]",
        f32("n", 6),
    ),
    *(
        both(
            "x[::-1, 1:], P.concat([x, x]), x.split(2, 1), x.transpose([1, 0]), x.tile([2, 1]), x[:1].expand([3, 4]), "
            "x.flip(0), put(x.clone(), (0, slice(1, 3)), x[1, :2]), x.tril(), x.unsqueeze(0)",
            tensor(dtype, "n", 4),
        )
        for dtype in ("bool", "int32", "int64", "float64")
    ),
    *(
        both("x.reshape([2, -1])[1:].astype('float32')", tensor(t, "n", 4, low=0, high=99))
        for t in ("uint8", "int8", "float16")
    ),
    *each(
        """
        F.pixel_shuffle(x, 2), F.channel_shuffle(x, 4), F.maxout(x, 2)
        F.pad(x, P.to_tensor([1, 2, 0, 3], "int32")), F.pad(x, [2, 1, 1, 3], "circular"),
            F.pad(x, [2, 0, 0, 1], "replicate")
        F.unfold(x, 3), F.unfold(x, [2, 3], [2, 1], [1, 0, 2, 1], [1, 2])
        F.temporal_shift(P.concat([x, x * 2]), 2), F.temporal_shift(P.concat([x, -x, x * 2]), 3, 0.2)
        """,
        IMAGE,
    ),
    both(
        "F.pixel_shuffle(x, 2, 'NHWC'), F.channel_shuffle(x, 2, 'NHWC'), F.pixel_unshuffle(x, 2, 'NHWC'), "
        "F.temporal_shift(x, 2, data_format='NHWC')",
        f32("H", 4, 6, 8),
    ),
    both("F.pixel_unshuffle(x, 2)", f32("n", 3, 4, 6)),
    legacy("raw('shuffle_channel', X=x, group=2)", IMAGE),
    pir("C.shuffle_channel(x, 2)", IMAGE),
    *(
        both("x.gather(y), x.gather(y, 1), x.gather(y, P.full([1], 2, 'int32'))", X, index)
        for index in (i64(low=0, high=2), i32("m", low=0, high=2), i64("m", 1, low=0, high=2))
    ),
    both(
        "x.index_select(y, 1), x.index_select(y, -1), P.index_add(x, y, 1, x.index_select(y, 1))",
        X,
        i64("m", low=0, high=6),
    ),
    *(
        both("x.gather_nd(y)", X, index)
        for index in (i32("m", 2, low=0, high=2), i64(3, low=0, high=2), i64(2, "m", 1, low=0, high=2))
    ),
    both("P.index_sample(x, y)", f32("n", "w"), i32("n", "m", low=0, high=8)),
    both("F.embedding(x, weight(5, 3)), F.embedding(x, weight(5, 3), 2)", i64("n", "m", low=0, high=5)),
    legacy("raw('lookup_table', W=weight(5, 3), Ids=x, padding_idx=1)", i64("m", 1, low=0, high=5)),
    both("x.take_along_axis(y, 1), x.take_along_axis(y[:1, :, :1], 1)", f32(2, 6, 4), i64(2, "m", 4, low=0, high=6)),
    *(
        both(f"x.put_along_axis(y, z, 1, {how!r}, {own}, False)", f32("n", 6), i64("n", 4, low=0, high=6), f32("n", 4))
        for how in ("assign", "add", "mul", "mean", "amax", "amin")
        for own in (True, False)
    ),
    both("x.put_along_axis(y, z, 1, 'mean', True, False)", i64("n", 6), i64("n", 4, low=0, high=6), i64("n", 4)),
    both("F.gather_tree(x, x % 3)", i64("m", 2, 3, low=0, high=9)),
    both("F.fold(x, [6, 7], [2, 3], [2, 1], [1, 0], [1, 2])", f32(2, 12, 12)),
    both("P.scatter(x, y, z), P.scatter(x, y, z, False)", f32("w", 3), i64("m", low=0, high=4), f32("m", 3)),
    both("P.scatter(x, y, z)", f32("w", 3), i32(low=0, high=4), f32(3)),
    both("P.scatter_nd_add(x, y, z)", f32(3, 4, "n"), i64("k", 2, low=0, high=3), f32("k", "n")),
    both("P.scatter_nd(x, y, [4, 3])", i32("m", 2, 1, low=0, high=4), i64("m", 2, 3)),
    both("x.index_put((y, y), z), x.index_put((y,), z[:1], True)", f32(4, 4), i64("m", low=-4, high=4), f32("m")),
    both("x.index_put((y,), z), x.index_put((y,), z, True), x.index_put((y,), x[0])", f32("m", 4), flags("m"), f32(1)),
    both("P.searchsorted(x.sort(), y), P.searchsorted(x[0].sort(), y, True, True)", i64("n", "w"), i64("n", 4)),
]
