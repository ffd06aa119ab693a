"""The part of MNN's FlatBuffers schema that graphferry uses, as of MNN 3.6.

A table lists its fields in slot order as `name:type=default`. The type is i32 unless given, and `-` is a slot that is
skipped. `[type]` is a list and `type[]` a NumPy array. An enum lists its names in order; `name=n` restarts the count.
"""

import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

PRODUCER = "graphferry"
STATIC = 2  # The usage of a file that was saved for fixed shapes.

SCALARS = {
    name: np.dtype(f"<{code}")
    for name, code in zip(("bool", "i8", "u8", "i32", "u32", "i64", "f16", "f32"), "?bBiIqef", strict=True)
}

_ENUMS = {
    "OpType:i32": """
        AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll Cast Concat Const
        Convolution ConvolutionDepthwise Crop CropAndResize ImageProcess Deconvolution DeconvolutionDepthwise
        Dequantize DetectionOutput Dropout Eltwise ELU Unique Exp ExpandDims Fill Flatten Im2Col Gather GatherV2 Im2Seq
        InnerProduct Input Interp Log LRN LSTM MatMul MoE NonMaxSuppression NonMaxSuppressionV2 Normalize Pack Padding
        Permute Pooling Power PReLU PriorBox Proposal QuantizedAvgPool QuantizedBiasAdd QuantizedConcat
        QuantizedDepthwiseConv2D QuantizedLogistic RasterAndInterpolate QuantizedMaxPool Texture RasterDiff
        QuantizedReshape QuantizedSoftmax QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin Reduction ReLU ReLU6
        RequantizationRange Requantize Reshape Resize RNN ROIPooling Scale Selu Seq2Out Shape Sigmoid Size Slice
        SliceTf Softmax SpaceToBatchND SpatialProduct Col2Im Segment Squeeze StridedSlice CastLike StringSplit
        StringToNumber TanH TfQuantizedConv2D Threshold Tile TopKV2 Transpose UnaryOp Unpack Where Moments
        RNNSequenceGRU BatchMatMul Unsqueeze CosineSimilarity DepthToSpace SpaceToDepth ReverseSequence Pooling3D
        Convolution3D MatrixBandPart GatherND DetectionPostProcess UnravelIndex ScatterNd OneHot BroadcastTo Dilation2D
        Interp3D Raster=128 ConvertTensor ArgMin LinSpace RandomUniform TensorArray TensorArraySize TensorArrayRead
        TensorArrayWrite TensorArrayGather TensorArrayScatter TensorArraySplit TensorArrayConcat LSTMBlockCell Reverse
        ROIAlign RandomNormal TensorArrayInsert TensorArrayErase EyeLike CumSum Det CumProd ScatterElements
        GatherElements Svd Histogram DynamicQuant Stft Plugin=256 Select ZerosLike Broastcast SetDiff1D ReluGrad
        Identity PoolGrad SoftmaxGrad Conv2DBackPropFilter TrainableParam BatchNorm ConvTranspose3D ZeroGrad
        Attention=299 FmhaV2 Fmhca SeqLen2Spatial SplitGeLU GroupNorm LinearAttention RoPE FusedLinear GatedRMSNorm
        Extra=512 ConvInt8 Int8ToFloat DepthwiseConvInt8 FloatToInt8=517 EltwiseInt8 While=600 If LayerNorm=603
        GridSample""",
    "Tag:u8": """
        NONE ArgMax=2 Axis=4 BatchNorm BinaryOp Blob Cast Convolution Crop DetectionOutput=13 Eltwise ExpandDims
        Flatten=17 InnerProduct=20 Input Interp LRN LSTM MatMul Normalize=27 Pack Permute Pool=31 PRelu PriorBox
        Reduction=50 Relu Relu6 Reshape=55 Resize Roi Scale Selu Slice=61 SpaceBatch=63 Squeeze StridedSlice Convert
        TopK=68 UnaryOp=70 Moments GRU BatchMatMul Quantized DepthSpace EltwiseInt8 ReverseSequence Extra Pool3D
        Convolution3D ELU DetectionPostProcess OneHot Pad While If Random LayerNorm TensorArray GridSample=91 Loop
        CumSum=94 GroupNorm Stft=99 Shape=101""",
    "Type:i32": "invalid float32 float64 int32 uint8 int16 int8 string int64=9 bool bfloat16=14 float16=19",
    "Format:i8": "NCHW NHWC NC4HW4",
    "Source:i8": "CAFFE TENSORFLOW TFLITE ONNX TORCH",
    "Padding:i8": "EXPLICIT VALID SAME",
    "PoolType:i8": "MAX AVERAGE",
    "Counting:i8": "DEFAULT WITH_PADDING WITHOUT_PADDING",
    "PadMode:i8": "constant reflect symmetric edge",
    "Border:i8": "zeros border reflection",
    "Grid:i8": "unset align_corners half_pixel pytorch_half_pixel asymmetric tf_half_pixel",
    "Method:i32": "nearest=1 linear cubic round",
    "Merge:i8": "MUL ADD MAXIMUM SUB",
    "Reducer:i8": "SUM ASUM SUMSQ MEAN MAX MIN PROD ANY ALL",
    "Binary:i32": """
        NONE=-1 ADD SUB MUL DIV POW=6 REALDIV MINIMUM MAXIMUM GREATER GREATER_EQUAL LESS FLOORDIV SQUARED_DIFFERENCE
        EQUAL LESS_EQUAL FLOORMOD MOD=19 ATAN2 LOGICALOR NOTEQUAL BITWISE_AND BITWISE_OR BITWISE_XOR LOGICALXOR
        LEFTSHIFT RIGHTSHIFT MUL_SILU""",
    "Unary:i32": """
        ABS NEG FLOOR CEIL SQUARE SQRT RSQRT EXP LOG SIN COS TAN ASIN ACOS ATAN RECIPROCAL LOG1P BNLL ACOSH SINH ASINH
        ATANH SIGN ROUND COSH ERF ERFC ERFINV EXPM1 SIGMOID TANH HARDSWISH GELU GELU_STANDARD SILU""",
}

