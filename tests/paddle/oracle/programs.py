"""Functions for the tables that don't fit on a line. Paddle converts their Python control flow."""

import os

import paddle

PIR = not paddle.__version__.startswith("2.") and os.environ.get("FLAGS_enable_pir_api") != "0"  # noqa: SIM112


def append_op(kind, inputs, outputs, attributes):
    helper = paddle.base.layer_helper.LayerHelper(kind)
    results = {name: helper.create_variable_for_type_inference(dtype) for name, dtype in outputs.items()}
    helper.append_op(
        type=kind, inputs={k: v for k, v in inputs.items() if v is not None}, outputs=results, attrs=attributes
    )
    return list(results.values())


def nms(boxes, scores, counts=None, **changes):
    options = dict(score_threshold=0.3, nms_top_k=30, keep_top_k=20, nms_threshold=0.3, normalized=True, nms_eta=1.0)
    options = options | {"background_label": -1} | changes
    if PIR:
        return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *options.values())
    outputs = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    return append_op("multiclass_nms3", {"BBoxes": boxes, "Scores": scores, "RoisNum": counts}, outputs, options)


def quantized(x, scale, axis, bits, rounding, by_hand=False):
    results, zero, high = [x], paddle.zeros_like(scale), 2 ** (bits - 1) - 1
    for kind in ("quantize_linear", "dequantize_linear"):
        if by_hand and kind == "dequantize_linear":
            results.append(results[-1] * scale.reshape([-1, 1, 1]) / high)
        elif PIR:
            options = (axis, bits, -high - 1, high, rounding, True, False)
            results.append(getattr(paddle._C_ops, kind)(results[-1], scale, zero, scale * 1, scale * 2, *options)[0])
        else:
            options = {"quant_axis": axis, "bit_length": bits, "round_type": rounding, "is_test": True}
            results += append_op(kind, {"X": results[-1], "Scale": scale, "ZeroPoint": zero}, {"Y": "float32"}, options)
    return results[1:]


def fused_layer_norm(*tensors):
    """The CPU build has no kernel for this op, so it is written into the program without shape inference."""
    kind = "fused_bias_dropout_residual_layer_norm"
    paddle.base.framework.Operator.OP_WITHOUT_KERNEL_SET.add(kind)
    inputs = dict(zip(["X", "Residual", "Bias", "LnScale", "LnBias"], tensors, strict=True))
    outputs = dict.fromkeys(["Y", "BiasDropoutResidualOut", "DropoutMaskOut", "LnMean", "LnVariance"], "float32")
    options = {"dropout_rate": 0.3, "is_test": True, "dropout_implementation": "upscale_in_train", "ln_epsilon": 1e-3}
    return append_op(kind, inputs, outputs, options)[0]


def static_list(x):
    items = paddle.tensor.create_array("float32")
    for index in range(3):
        paddle.tensor.array_write(x * index, paddle.full([1], index, "int64"), items)
    picked = paddle.tensor.array_read(items, paddle.shape(x)[:1].astype("int64") - 1)
    return picked, paddle.tensor.array_length(items), paddle.tensor.manipulation.tensor_array_to_tensor(items, 0)[0]


def assign_in_place(x):
    y = x * 2
    before = y + 1
    y[0] = 5
    y[:, 1:3] = x[:, :2]
    return before, y


def branch(x):
    if x.sum() > 0:  # noqa: SIM108
        y = x * 2
    else:
        y = x - 1
    return y


def branch_of_shapes(x):
    y = x
    if x.sum() > 0:
        y = paddle.concat([x, x])
    return y + 1


def early_return(x):
    if x.sum() > 0:
        return x.exp()
    return x.abs()


def nested_branches(x):
    y, z = x, x.sum()
    if x.max() > 0:
        if x.min() > 0:
            y = x * 3
        else:
            z = z - 1
    else:
        y = -x
    return y, z


def countdown(x):
    while x.abs().sum() > 1:
        x = x * 0.5
    return x


def nested_loops(x):
    total = paddle.zeros([4])
    for i in range(paddle.shape(x)[0]):
        for j in range(i + 1):
            if x[j].sum() > 0:  # noqa: SIM108
                total = total + x[i]
            else:
                total = total * 0.5 - x[j]
    return total


def growing_loop(x):
    y = x
    while paddle.shape(y)[0] < 9:
        y = paddle.concat([y, x + y.mean()])
    return y


def loop_with_break(x):
    for i in range(paddle.shape(x)[0] * 5):
        if i == 1:
            continue
        x = x + 1
        if x.sum() > 40:
            break
    return x


def never_entered(x):
    while x.sum() > 0:
        x = x - 1
    return x


def append_then_concat(x):
    parts = []
    for i in range(paddle.shape(x)[0]):
        parts.append(x * i.astype("float32"))
    return paddle.concat(parts).transpose([1, 0])


def append_then_stack(x):
    parts = []
    for i in range(paddle.shape(x)[0]):
        parts.append(x[i].argmax() + i.astype("int64"))
    return paddle.stack(parts)


def read_and_overwrite(x):
    parts = [x[0] * 1]
    for i in range(paddle.shape(x)[0]):
        parts.append(parts[-1] + x[i])
        parts[0] = parts[0] * 2
    return paddle.stack(parts, 1), parts[1]


def append_in_branch(x):
    parts = [x[0] * 1]
    for i in range(paddle.shape(x)[0]):
        if x[i].sum() > 0:
            parts.append(x[i] * 2)
    return paddle.concat(parts)


def assign_in_loop(x):
    y = paddle.zeros_like(x)
    for i in range(paddle.shape(x)[0]):
        y[i] = x[i] + y.sum()
    return y


def pop_and_slice(x):
    parts = [x[0] * 1]
    for i in range(paddle.shape(x)[0]):
        parts.append(x[i] + parts[-1])
    last = parts.pop()
    return last, paddle.concat(parts[1:])
