"""Finds weights that a module holds and uses, and that `parameters()` does not list.

    self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    self.scale = nn.Parameter(torch.ones(4)) * 2

The fault is certain only if no code at all hands them to an optimizer, so this asks the index and needs no run.
"""

import ast
import re
from collections.abc import Iterator

from ...faults.untrained.rule import UNREGISTERED
from ...probe.torch_facts import GRAD_SWITCHES
from ...source.text import SourceFile, Sources
from ..flow.evidence import Sighting
from ..flow.graph import Moment
from ..flow.project import ModuleIndex
from ..index import Index, index_of
from ..syntax import (
    argument,
    binds,
    called_name,
    dotted,
    is_true,
    keyword,
    last_name,
    methods_of,
    receiver,
    statements_in,
    targets_of,
    words_in,
)
from .control import is_single, may_expect_error, repeats

PARAMETERS = ("torch.nn.Parameter", "torch.nn.parameter.Parameter")
LAYERS = re.compile(
    r"torch\.nn\.(Linear|Bilinear|Conv(Transpose)?[123]d|Embedding(Bag)?|(RNN|LSTM|GRU)(Cell)?|MultiheadAttention"
    r"|Transformer(En|De)coderLayer|PReLU|(Layer|Group|RMS)Norm|BatchNorm[123]d)"
)
# What these make is float32 and on the CPU, unless they or torch's defaults say otherwise.
FACTORIES = ("torch.randn", "torch.rand", "torch.zeros", "torch.ones", "torch.empty", "torch.eye")
# Methods that never return the tensor itself, and those that do only if it is of that kind already.
COPYING = ("clone", "view", "reshape", "t", "transpose", "unsqueeze", "expand", "repeat", "mul", "div", "exp", "abs")
CONVERTING = ("double", "half", "bfloat16", "cuda")
# Ways to reach an attribute without its name, or to register it on the way in.
REFLECTION = ("vars", "__dict__", "dir", "__setattr__", "get_objects")
# With one of these, a module may well mean some of its weights to stay.
STOPS = GRAD_SWITCHES | {"detach", "data", "requires_grad", "requires_grad_", "eval"}


def _balanced(depth: int) -> str:
    """The pattern of what stands between two parentheses."""
    return rf"(?:[^()]|\({_balanced(depth - 1)}\))*+" if depth else r"[^()]*+"


# Patterns of a file's text, which spare parsing most files. Each begins with a literal, which `re` finds quickly.
_CLASS_CALL = r"(?:\w+\.)*[A-Z]\w*\("
_ASSIGNMENT = r"self\.(\w+)(?::[^=\n]+)? *= *"
_OPENING = r"\(?\s*(?:[\[{]|(?:list|tuple|dict)\()\s*(?:#.*\s*)*(?:[^\n:=]+[:=] *)?"
_TUPLE = rf"\(?\s*{_CLASS_CALL}{_balanced(4)}\),"
_MADE_IN_PLACE = f"{_ASSIGNMENT}(?:{_OPENING}{_CLASS_CALL}|{_TUPLE})"
_EMPTY = _ASSIGNMENT + r"(?:\[\]|\{\}|list\(\)|dict\(\))"
_COMPUTED_FROM = rf"Parameter\({_balanced(4)}\) *[-+*/@.]"
_COMPUTED_INTO = r"[-+*/@] *(?:\w+\.)*Parameter\("


def sightings(file: SourceFile, project: ModuleIndex) -> Iterator[Sighting]:
    sources = project.sources
    if not _may_hide_weights(file.text):
        return
    # Without the code that trains the module, nothing says how its optimizer is filled.
    if not any("optim" in other.text and ".parameters()" in other.text for other in sources.values()):
        return
    for target, value in _assignments(file):
        index = index_of(file)
        found = _sighting(index, target, value, sources)
        if found and not _is_named_elsewhere(index, target, sources):
            yield found


def _may_hide_weights(text: str) -> bool:
    if "Module" not in text:
        return False
    if re.search(_MADE_IN_PLACE, text) or _computes_with_parameter(text):
        return True
    fillings = (rf"self\.{name}(?:\.append\(\s*|\[.*\] *= *){_CLASS_CALL}" for name in re.findall(_EMPTY, text))
    return any(re.search(filling, text) for filling in fillings)


def _computes_with_parameter(text: str) -> bool:
    if "Parameter(" not in text:
        return False
    lines = (line for line in text.splitlines() if "Parameter(" in line)
    return bool(re.search(_COMPUTED_FROM, text)) or any(re.search(_COMPUTED_INTO, line) for line in lines)


def _assignments(file: SourceFile) -> Iterator[tuple[ast.Attribute, ast.expr]]:
    """Those to an attribute in an `__init__`, whose value has the outline of one of the forms."""
    for function in statements_in(file.tree):
        if not isinstance(function, ast.FunctionDef) or function.name != "__init__":
            continue
        for statement in statements_in(function):
            if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
                continue
            match targets_of(statement):
                case [ast.Attribute(value=ast.Name(id="self")) as target]:
                    if _is_container(statement.value) or _wrapped(statement.value):
                        yield target, statement.value