_TABLES = {
    "Net": """producer:str described:[Described] info:Info ops:[Op] output_names:[str] - source:Source tensors:[str] -
        usage:i8 subgraphs:[Subgraph]""",
    "Info": "- - version:str",
    "Subgraph": "name:str inputs:[i32] outputs:[i32] tensors:[str] ops:[Op] described:[Described]",
    "Op": "inputs:[i32] tag:Tag main:union name:str outputs:[i32] type:OpType format:Format=NHWC side_file:str",
    "Described": "blob:Blob index - regions:[Region] levels:Levels",
    "Region": "source:View target:View size:[i32]",
    "View": "offset strides:[i32]",
    "Levels": "scale:f32 zero:f32 low:f32=-128 high:f32=127",
    "Attribute": "s:str i b:bool key:str - f:f32 tensor:Blob list:List",
    "List": "s:[str] i:[i32] f:[f32]",
    "Names": "names:[str]",
    "Window": """pad_x pad_y kernel_x=1 kernel_y=1 stride_x=1 stride_y=1 dilate_x=1 dilate_y=1 padding:Padding group=1
        outputs inputs relu:bool relu6:bool pads:[i32] out_pads:[i32] has_output_shape:bool""",
    "Window3D": """dilations:[i32] strides:[i32] kernel:[i32] pads:[i32] padding:Padding inputs outputs relu:bool
        relu6:bool group=1 out_pads:[i32] has_output_shape:bool""",
    "Packed": """buffer:u8[] alpha:f32[] type - factor:f32 scale_in:f32 scale_out:f32 bits lowest asymmetric
        has_int_scale:bool wide_shape:bool count:u32 index:u32[] alpha16:f16[] half_alpha:i8""",
    "Command": "op:Op steps:[i32] size:[i32] tensors:[i32] views:[View] fuse:Binary=NONE iterators:[i32]",
    # The parameters of ops.
    "ArgMax": "with_values top axis thresholded",
    "Axis": "axis",
    "BatchMatMul": "transpose_a:bool transpose_b:bool",
    "BatchNorm": "channels scale:f32[] mean:f32[] variance:f32[] bias:f32[] - - epsilon:f32=0.001",
    "BinaryOp": "op:Binary - relu",
    "Blob": """dims:[i32] format:Format type:Type=float32 uint8:u8[] int8:i8[] int32:i32[] int64:i64[] float32:f32[] -
        external:[i64]""",
    "Cast": "source:Type target:Type",
    "Convert": "source:Format target:Format",
    "Convolution": "window:Window weight:f32[] bias:f32[] packed:Packed quantized:Quantized - external:[i64]",
    "Convolution3D": "window:Window3D weight:f32[] bias:f32[] external:[i64]",
    "Crop": "axis=2 offsets:[i32]",
    "CumSum": "exclusive:bool reverse:bool",
    "DepthSpace": "block channels_first:i8",
    "DetectionOutput": "classes iou:f32 - most threshold:f32",
    "DetectionPostProcess": "most classes_each - threshold:f32 iou:f32 classes regular:bool scales:f32[]",
    "ELU": "alpha:f32",
    "Eltwise": "op:Merge factors:f32[]",
    "EltwiseInt8": "op:Merge a:Quantized b:Quantized result:Quantized",
    "ExpandDims": "- - axis",
    "Extra": "type:str engine:str - attributes:[Attribute]",
    "Flatten": "axis end_axis",
    "GRU": "units bidirectional:bool linear_before_reset:bool all_steps:bool",
    "GridSample": "nearest:i8 border:Border align_corners:bool backward:bool",
    "GroupNorm": "- epsilon:f32 gamma:f32[] beta:f32[] group=1 swish external:[i64]",
    "If": "then_graph:str else_graph:str inputs:[Names] outputs:[Names]",
    "InnerProduct": "outputs - - weight:f32[] bias:f32[]",
    "Input": "dims:[i32] type:Type=float32 format:Format=NC4HW4",
    "Interp": """scale_x:f32 scale_y:f32 width height method:Method align_corners:bool half_pixel:bool offset_x:f32
        offset_y:f32 - grid:Grid scale_z:f32 depth offset_z:f32""",
    "LRN": "within_channel size alpha:f32 beta:f32 bias:f32=1",
    "LSTM": "units",
    "LayerNorm": "axes:[i32] epsilon:f32 gamma:f32[] beta:f32[] group=1 external:[i64] rms:bool",
    "Loop": "- outputs:[i32] inputs:[i32] described:[Described] - count commands:[Command] setup:[Command]",
    "MatMul": "- transpose_a:bool transpose_b:bool",
    "Moments": "axes:[i32] keep:bool=1",
    "Normalize": "across_space - epsilon:f32 scale:f32[]",
    "OneHot": "- axis=-1",
    "PRelu": "count slopes:f32[]",
    "Pack": "- axis",
    "Pad": "mode:PadMode",
    "Permute": "order:[i32]",
    "Pool": """pad_x pad_y whole:bool kernel_x kernel_y stride_x stride_y type:PoolType padding:Padding - ceil:bool=1
        pads:[i32] counting:Counting""",
    "Pool3D": "strides:[i32] kernel:[i32] pads:[i32] type:PoolType padding:Padding whole:bool",
    "PriorBox": """smallest:f32[] largest:f32[] ratios:f32[] variances:f32[] flip:bool clip:bool width height step_x
        step_y offset:f32""",
    "Quantized": """weight:i8[] bias:i32[] scale:f32[] tensor_scale:f32[] - - zero:i8 output_zero:i8 low:i8=-128
        high:i8=127 - output_type:Type=int8 zeros:f32[]""",
    "Random": "- - type:Type=float32 low:f32 high:f32=1",
    "Reduction": "op:Reducer axes:[i32] - keep:bool",
    "Relu": "slope:f32",
    "Relu6": "low:f32 high:f32=6",
    "Reshape": "dims:[i32] format:Format",
    "Resize": "scale_x:f32 scale_y:f32",
    "ReverseSequence": "batch_axis time_axis",
    "Roi": "width height scale:f32 samples=-1 aligned:bool type:PoolType=AVERAGE backward:bool",
    "Scale": "channels scale:f32[] bias:f32[] external:[i64]",
    "Selu": "scale:f32 alpha:f32",
    "Shape": "has_start:bool start has_end:bool end",
    "Slice": "axis points:[i32] source:Source",
    "SpaceBatch": "block:Blob padding:Blob",
    "Squeeze": "axes:[i32]",
    "Stft": "- - onesided:bool=1",
    "StridedSlice": "- - begin_mask end_mask ellipsis_mask new_axis_mask shrink_mask like_onnx",
    "TensorArray": "growing:bool same_shapes:bool item_shape:[i32] type:Type=float32 axis keep:bool=1 new_axis:bool",
    "TopK": "- sorted:bool largest:bool=1",
    "UnaryOp": "op:Unary - table:i8[]",
    "While": "condition:str body:str inputs:[Names] outputs:[str] updates:[Names]",
}


