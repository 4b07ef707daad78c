"""Refuses expressions that could run long or take much memory. The engine limits only the number of iterations.

Two worst cases are added up. *Cost* counts operations as Kubernetes does. *Work* counts what this engine spends on
them, in units of about 50 ns or 30 bytes.
"""

from __future__ import annotations

from moorage_server.plugins.dra.cel.errors import SelectorInvalid
from moorage_server.plugins.dra.cel.library import CALLBACKS
from moorage_server.plugins.dra.cel.patterns import LARGEST_COMPUTED_PROGRAM, program_size
from moorage_server.plugins.dra.cel.runtime import MOST_ITERATIONS
from moorage_server.plugins.dra.cel.shapes import LOOKUPS, Shape, Shapes
from moorage_server.plugins.dra.cel.tree import STRING, Node

COST_LIMIT = 1_000_000
_WORK_LIMIT = 1_500_000

_STEP = 4
_CALLBACK = 500
_CALLBACK_PER_VALUE = 10
_REGEX = 100
_REGEX_PER_INSTRUCTION = 12

_FREE_IN_KUBERNETES = frozenset({"_&&_", "_||_", "_?_:_"})
_CONSTANT_TIME = _FREE_IN_KUBERNETES | {"dyn", "type", "hasValue", "value", "or", "orValue", "optional.of"}
_IN_PYTHON = frozenset(each.name for each in CALLBACKS) | {
    *("isSorted", "min", "max", "sum", "find", "findAll", "validate", "format.named", "cel.@mapInsert")
}


def check_cost(root: Node, shapes: Shapes) -> None:
    cost = work = 0
    pending = [(root, 1)]
    while pending:
        node, times = pending.pop()
        if node.kind != "constant" and node.name not in _FREE_IN_KUBERNETES:
            cost += times
        runs = min(times, MOST_ITERATIONS)
        work += runs * _STEP
        if node.kind == "bind":
            pending += (node.args[1], times), (node.args[4], times)
        elif node.kind == "loop":
            over, start, condition, step, result = node.args
            turns = times * max(shapes[over].size, 1)  # Even a body that never runs has its patterns compiled.
            pending += (over, times), (start, times), (condition, turns), (step, turns), (result, times)
            work += min(turns, MOST_ITERATIONS) * _growth_work(node, shapes[result])
        elif node.args:
            pending += [(arg, times) for arg in node.args]
            work += runs * _work(node, [shapes[arg] for arg in node.args], shapes[node])
        elif node.kind == "call":
            work += runs * _CALLBACK
    if cost > COST_LIMIT or work > _WORK_LIMIT:
        raise SelectorInvalid(
            f"the expression's estimated cost is over the limit of {COST_LIMIT:,}; "
            "use fewer nested loops, shorter lists or simpler regular expressions"
        )


def _growth_work(loop: Node, built: Shape) -> int:
    """Each turn copies what the loop has built so far: a list's items, or a whole map to Python and back."""
    match loop.args[1].kind:
        case "list":
            return built.size // 2
        case "map":
            return built.weight * _CALLBACK_PER_VALUE // 2
    return 0


def _work(node: Node, args: list[Shape], result: Shape) -> int:
    if node.kind != "call":
        return sum(key.weight for key in args[::2]) + 10 if node.kind == "map" else len(args)
    first, last = args[0], args[-1]
    if node.name in _CONSTANT_TIME:
        return 0
    if node.name in LOOKUPS:
        return last.weight
    match node.name:
        case "size":
            return first.size // 10
        case "_==_" | "_!=_" | "_<_" | "_<=_" | "_>_" | "_>=_":
            return min(first.weight, last.weight) + _STEP
        case "_+_":
            return result.size if result.item else result.weight
        case "@in":
            return first.weight if last.role and last.key else last.weight
        case "includes":
            return first.weight + 10 * _STEP
        case "matches" | "find" | "findAll":
            return _regex_work(node, first)
    linear = sum(arg.weight for arg in args) + result.weight
    match node.name:
        case "indexOf" | "lastIndexOf" if node.args[0].type != STRING:
            return linear + first.size * (5 * _STEP + first.size // 2 + args[1].size // 10)
        case "indexOf" | "lastIndexOf" | "contains" | "split" | "replace":
            return linear + first.size + first.size * args[1].size // 50
        case "distinct" | "sets.contains" | "sets.intersects" | "sets.equivalent":
            return linear + first.size * last.weight + last.size * first.weight
        case "sort" | "@sortByAssociatedKeys":
            return linear * first.size.bit_length()
        case "optional.unwrap" | "unwrapOpt":
            return first.size * (5 * _STEP + first.size // 2)
        case name if name in _IN_PYTHON or (name == "string" and node.args[0].type != STRING):
            return _CALLBACK + _CALLBACK_PER_VALUE * linear
    return 3 * linear


def _regex_work(node: Node, subject: Shape) -> int:
    pattern = node.args[1].text
    program = LARGEST_COMPUTED_PROGRAM if pattern is None else program_size(pattern) + len(pattern) // 4
    search = subject.weight * program
    if node.name != "matches":  # Each match may have been preceded by a scan to the end.
        search = search * subject.weight + _CALLBACK + _CALLBACK_PER_VALUE * subject.size
    return _REGEX + program * _REGEX_PER_INSTRUCTION + search + (_CALLBACK if pattern is None else 0)