def _sighting(index: Index, target: ast.Attribute, value: ast.expr, sources: Sources) -> Sighting | None:
    module = index.class_of(target)
    if module is None or not _is_plain_module(index, module) or may_expect_error(index, target):
        return None
    if _is_never_trained(index, module):
        return None
    others = [mention for mention in index.mentions(target) if mention is not target]
    if index.has_word(*REFLECTION) or target.attr in index.strings or words_in(module) & STOPS:
        return None
    constructor = index.syntax.scope(target)
    uses = [mention for mention in others if index.syntax.scope(mention) is not constructor]
    if not uses or any(binds(use) or index.class_of(use) is not module for use in uses):
        return None
    fillings = [mention for mention in others if mention not in uses]

    if _is_container(value):
        is_hidden = _holds_several(index, value, fillings) and all(_uses_members(index, use) for use in uses)
        return Sighting(UNREGISTERED, {"assigned": Moment(index.file, target)}) if is_hidden else None
    parameter = _wrapped(value)
    if fillings or not parameter or not _has_weights(index, parameter):
        return None
    if not all(_is_computed_with(index, use) for use in uses):
        return None
    certain = _is_new_tensor(index, parameter, sources)
    if certain or called_name(value) in ("to", *CONVERTING):
        return Sighting(UNREGISTERED, {"assigned": Moment(index.file, target)}, certain=certain)
    return None


def _is_plain_module(index: Index, definition: ast.ClassDef) -> bool:
    bases = list(map(index.qualified, definition.bases))
    return bases == ["torch.nn.Module"] and not definition.decorator_list and not definition.keywords


def _is_never_trained(index: Index, module: ast.ClassDef) -> bool:
    """Whether the file makes instances, and none that may get to an optimizer, as with fixed random features."""
    instances = index.calls_of(index.mentions(module))
    for instance in instances:
        statement = index.syntax.statement(instance)
        if words_in(statement) & STOPS:
            continue
        match statement:
            case ast.Assign(targets=[ast.Name() as variable]) if not _may_be_trained(index, variable):
                continue
        return False
    return bool(instances)


def _may_be_trained(index: Index, variable: ast.Name) -> bool:
    """False if the module is only called, or a `for` only goes over its weights, as to freeze them."""
    for mention in index.mentions(variable):
        if binds(mention) or index.call_of(mention):
            continue
        method = index.parents[mention]
        call = index.call_of(method)
        if call is None:
            return True
        is_gone_over = isinstance(index.parents[call], ast.For)
        if "parameters" in last_name(method) and not is_gone_over:
            return True
    return False


def _is_named_elsewhere(index: Index, target: ast.Attribute, sources: Sources) -> bool:
    """Another file may hand the weights to an optimizer, or register them in a subclass."""
    module = index.class_of(target)
    from_outside = re.compile(rf"""(?:(?<!\bself)\.|["']){target.attr}\b""")
    for file in sources.values():
        if file.path == index.file.path or target.attr not in file.text:
            continue
        may_inherit = module and module.name in file.text and f"self.{target.attr}" in file.text
        if may_inherit or from_outside.search(file.text):
            return True
    return False


def _is_container(value: ast.expr) -> bool:
    is_built = isinstance(value, ast.Call) and dotted(value.func) in ("list", "tuple", "dict")
    return is_built or isinstance(value, ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp)


def _holds_several(index: Index, container: ast.expr, fillings: list[ast.AST]) -> bool:
    """Whether two or more members have weights. One module alone in a list is the usual way to hide it on purpose."""
    count = _count_weights(index, container)
    for filling in fillings:
        member = _added_member(index, filling)
        if member is None:
            return False
        loop = index.syntax.loop_of(filling)
        if _has_weights(index, member):
            count += 2 if loop and repeats(index, loop) else 1
    return count > 1


def _count_weights(index: Index, container: ast.expr) -> int:
    """The members that are made on the spot and have weights. Two stands for several."""
    match container:
        case ast.List(elts=members) | ast.Tuple(elts=members) | ast.Dict(values=members):
            return sum(_has_weights(index, member) for member in members)
        case ast.ListComp(elt=member) | ast.GeneratorExp(elt=member) | ast.DictComp(value=member):
            is_several = not all(is_single(index, header.iter) for header in container.generators)
            return 2 if is_several and _has_weights(index, member) else 0
        case ast.Call(args=[ast.GeneratorExp() as members]):
            return _count_weights(index, members)
        case ast.Call(args=[], keywords=entries):
            return sum(_has_weights(index, entry.value) for entry in entries)
    return 0


def _added_member(index: Index, container: ast.AST) -> ast.expr | None:
    parent = index.parents[container]
    if isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Store):
        return index.assigned(parent)
    call = index.call_of(parent)
    return call.args[0] if call and call.args and last_name(parent) == "append" else None


