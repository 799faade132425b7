"""Read a few harmless forms of a bundle's `$` expressions from their syntax trees. None is ever evaluated."""

import ast
import posixpath
import re
from collections.abc import Callable
from typing import Any

from lowmem.settings.limits import MOST_VALUES, check_extent

REFERENCE = re.compile(r"@((?:#|::)*\w+(?:(?:#|::)\w+)*)")
_LONGEST = 4000  # characters. Python's parser can overflow its stack on a far longer expression.
_CONSTANTS = {"monai.utils.CommonKeys.IMAGE": "image", "monai.utils.CommonKeys.PRED": "pred"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"len": len, "list": list, "tuple": list, "os.path.join": posixpath.join}
_METHODS = ("to", "cuda", "cpu", "eval", "run")  # Called on a component, these leave it as it was described.
_NOT_DATA = "is code, which is never run"


def is_component(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def read_expression(text: str, look_up: Callable[[str], Any]) -> Any:
    """Return the data that `text` stands for, or raise ValueError. `look_up` gives the value of a reference."""
    references = REFERENCE.findall(text)
    tree = _parse(REFERENCE.sub(lambda found: f"_reference_{references.index(found[1])}", text))
    names = {f"_reference_{number}": reference for number, reference in enumerate(references)}
    try:
        return _read(tree, lambda name: look_up(names[name]))
    except (TypeError, LookupError, ArithmeticError) as error:
        raise ValueError(_NOT_DATA) from error


def _parse(text: str) -> ast.expr:
    if len(text) > _LONGEST:
        raise ValueError(_NOT_DATA)
    try:
        return ast.parse(text.removeprefix("$").strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        raise ValueError(_NOT_DATA) from error


def _read(node: ast.expr, look_up: Callable[[str], Any]) -> Any:
    def read(part: ast.expr) -> Any:
        value = _read(part, look_up)
        check_extent(value)
        if isinstance(value, int) and abs(value) > 2**63:
            raise ValueError("holds too large a number")
        return value

    match node:
        case ast.Constant(value) if value is None or isinstance(value, str | int | float):
            return value
        case ast.Name(name):
            return look_up(name)
        case ast.Attribute():
            return _CONSTANTS[ast.unparse(node)]
        case ast.List(items) | ast.Tuple(items):
            return list(map(read, items))
        case ast.Subscript(container, index):
            return read(container)[read(index)]
        case ast.IfExp(test, body, otherwise):
            return read(body if read(test) else otherwise)
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as sign], [right]):
            return (read(left) == read(right)) == isinstance(sign, ast.Eq)
        case ast.UnaryOp(ast.Not(), operand):
            return not read(operand)
        case ast.UnaryOp(ast.USub(), operand):
            return -read(operand)
        case ast.BinOp(left, ast.Add(), right):
            return read(left) + read(right)
        case ast.BinOp(left, ast.Sub(), right):
            return read(left) - read(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _times(read(left), read(right))
        case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(function)](*map(read, arguments))
        case ast.Call(ast.Attribute(owner, method)) if method in _METHODS and is_component(component := read(owner)):
            return component
        case ast.Call(ast.Name() as handler) if is_component(component := read(handler)):
            if str(component["_target_"]).endswith("CheckpointLoader"):
                return component
    raise ValueError(_NOT_DATA)


def _times(first: Any, second: Any) -> Any:
    """Multiply numbers, or repeat a list as in `[96] * 3`."""
    for items, count in ((first, second), (second, first)):
        if isinstance(items, list | str) and len(items) * count > MOST_VALUES:
            raise ValueError("holds too many values")
    return first * second


def read_painting(text: str) -> list[tuple[int, int]]:
    """Read `lambda x: torch.where(x[[2]] > 0, 4, torch.where(..., 0))`, or raise ValueError.

    Return each channel with its value in the mask, in the order in which they are painted over each other.
    """
    match _parse(text):
        case ast.Lambda(ast.arguments(args=[ast.arg(name)]), node):
            strokes: list[tuple[int, int]] = []
            where = rf"torch\.where\({name}\[\[(\d{{1,3}})\]\](?: > 0| == 1)?, (\d{{1,5}}), "
            while isinstance(node, ast.Call) and len(node.args) == 3 and (found := re.match(where, ast.unparse(node))):
                strokes.insert(0, (int(found[1]), int(found[2])))
                node = node.args[2]
            if strokes and ast.unparse(node) == "0":
                return strokes
    raise ValueError(_NOT_DATA)
