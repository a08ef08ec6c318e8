"""What each torch operation and layer saves for its backward.

An entry may leave out something that is saved, which costs a finding. It must never claim too much.
The tests compare every entry with real torch.
"""

from dataclasses import dataclass

RESULT = -1  # In the place of an operand's position.


@dataclass(frozen=True)
class OpModel:
    operands: tuple[str, ...] = ("input",)
    # The position of each saved operand, and of the one that must require grad for that.
    # None: it is saved if any does.
    saves: tuple[tuple[int, int | None], ...] = ()
    frees: bool = True  # A second backward through it fails.
    shape: str = "any"  # Or "pointwise", "same rank", "reduction", "product".
    results: int = 1

    @property
    def is_linear(self) -> bool:
        """A product with a bias."""
        return self.shape == "product" and len(self.operands) == 3


def _each(names: str, operation: OpModel) -> dict[str, OpModel]:
    return dict.fromkeys(names.split(), operation)


# What is saved.
INPUT = (0, None)
SECOND = (1, None)
OUTPUT = (RESULT, None)
CROSSED = ((0, 1), (1, 0))  # Each factor, for the gradient of the other.

# Operands.
PAIR = ("input", "other")
LOSS = ("input", "target")
WEIGHTED = ("input", "weight", "bias")
INDEXED = ("input", "dim", "index")

OPERATIONS = {
    **_each(
        "relu sigmoid tanh exp exp2 expm1 sqrt rsqrt reciprocal tan",
        OpModel(saves=(OUTPUT,), shape="pointwise"),
    ),
    **_each("softmax log_softmax", OpModel(saves=(OUTPUT,), shape="same rank")),
    **_each(
        "log log2 log10 log1p sin cos sinh cosh asin acos atan erf abs square "
        "clamp clip clamp_min clamp_max "
        "gelu silu mish softplus leaky_relu elu hardtanh relu6 hardswish hardsigmoid logsigmoid",
        OpModel(saves=(INPUT,), shape="pointwise"),
    ),
    **_each("selu celu softsign nan_to_num", OpModel(shape="pointwise")),
    **_each("neg clone sign round floor ceil", OpModel(frees=False, shape="pointwise")),
    **_each("norm linalg.vector_norm logsumexp prod amax amin std", OpModel(saves=(INPUT, OUTPUT))),
    **_each("var", OpModel(saves=(INPUT,))),
    **_each("linalg.norm linalg.det cumprod glu layer_norm group_norm instance_norm", OpModel()),
    **_each("repeat_interleave diag_embed pixel_shuffle", OpModel(frees=False)),
    **_each("sum mean", OpModel(frees=False, shape="reduction")),
    **_each("flip roll cumsum tril triu", OpModel(frees=False, shape="same rank")),
    **_each("repeat tile diag trace adaptive_avg_pool1d adaptive_avg_pool2d", OpModel(frees=False)),
    **_each("interpolate pad", OpModel(frees=False, shape="same rank")),
    **_each("max_pool2d avg_pool2d normalize", OpModel(saves=(INPUT,), shape="same rank")),
    **_each("max_pool1d avg_pool1d linalg.cholesky linalg.inv", OpModel(shape="same rank")),
    **_each("linalg.eigh", OpModel(saves=(OUTPUT,), results=2)),
    **_each("add sub", OpModel(PAIR, frees=False, shape="pointwise")),
    **_each("mul", OpModel(PAIR, CROSSED, shape="pointwise")),
    **_each("div", OpModel(PAIR, ((0, 1), SECOND), shape="pointwise")),
    **_each("pow", OpModel(("input", "exponent"), (INPUT,), shape="pointwise")),
    **_each("maximum minimum", OpModel(PAIR, (INPUT, SECOND), shape="pointwise")),
    **_each("matmul", OpModel(PAIR, CROSSED, shape="product")),
    **_each("mm bmm", OpModel(("input", "mat2"), CROSSED, shape="same rank")),
    **_each("mv dot outer", OpModel(PAIR, CROSSED)),
    **_each("cosine_similarity cdist pairwise_distance", OpModel(("x1", "x2"))),
    **_each("scaled_dot_product_attention", OpModel(("query", "key", "value"))),
    **_each("grid_sample", OpModel(("input", "grid"))),
    **_each("atan2 linalg.solve", OpModel(PAIR)),
    **_each(
        "addcmul addcdiv addmm baddbmm",
        OpModel(("input", "tensor1", "tensor2"), frees=False),
    ),
    **_each("linear", OpModel(WEIGHTED, CROSSED, shape="product")),
    **_each(
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d",
        OpModel(WEIGHTED, (INPUT, SECOND), shape="same rank"),
    ),
    **_each("embedding", OpModel(("input", "weight"), (INPUT,))),
    **_each(
        "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits",
        OpModel(LOSS, (INPUT, SECOND)),
    ),
    **_each("cross_entropy nll_loss", OpModel(LOSS, ((1, 0),))),
    **_each("l1_loss kl_div", OpModel(LOSS)),
    **_each("masked_fill", OpModel(("input", "mask"), ((1, 0),), shape="same rank")),
    **_each("gather index_select", OpModel(INDEXED, ((2, 0),), shape="same rank")),
    **_each("where", OpModel(("condition", "input", "other"), (INPUT,), shape="pointwise")),
    **_each("index_add index_copy", OpModel((*INDEXED, "source"), ((2, 3),), frees=False)),
    **_each("scatter scatter_add", OpModel((*INDEXED, "src"), ((2, 3),), frees=False)),
    **_each("index_put", OpModel(("input", "indices", "values"), frees=False)),
    **_each("lerp", OpModel(("input", "end"), frees=False)),
}
# Writes without a twin that returns a new tensor.
FILLS = {
    **_each("zero normal uniform bernoulli random exponential", OpModel(frees=False)),
    "copy": OpModel(("input", "src"), frees=False),
    "fill": OpModel(("input", "value"), frees=False),
}
PASS_THROUGH = OpModel(frees=False)
# In place, these fail on a tensor whose elements share memory. Filling one is allowed.
REFUSE_OVERLAP = [OPERATIONS["add"], OPERATIONS["mul"], OPERATIONS["div"], FILLS["copy"]]
NORMALISATION = OpModel(WEIGHTED, (INPUT, SECOND), shape="same rank")

