"""Proves that a clone changes no value, so that it may be written without a run.

A clone parts a tensor from its aliases. That changes values if anything writes through one and reads the other:

    gate = h[:, :2].sigmoid_().clone()
    gate *= 2  # no longer reaches `h`

It is harmless as the operand of an operation that only reads it and makes a new tensor, as in `w * x.clone()`. So is
a clone of that new tensor, which has no alias yet. Whatever is not listed here counts as harmful.
"""

import ast

from ...analysis.index import index_of
from ...analysis.syntax import Syntax, binds, dotted, last_name


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These never write to an operand, and never return one or a view of one. That rules out `dropout` and `einsum`, which
# may return their input, and `batch_norm` and `embedding`, which may write to theirs.
FUNCTIONS = _names("""
    abs acos add addbmm addcdiv addcmul addmm addmv amax amin asin atan atan2 baddbmm bmm cat cdist clamp clamp_max
    clamp_min clip concat cos cosh cross cumprod cumsum div divide dot erf exp expm1 gather hypot index_select inverse
    lerp log log10 log1p log2 log_softmax logsumexp masked_fill matmul max maximum mean min minimum mm mul multiply mv
    neg norm outer pow prod reciprocal relu rsqrt sigmoid sin sinh softmax sqrt square stack std sub sum tan tanh var
    where
    avg_pool1d avg_pool2d avg_pool3d bilinear binary_cross_entropy binary_cross_entropy_with_logits conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity cross_entropy elu gelu group_norm
    huber_loss kl_div l1_loss layer_norm leaky_relu linear logsigmoid max_pool1d max_pool2d max_pool3d mse_loss
    nll_loss normalize scaled_dot_product_attention silu smooth_l1_loss softplus
""")
LAYERS = _names("""
    BCELoss BCEWithLogitsLoss BatchNorm1d BatchNorm2d BatchNorm3d Bilinear Conv1d Conv2d Conv3d ConvTranspose1d
    ConvTranspose2d ConvTranspose3d CrossEntropyLoss ELU Embedding GELU GRU GRUCell GroupNorm L1Loss LSTM LSTMCell
    LayerNorm LeakyReLU Linear LogSoftmax MSELoss NLLLoss RNN RNNCell ReLU SiLU Sigmoid Softmax Softplus Tanh
""")
# These take `inplace` by position too.
MAY_BE_IN_PLACE = _names("relu elu leaky_relu silu ReLU ELU LeakyReLU SiLU")
# Calls that write nothing, though they may return a view.
READING = _names("clone detach expand float permute reshape size squeeze t to transpose unsqueeze view")


def changes_no_value(syntax: Syntax, cloned: ast.expr, saver: ast.AST | None) -> bool:
    """`saver` is the operation that saved the tensor.

    It is the only one that is known to be torch's. Any other `a.mul(b)` or `a * b` may run the program's own code.
    """
    if not isinstance(saver, ast.expr) or saver not in syntax.parents or not _makes_new_tensor(syntax, saver):
        return False
    if cloned is saver:
        return True
    operands = _operands(saver)
    if cloned not in operands:
        return False
    # In `x.clone() * x.add_(1)`, the clone misses a write that the product would have seen.
    later = operands[operands.index(cloned) + 1 :]
    return all(_writes_nothing(syntax, operand) for operand in later)


def _operands(operation: ast.expr) -> list[ast.expr]:
    """In the order in which Python evaluates them."""
    match operation:
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.Call(function, arguments, keywords):
            given = [function.value] if isinstance(function, ast.Attribute) else []
            for argument in (*arguments, *(keyword.value for keyword in keywords)):
                given += argument.elts if isinstance(argument, ast.List | ast.Tuple) else [argument]
            return given
    return []


def _makes_new_tensor(syntax: Syntax, operation: ast.expr) -> bool:
    if not isinstance(operation, ast.Call):
        return isinstance(operation, ast.BinOp)
    if _may_be_told_to_write(syntax, operation):
        return False
    if _assigned(syntax, operation.func):
        return _is_reading_layer(syntax, _built_once(syntax, operation.func))
    if qualified := syntax.qualified(operation.func):
        return qualified.startswith("torch.") and _name(syntax, operation) in FUNCTIONS
    # `self.relu` may be a layer that a base class has built to work in place.
    is_method = isinstance(operation.func, ast.Attribute) and dotted(operation.func.value) != "self"
    return is_method and _name(syntax, operation) in FUNCTIONS


def _is_reading_layer(syntax: Syntax, built: ast.expr | None) -> bool:
    if not isinstance(built, ast.Call) or not syntax.qualified(built.func).startswith("torch.nn."):
        return False
    if _name(syntax, built) == "Sequential":
        # Only its first layer sees the operand.
        return bool(built.args) and _is_reading_layer(syntax, built.args[0])
    return _name(syntax, built) in LAYERS and not _may_be_told_to_write(syntax, built)


def _may_be_told_to_write(syntax: Syntax, call: ast.Call) -> bool:
    if any(keyword.arg in ("out", "inplace", None) for keyword in call.keywords):
        return True
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return True
    name = _name(syntax, call)
    options = call.args if name in LAYERS else call.args[1:]
    return name in MAY_BE_IN_PLACE and bool(options)


def _name(syntax: Syntax, call: ast.Call) -> str:
    """As torch spells it, whatever it was imported as."""
    return syntax.qualified(call.func).rpartition(".")[2] or last_name(call.func)


def _assigned(syntax: Syntax, callee: ast.expr) -> list[ast.AST]:
    """The assignments and parameters in the file that have this name, or an attribute of this name on any object."""
    index = index_of(syntax.file)
    mentions = index.attributes if isinstance(callee, ast.Attribute) else index.variables
    stores = (node for node in mentions.get(last_name(callee), ()) if binds(node))
    return [node for node in stores if isinstance(node, ast.expr | ast.arg)]


def _built_once(syntax: Syntax, callee: ast.expr) -> ast.expr | None:
    """The `nn.Linear(4, 4)` of `fc = nn.Linear(4, 4)`, if nothing else in the file binds `fc`."""
    target, *others = _assigned(syntax, callee)
    assignment = syntax.parents[target]
    if others or not isinstance(assignment, ast.Assign) or dotted(target) != dotted(callee):
        return None
    return assignment.value


def _writes_nothing(syntax: Syntax, operand: ast.expr) -> bool:
    for node in ast.walk(operand):
        if isinstance(node, ast.Await | ast.Yield | ast.YieldFrom):
            return False
        if isinstance(node, ast.Call) and last_name(node.func) not in READING and not _makes_new_tensor(syntax, node):
            return False
    return True
