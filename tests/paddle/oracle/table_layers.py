"""Layers, detection, quantisation and control flow."""

from .case import both, each, f32, f64, flags, given, i32, i64, legacy, pir

IMAGE, LAST, VOLUME = f32("n", 4, "h", "w"), f32("n", "h", "w", 4), f32("n", 4, "d", "h", "w")
STATISTICS = "weight(4), weight(4, low=0.5), weight(4), weight(4)"
BOXES, SCORES = f32("n", "k", 4, low=0, high=30, boxes=True), f32("n", 4, "k", low=0, high=1)
SEQUENCE, MATRIX = f32("n", "m", 4), f32("n", 4)

CASES = [
    *each(
        f"""
        F.conv2d(x, weight(6, 2, 3, 2), weight(6), 2, [1, 0, 2, 1], 1, 2), F.conv2d(x, weight(4, 1, 3, 3), groups=4)
        F.conv2d(x, weight(3, 4, 3, 4), None, 2, "SAME"), F.conv2d(x, weight(3, 4, 3, 3), None, 1, "VALID", 2)
        F.conv2d_transpose(x, weight(4, 3, 3, 3), weight(3), 2, 1, 1),
            F.conv2d_transpose(x, weight(4, 1, 2, 2), stride=2, groups=4)
        F.conv2d_transpose(x, weight(4, 3, 3, 3), None, 2, 1, output_size=P.shape(x)[2:] * 2)
        F.conv2d(x, x[:, :, :-4, :-4]), F.conv2d_transpose(x, x[0].unsqueeze(1), stride=2)
        F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False)
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.max_pool2d(x, 3, 2, "SAME"), F.max_pool2d(x, 3, 2, 1, True)
        F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, [11, 2])
        F.adaptive_max_pool2d(x - 9, 3), F.adaptive_max_pool2d(x, [2, 5], True), F.adaptive_max_pool2d(x, 1)
        F.batch_norm(x, {STATISTICS}, epsilon=1e-3), F.instance_norm(x, weight=weight(4), bias=weight(4)),
            F.instance_norm(x)
        nn.GroupNorm(2, 4, 1e-3)(x), nn.GroupNorm(4, 4, weight_attr=False, bias_attr=False)(x)
        F.interpolate(x, scale_factor=2), F.interpolate(x, [9, 5]), F.interpolate(x, scale_factor=[1.7, 0.6])
        F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, [5, 11], mode="bilinear", align_corners=True)
        F.interpolate(x, [9, 5], mode="bicubic"), F.interpolate(x, scale_factor=1.5, mode="bicubic", align_corners=True)
        F.interpolate(F.conv2d(x, weight(4, 4, 3, 3), None, 2), P.shape(x)[2:], mode="bilinear") + x
        F.interpolate(x[..., ::2], [P.shape(x)[2], P.shape(x)[3]]), F.interpolate(x, [3, 3], mode="area")
        F.interpolate(x, scale_factor=P.shape(x)[:2].astype("float32") / 2, mode="bilinear")
        """,
        IMAGE,
    ),
    both("F.conv2d_transpose(x, weight(4, 3, 3, 3), None, 2, output_size=[16, 17])", f32("n", 4, 7, 8)),
    both("F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, [7, 4])", f32("n", 2, 7, 8)),
    pir("F.adaptive_avg_pool2d(x, [P.shape(x)[0], P.shape(x)[1]])", IMAGE),
    pir("F.lp_pool2d(x, 2, 2), F.lp_pool2d(x.abs(), 1.5, [3, 2], 2, 1, True), F.lp_pool2d(x, 1, 3, 2, 'SAME')", IMAGE),
    *(
        both(f"P.text.viterbi_decode(x, weight(4, 4), y, {ends})", SEQUENCE, given("int64", [5, 2], [1, 7, 4]))
        for ends in (True, False)
    ),
    *each(
        """
        F.conv2d(x, weight(6, 2, 3, 2, dtype="float64"), None, 2, [1, 0, 2, 1], [1, 2], 2), F.instance_norm(x, eps=0.5)
        F.conv2d(x, weight(3, 4, 3, 3, dtype="float64"), None, 2, "SAME"), F.interpolate(x, scale_factor=2)
        F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 2, 2, "SAME", exclusive=False), F.max_pool2d(x, 2)
        """,
        f64("n", 4, "h", "w"),
        tolerance=1e-13,
    ),
    both("F.local_response_norm(x, 3)", f32("n", 4, 5, 6)),
    *each(
        f"""
        F.conv2d(x, weight(6, 4, 3, 3), weight(6), 2, 1, data_format="NHWC"), F.avg_pool2d(x, 2, data_format="NHWC")
        F.conv2d_transpose(x, weight(4, 3, 3, 3), None, 2, data_format="NHWC"), F.adaptive_avg_pool2d(x, 3, "NHWC")
        F.batch_norm(x, {STATISTICS}, data_format="NHWC"), nn.GroupNorm(2, 4, data_format="NHWC")(x)
        F.layer_norm(x, 4, weight(4), weight(4)), F.layer_norm(x / 30, 4, epsilon=1e-3)
        F.interpolate(x, [5, 9], mode="bilinear", data_format="NHWC"),
            F.pad(x, [1, 2, 3, 0], "reflect", data_format="NHWC")
        """,
        LAST,
    ),
    both("F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2)", f32("n", 3, 6, 8)),
    *(
        both(
            f"V.generate_proposals(x, y, z, u, u / 300, {options}, return_rois_num=True)",
            *(
                f32("n", 3, 5, 4),
                f32("n", 12, 5, 4),
                f32("n", 2, low=30, high=50),
                f32(5, 4, 3, 4, low=0, high=40, boxes=True),
            ),
        )
        for options in ("40, 9, 0.5, 4.0", "0, 99, 0.7, 2.0, 0.9, True", "40, 9, 0.5, 999.0")
    ),
    *(
        both(
            f"V.distribute_fpn_proposals(x, 2, 5, 4, 224, {offset}, y)",
            *(f32("k", 4, low=0, high=600, boxes=True), given("int32", [25, 35], [40, 1, 49])),
        )
        for offset in (False, True)
    ),
    both("F.layer_norm(x, [3, 4], weight(12), weight(12))", f32("n", 3, 4)),
    both(f"F.batch_norm(x, {STATISTICS}), nn.GroupNorm(1, 4)(x)", MATRIX),
    *each(
        f"""
        F.conv3d(x, weight(3, 4, 2, 3, 3), weight(3), [1, 2, 2], 1),
            F.conv3d_transpose(x, weight(4, 2, 2, 3, 3), None, 2, 1)
        F.max_pool3d(x, 2), F.avg_pool3d(x, 3, 2, 1), F.adaptive_avg_pool3d(x, [2, 3, 3]),
            F.batch_norm(x, {STATISTICS}, data_format="NCDHW")
        F.max_pool3d(x, 3, 2, 1, True), F.adaptive_max_pool3d(x, 3, True)
        F.interpolate(x, [3, 9, 5], mode="trilinear", data_format="NCDHW"),
            F.interpolate(x, scale_factor=2, data_format="NCDHW")
        """,
        VOLUME,
    ),
    *each(
        """
        F.conv1d(x, weight(3, 4, 3), None, 2, 1), F.conv1d_transpose(x, weight(4, 2, 3), stride=2), F.max_pool1d(x, 2)
        F.interpolate(x, [11], mode="linear", data_format="NCW"), F.adaptive_avg_pool1d(x, 3)
        """,
        f32("n", 4, "w"),
    ),
    *(
        legacy(f"raw('{kind}_interp', X=x, interp_method='{kind}', {size}, align_corners={corners}, align_mode=0)", x)
        for kind, x in dict(
            nearest=IMAGE, bilinear=IMAGE, bicubic=IMAGE, linear=f32("n", 4, "w"), trilinear=VOLUME
        ).items()
        for size, corners in (("scale=1.7", False), ("out_d=3, out_h=9, out_w=5", True))
    ),
    legacy("raw('affine_channel', X=x, Scale=weight(4), Bias=weight(4), data_layout='NCHW')", IMAGE),
    legacy("raw('lrn', 'Out _MidOut', X=x, n=3, k=1.5, alpha=0.1)", IMAGE),
    pir("C.affine_channel(x, weight(4), weight(4), 'NHWC')", LAST),
    *(
        legacy(
            "raw('data_norm', 'Y _Means _Scales', X=x.clip(0), BatchSize=weight(4, low=0.5), BatchSum=weight(4), "
            f"BatchSquareSum=weight(4, low=0.5), slot_dim={slot})",
            f32("m", 4),
        )
        for slot in (-1, 2)
    ),
    legacy(
        "programs.fused_layer_norm(x, y, z, u, v)",
        *(SEQUENCE, SEQUENCE, f32(4), f32(4), f32(4)),
        reference="F.layer_norm(x + z + y, 4, u, v, 1e-3)",
    ),
    *(
        both(f"F.grid_sample(x, y, {mode!r}, {padding!r}, {corners})", IMAGE, f32("n", "m", 3, 2, low=-1.6, high=1.6))
        for mode in ("bilinear", "nearest")
        for padding in ("zeros", "border", "reflection")
        for corners in (True, False)
    ),
    *(
        both(  # Many of these places lie halfway between two pixels.
            f"[F.grid_sample(x, y.round() / 4, 'nearest', {padding!r}, corners) for corners in (True, False)]",
            *(f32("n", 2, 5, 8), f32("n", "m", 9, 2, low=-9, high=9)),
        )
        for padding in ("zeros", "border", "reflection")
    ),
    both("F.grid_sample(x, y.round() / 4, 'nearest')", f32("n", 2, 3, 5, 9), f32("n", 2, "m", 9, 3, low=-5, high=5)),
    both("F.grid_sample(x, y)", VOLUME, f32("n", 2, "m", 3, 3, low=-1.2, high=1.2)),
    both(
        "F.affine_grid(x, [2, 1, 4, 5]), F.affine_grid(x, P.shape(y).astype('int32'), False)",
        f32(2, 2, 3),
        f32(2, 1, "h", "w"),
    ),
    *(
        both(f"networks.Recurrent(nn.{layer})", SEQUENCE, layer=True)
        for layer in (
            "LSTM(4, 5)",
            "LSTM(4, 3, 2, 'bidirect')",
            "GRU(4, 5, 2, time_major=True)",
            "GRU(4, 3, 1, 'bidirect')",
            "SimpleRNN(4, 5, 2)",
            "SimpleRNN(4, 5, activation='relu')",
            "RNN(nn.GRUCell(4, 3))",
            "BiRNN(nn.LSTMCell(4, 3), nn.LSTMCell(4, 3))",
        )
    ),
    *(
        both(
            f"networks.Recurrent(nn.{layer}(4, 3, 2, 'bidirect'))",
            SEQUENCE,
            given("int64", [5, 2], [1, 9, 0]),
            layer=True,
        )
        for layer in ("LSTM", "GRU", "SimpleRNN")
    ),
    *(
        both(
            f"V.yolo_box(x, y, [10, 13, 16, 30], 3, 0.3, 8, {options})",
            f32("n", channels, "h", "w"),
            i32("n", 2, low=50, high=99),
        )
        for options, channels in (("", 16), ("False, scale_x_y=1.2", 16), ("iou_aware=True, iou_aware_factor=0.3", 18))
    ),
    *each(
        """
        V.prior_box(x, y, [8.0, 16.0], [12.0, 30.0], [2.0, 1.0, 3.0], flip=True, clip=True)
        V.prior_box(x, y, [8.0], [12.0], [2.0], steps=[6.0, 7.0], offset=0.3, min_max_aspect_ratios_order=True)
        """,
        IMAGE,
        f32("n", 1, "H", "W"),
    ),
    legacy(
        "raw('anchor_generator', 'Anchors Variances', Input=x, anchor_sizes=[32.0, 64.0], "
        "aspect_ratios=[0.5, 1.0, 2.0], variances=[0.1, 0.1, 0.2, 0.2], stride=[16.0, 8.0], offset=0.5)",
        IMAGE,
    ),
    *(
        legacy(
            "raw('density_prior_box', 'Boxes Variances', Input=x, Image=y, densities=[1, 3], fixed_sizes=[9.0, 32.0], "
            f"fixed_ratios=[1.0, 2.0], variances=[0.1, 0.1, 0.2, 0.2], {options})",
            *(IMAGE, f32("n", 1, "H", "W")),
        )
        for options in ("clip=False", "step_w=8.0, step_h=11.0, offset=0.3")
    ),
    pir("C.anchor_generator(x, [32.0, 64.0], [0.5, 1.0, 2.0], [0.1, 0.1, 0.2, 0.2], [16.0, 8.0], 0.5)", IMAGE),
    *each(
        """
        V.box_coder(x, x / 9 + 1, y[0]), V.box_coder(x, [0.1, 0.1, 0.2, 0.2], x[:3] + 1, box_normalized=False)
        V.box_coder(x, x / 30, y, "decode_center_size"),
            V.box_coder(x, [0.1, 0.1, 0.2, 0.2], y, "decode_center_size", False, 1)
        V.nms(x, 0.2), V.nms(x, 0.1, y[0, :, 0]), V.nms(P.where(x > 6, x - 7, x), 0.0)
        """,
        f32("m", 4, low=0, high=9, boxes=True),
        f32("m", "m", 4),
    ),
    *(
        both(
            f"V.roi_{kind}(x, y, z, (2, 3), 0.5, {options})",
            IMAGE,
            f32("m", 4, low=-2, high=16, boxes=True),
            given("int32", [2, 3], [4, 0, 5]),
        )
        for kind, options in [("pool", ""), *(("align", f"{n}, {b}") for n in (-1, 2) for b in (True, False))]
    ),
    both("V.deform_conv2d(x, y, weight(6, 4, 3, 3), padding=1)", IMAGE, f32("n", 18, "h", "w")),
    both(
        "V.deform_conv2d(x, y[..., ::2, :], weight(6, 2, 3, 1), weight(6), [2, 1], [2, 0], [2, 1], 2, 2, "
        "z[..., ::2, :])",
        *(IMAGE, f32("n", 12, "h", "w"), f32("n", 6, "h", "w")),
    ),
    *each(
        """
        programs.nms(x, y)
        programs.nms(x, y, nms_top_k=-1, keep_top_k=-1, background_label=1)
        programs.nms(x, y, nms_top_k=7, keep_top_k=100, normalized=False)
        programs.nms(x, y, nms_threshold=0.7, nms_eta=0.8, keep_top_k=200)
        programs.nms(x, y * P.arange(P.shape(y)[0]).astype("float32").clip(0, 1).reshape([-1, 1, 1]))
        programs.nms(x, y, score_threshold=2.0)
        programs.nms(x, (y * 4).floor())
        programs.nms(P.where(x > 20, x - 25, x).floor(), y, keep_top_k=200)
        V.matrix_nms(x, y, 0.3, 0.2, 20, 30, return_index=True)
        V.matrix_nms(x, y, 0.5, 0.4, -1, -1, True, 1.5, -1, False, True)
        V.matrix_nms(x, y * P.arange(P.shape(y)[0]).astype("float32").clip(0, 1).reshape([-1, 1, 1]), 0.3, 0.2, 20, 30)
        V.matrix_nms((x / 12).floor(), y, 0.3, 0.01, -1, 90, False, 2.0, -1, False)
        V.matrix_nms(P.where(x > 20, x - 25, x).floor(), y, 0.3, 0.01, -1, 90, False, 2.0, -1)
        V.matrix_nms(x, y, 2.0, 0.2, 20, 30, return_index=True)
        """,
        BOXES,
        SCORES,
    ),
    both(
        "programs.nms(x, y, z, keep_top_k=12)",
        *(
            f32("k", 3, 4, low=0, high=30, boxes=True),
            f32("k", 3, low=0, high=1),
            given("int32", [25, 35], [40, 0, 50]),
        ),
    ),
    *(
        legacy(
            f"raw('multiclass_nms', BBoxes=x, Scores=y, score_threshold={least}, nms_top_k=20, keep_top_k=9)",
            BOXES,
            SCORES,
        )
        for least in (0.3, 2.0)
    ),
    *(
        case
        for count, *options in ((1, -1, 8, 0), (4, 1, 8, 0), (1, -1, 4, 1), (4, 1, 8, 1))
        for code in [f"programs.quantized(x, weight({count}, low=1, high=3), *{options}"]
        # Paddle 3 runs its quantising kernel for dequantize_linear too, so arithmetic stands in for it there.
        for case in (legacy(f"{code})", IMAGE), pir(f"{code})", IMAGE, reference=f"{code}, by_hand=True)"))
    ),
    *each(
        """
        raw("fake_quantize_dequantize_abs_max", "Out _OutScale", X=x, bit_length=8)
        raw("fake_channel_wise_quantize_dequantize_abs_max", "Out _OutScale", X=x, bit_length=8, quant_axis=1)
        raw("fake_quantize_dequantize_moving_average_abs_max", "Out _OutScale", X=x, InScale=weight(1, low=1, high=2),
            is_test=True)
        raw("fake_quantize_moving_average_abs_max", "Out _OutScale", X=x, InScale=weight(1, low=1, high=2),
            is_test=True)
        raw("fake_dequantize_max_abs", X=x, Scale=weight(1), max_range=127.0)
        raw("fake_quantize_abs_max", "Out OutScale", X=x, bit_length=6)
        raw("fake_channel_wise_dequantize_max_abs", X=x, Scales=[weight(4)], quant_bits=[6], quant_axis=1)
        raw("fake_channel_wise_dequantize_max_abs", X=x, Scales=[weight(4), weight(1)], quant_bits=[8, 6])
        """,
        IMAGE,
        make=legacy,
    ),
    *(
        legacy(f"networks.Quantized({options})", f32("n", 3, 16, 16), layer=True, tolerance=5e-2)
        for options in ("", "False", "False, 'moving_average_abs_max', 'abs_max'")
    ),
    *(
        both(f"programs.{name}", given("float32", [[1, 2, 3, 4]] * 2, [[-1, -2, 0.5, -4]] * 3), layer=True)
        for name in [
            "branch",
            "branch_of_shapes",
            "early_return",
            "nested_branches",
            "countdown",
            "nested_loops",
            "growing_loop",
            "loop_with_break",
            "never_entered",
            "append_then_concat",
            "append_then_stack",
            "read_and_overwrite",
            "append_in_branch",
            "assign_in_loop",
            "pop_and_slice",
        ]
    ),
    both(
        "P.static.nn.switch_case(y, {0: lambda: x + 1, 2: lambda: x * 2}, lambda: -x)", MATRIX, given("int32", [2], [5])
    ),
    both("P.static.nn.cond(y, lambda: (x + 1, x.sum()), lambda: (x, x.max()))", MATRIX, given("bool", [True], [False])),
    both("programs.static_list(x)", MATRIX),
    both("P.where(x, y, y * 2)", flags("n", 4), i64(4)),
]

# Paddle runs these. Each is refused, with this in its reason.
REFUSED = {
    both("programs.nms(x, y)", f32("n", "m", 8), f32("n", 2, "m")): "polygons",
    both("F.interpolate(x.astype('uint8'), [9, 9], mode='bilinear')", IMAGE): "interpolates integers",
    both("P.fft.fft(x).exp().abs()", MATRIX): "complex numbers",
}