@dataclass(frozen=True)
class Enum:
    dtype: np.dtype
    numbers: dict[str, int]
    names: dict[int, str]


@dataclass(frozen=True)
class Field:
    """`dtype` is how a scalar or an enum is stored. `form` is 'one', 'list' or 'array'."""

    name: str
    slot: int
    type: str
    form: str
    dtype: np.dtype | None
    default: Any


class Table(SimpleNamespace):
    """A table's fields as attributes. An enum holds its name, or its number if that has none."""

    kind: str

    def __init__(self, kind: str, /, **fields: Any) -> None:
        super().__init__(kind=kind, **{**_DEFAULTS[kind], **fields})
        assert len(vars(self)) == len(_DEFAULTS[kind]) + 1, fields.keys()


def _enum(storage: str, text: str) -> Enum:
    numbers, number = {}, -1
    for word in text.split():
        name, _, given = word.partition("=")
        numbers[name] = number = int(given) if given else number + 1
    return Enum(SCALARS[storage], numbers, {number: name for name, number in numbers.items()})


def _field(slot: int, word: str) -> Field:
    match = re.fullmatch(r"(\w+)(?::(\[?)(\w+)(\[?)\]?)?(?:=(.+))?", word)
    assert match, word
    name, listed, kind, array, given = match.groups()
    kind, form = kind or "i32", "list" if listed else "array" if array else "one"
    dtype = ENUMS[kind].dtype if kind in ENUMS else SCALARS.get(kind)
    default: Any = None
    if form != "one":
        default = np.zeros(0, dtype) if array else []
    elif kind in ENUMS:
        default = given or ENUMS[kind].names.get(0, 0)
    elif dtype is not None:
        default = dtype.type(float(given or 0)).item()
    return Field(name, slot, kind, form, dtype, "" if (kind, form) == ("str", "one") else default)


ENUMS = {key.split(":")[0]: _enum(key.split(":")[1], text) for key, text in _ENUMS.items()}
TABLES = {
    kind: [_field(slot, word) for slot, word in enumerate(text.split()) if word != "-"]
    for kind, text in _TABLES.items()
}
_DEFAULTS = {kind: {field.name: field.default for field in fields} for kind, fields in TABLES.items()}