VIEWS = {"view", "view_as", "squeeze", "unsqueeze", "expand", "expand_as"}
VIEWS |= {"t", "transpose", "permute", "movedim", "swapaxes", "narrow", "select", "diagonal"}
SPLITS = {"chunk", "split", "unbind"}
# These give a view, or the tensor itself, if it is contiguous.
RESHAPES = {"reshape", "reshape_as", "flatten", "contiguous"}
# These give the tensor itself or a copy, depending on its device and type.
CASTS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type_as"}
# These give integers or booleans, which have no graph.
DISCRETE = {"argmax", "argmin", "argsort", "nonzero", "multinomial", "one_hot", "long", "int"}
DISCRETE |= {"eq", "ne", "lt", "le", "gt", "ge"}
DISCRETE |= {"any", "all", "isnan", "isfinite", "logical_not", "bool"}

# Layers without parameters: the function that each applies, and where it takes `inplace`.
FUNCTION_LAYERS: dict[str, tuple[str, int | None]] = {
    "ReLU": ("relu", 0),
    "ReLU6": ("relu6", 0),
    "LeakyReLU": ("leaky_relu", 1),
    "ELU": ("elu", 1),
    "SELU": ("selu", 0),
    "SiLU": ("silu", 0),
    "Mish": ("mish", 0),
    "Hardswish": ("hardswish", 0),
    "GELU": ("gelu", None),
    "Sigmoid": ("sigmoid", None),
    "Tanh": ("tanh", None),
    "Softplus": ("softplus", None),
    "Softmax": ("softmax", None),
    "LogSoftmax": ("log_softmax", None),
    "Flatten": ("flatten", None),
    "Upsample": ("interpolate", None),
    "MaxPool1d": ("max_pool1d", None),
    "MaxPool2d": ("max_pool2d", None),
    "AvgPool2d": ("avg_pool2d", None),
    "AdaptiveAvgPool1d": ("adaptive_avg_pool1d", None),
    "AdaptiveAvgPool2d": ("adaptive_avg_pool2d", None),
    "MSELoss": ("mse_loss", None),
    "L1Loss": ("l1_loss", None),
    "SmoothL1Loss": ("smooth_l1_loss", None),
    "BCELoss": ("binary_cross_entropy", None),
    "BCEWithLogitsLoss": ("binary_cross_entropy_with_logits", None),
    "CrossEntropyLoss": ("cross_entropy", None),
    "NLLLoss": ("nll_loss", None),
    "KLDivLoss": ("kl_div", None),
    "HuberLoss": ("huber_loss", None),
}
# Layers with a weight: the operation, and the position and name of the switch for the bias.
WEIGHT_LAYERS: dict[str, tuple[OpModel, int | None, str]] = {
    "Linear": (OPERATIONS["linear"], 2, "bias"),
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d"), (OPERATIONS["conv2d"], 7, "bias")),
    **dict.fromkeys(("ConvTranspose1d", "ConvTranspose2d"), (OPERATIONS["conv2d"], 7, "bias")),
    **dict.fromkeys(("BatchNorm1d", "BatchNorm2d", "BatchNorm3d"), (NORMALISATION, 3, "affine")),
    "LayerNorm": (NORMALISATION, 2, "elementwise_affine"),
    "GroupNorm": (OpModel(WEIGHTED, (SECOND,), shape="same rank"), 3, "affine"),
    "Embedding": (OPERATIONS["embedding"], None, ""),
}
# Layers whose weights and saved tensors are not modelled one by one, and how their results nest.
OPAQUE = OpModel(("input", "weights", "state"), ((1, 0), (1, 2)))
OPAQUE_LAYERS = {
    "PReLU": "h",
    "Bilinear": "h",
    "TransformerEncoderLayer": "h",
    "TransformerDecoderLayer": "h",
    "MultiheadAttention": "output, unknown",
    "RNNCell": "h",
    "GRUCell": "h",
    "LSTMCell": "h, c",
    "RNN": "output, h",
    "GRU": "output, h",
    "LSTM": "output, (h, c)",
}
DROPOUT_LAYERS = {"Dropout", "Dropout1d", "Dropout2d"}
# Each of these writes to every parameter that has a gradient.
OPTIMIZERS = {"SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"}