def _has_weights(index: Index, value: ast.expr, outer: tuple[ast.AST, ...] = ()) -> bool:
    """Whether the expression makes a new weight that requires grad, or a module with one."""
    if not isinstance(value, ast.Call):
        return False
    maker = index.qualified(value.func)
    if maker in PARAMETERS:
        requires_grad = argument(value, 1, "requires_grad")
        return requires_grad is None or is_true(requires_grad)
    if LAYERS.fullmatch(maker):
        has_switch = keyword(value, "affine") or keyword(value, "elementwise_affine") or keyword(value, "_freeze")
        return not has_switch
    if maker == "torch.nn.Sequential":
        return any(_has_weights(index, member, outer) for member in value.args)
    if called_name(value) in ("to", *CONVERTING):
        return _has_weights(index, receiver(value), outer)
    definition = index.definition(value.func)
    if not isinstance(definition, ast.ClassDef) or definition in outer:
        return False
    return _builds_weights(index, definition, (*outer, definition))


def _builds_weights(index: Index, module: ast.ClassDef, outer: tuple[ast.AST, ...]) -> bool:
    if not _is_plain_module(index, module) or words_in(module) & STOPS:
        return False
    constructor = methods_of(module).get("__init__")
    statements = constructor.body if constructor else []
    values = [statement.value for statement in statements if isinstance(statement, ast.Assign)]
    return any(_has_weights(index, value, outer) for value in values)


def _uses_members(index: Index, container: ast.AST) -> bool:
    """Whether the members are only called or computed with, and so are handed to nobody."""
    match parent := index.parents[container]:
        case ast.Subscript(slice=ast.Slice(), ctx=ast.Load()):
            return _uses_members(index, parent)
        case ast.Subscript(ctx=ast.Load()):
            return _is_computed_with(index, parent)
        case ast.Call(func=ast.Name(id="len")):
            return True
        case ast.Call(func=ast.Name(id="reversed")):
            return _uses_members(index, parent)
        case ast.Attribute(attr="values"):
            return _uses_members(index, index.parents[parent])
    member = _loop_variable(index, container)
    if not isinstance(member, ast.Name):
        return False
    return all(binds(mention) or _is_computed_with(index, mention) for mention in index.mentions(member))


def _loop_variable(index: Index, iterable: ast.AST) -> ast.expr | None:
    """The target that takes the members, through `enumerate`, `zip` and `items`."""
    match parent := index.parents[iterable]:
        case ast.For() | ast.comprehension():
            return parent.target
        case ast.Call(func=ast.Name(id="enumerate")):
            tuples, position = parent, 1
        case ast.Call(func=ast.Name(id="zip")) if isinstance(iterable, ast.expr):
            tuples, position = parent, parent.args.index(iterable)
        case ast.Attribute(attr="items"):
            tuples, position = index.parents[parent], 1
        case _:
            return None
    target = _loop_variable(index, tuples)
    return target.elts[position] if isinstance(target, ast.Tuple) and position < len(target.elts) else None


def _is_computed_with(index: Index, weight: ast.AST) -> bool:
    match parent := index.parents[weight]:
        case ast.BinOp() | ast.UnaryOp() | ast.AugAssign():
            return not isinstance(getattr(parent, "op", None), ast.Not)
        case ast.Subscript(ctx=ast.Load()) | ast.Attribute(attr="T"):
            return _is_computed_with(index, parent)
        case ast.Attribute(attr=method):
            return method in (*COPYING, "forward", "shape")
        case ast.Call():
            callee = index.qualified(parent.func)
            return parent.func is weight or callee.rpartition(".")[0] in ("torch", "torch.nn.functional")
    return False


def _wrapped(value: ast.expr) -> ast.Call | None:
    """The `Parameter(...)` that a value is computed from."""
    pending = [value]
    while pending:
        match node := pending.pop():
            case ast.Call() if called_name(node) == "Parameter":
                if node is not value:
                    return node
            case ast.Call(func=ast.Attribute(value=owner)):
                pending.append(owner)
            case ast.BinOp():
                pending += (node.left, node.right)
            case ast.UnaryOp():
                pending.append(node.operand)
    return None


def _is_new_tensor(index: Index, parameter: ast.Call, sources: Sources) -> bool:
    """Whether what is computed from the parameter is certainly another tensor. `.to(device)` may return it as it is."""
    operations = [node for node in index.syntax.ancestors(parameter) if isinstance(node, ast.expr)]
    methods = set(map(called_name, operations))
    if methods.intersection(COPYING) or any(isinstance(node, ast.BinOp) for node in operations):
        return True
    data = argument(parameter, 0, "data")
    if not isinstance(data, ast.Call) or data.keywords or index.qualified(data.func) not in FACTORIES:
        return False
    has_defaults = any("set_default_" in file.text or "with torch.device" in file.text for file in sources.values())
    return bool(methods.intersection(CONVERTING)) and not has_defaults
