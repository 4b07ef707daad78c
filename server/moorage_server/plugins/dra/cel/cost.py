"""Refuses a CEL device selector that could run for long or use much memory. The engine itself limits only iterations.

It estimates two worst cases from the sizes that `value_info` infers. *Cost* counts operations as Kubernetes does, and
has Kubernetes' limit. *Work* estimates what the engine used here spends on them, in units of about 50 ns or 30 bytes.

A value's size is its most characters or items, and its weight is the cost of reading all of it. A node is a node of the
syntax tree. The factors in the formulas for work are rough estimates.
"""

from __future__ import annotations

from moorage_server.plugins.dra.cel.errors import SelectorInvalid
from moorage_server.plugins.dra.cel.library import CALLBACKS
from moorage_server.plugins.dra.cel.regex_size import MAX_COMPUTED_PATTERN_SIZE, program_size
from moorage_server.plugins.dra.cel.runtime import MAX_ITERATIONS
from moorage_server.plugins.dra.cel.tree import STRING, ExprNode
from moorage_server.plugins.dra.cel.value_info import LOOKUPS, ValueInfo, ValueInfos

COST_LIMIT = 1_000_000
_MAX_WORK = 1_500_000

# The work of evaluating any node, of a call into Python and each value passed, and of compiling a pattern.
_STEP_WORK = 4
_CALLBACK_WORK = 500
_CALLBACK_WORK_PER_VALUE = 10
_REGEX_WORK = 100
_REGEX_WORK_PER_INSTRUCTION = 12

_FREE_IN_KUBERNETES = frozenset({"_&&_", "_||_", "_?_:_"})
_CONSTANT_TIME = _FREE_IN_KUBERNETES | {"dyn", "type", "hasValue", "value", "or", "orValue", "optional.of"}
_IN_PYTHON = frozenset(signature.name for signature in CALLBACKS) | {
    *("isSorted", "min", "max", "sum", "find", "findAll", "validate", "format.named", "cel.@mapInsert")
}
"""The functions for which the engine calls back into Python, which is far slower than its own code."""


def check_cost(root: ExprNode, infos: ValueInfos) -> None:
    """Raises SelectorInvalid if either estimate is over its limit."""
    cost = work = 0
    pending = [(root, 1)]  # Each node, with the most times that it can be evaluated.
    while pending:
        node, times = pending.pop()
        if node.kind != "constant" and node.name not in _FREE_IN_KUBERNETES:
            cost += times
        runs = min(times, MAX_ITERATIONS)  # The engine stops any evaluation that goes beyond this.
        work += runs * _STEP_WORK
        if node.kind == "bind":
            _, value, _, _, body = node.args
            pending += (value, times), (body, times)
        elif node.kind == "loop":
            items, start, condition, step, result = node.args
            iterations = times * max(infos[items].size, 1)  # Even a body that never runs has its patterns compiled.
            pending += (items, times), (start, times), (condition, iterations), (step, iterations), (result, times)
            work += min(iterations, MAX_ITERATIONS) * _copying_work(start, infos[result])
        elif node.args:
            pending += [(arg, times) for arg in node.args]
            work += runs * _operation_work(node, [infos[arg] for arg in node.args], infos[node])
        elif node.kind == "call":
            work += runs * _CALLBACK_WORK
    if cost > COST_LIMIT or work > _MAX_WORK:
        raise SelectorInvalid(
            f"the expression's estimated cost is over the limit of {COST_LIMIT:,}; "
            "use fewer nested loops, shorter lists or simpler regular expressions"
        )


def _copying_work(start: ExprNode, built: ValueInfo) -> int:
    """Each iteration copies the list or map that the loop has built so far, which on average is half of the result."""
    match start.kind:
        case "list":
            return built.size // 2
        case "map":  # The whole map goes to Python and back.
            return built.weight * _CALLBACK_WORK_PER_VALUE // 2
    return 0


def _operation_work(node: ExprNode, args: list[ValueInfo], result: ValueInfo) -> int:
    """The work of one evaluation of the node, not counting its arguments. CEL names operators as in `_==_`."""
    if node.kind == "map":
        return sum(key.weight for key in args[::2]) + 10
    if node.kind != "call":
        return len(args)
    first, last = args[0], args[-1]
    if node.name in _CONSTANT_TIME:
        return 0
    if node.name in LOOKUPS:
        return last.weight
    match node.name:
        case "size":
            return first.size // 10
        case "_==_" | "_!=_" | "_<_" | "_<=_" | "_>_" | "_>=_":
            return min(first.weight, last.weight) + _STEP_WORK
        case "_+_":
            return result.size if result.item else result.weight
        case "@in":
            is_device_map = last.device_part and last.key
            return first.weight if is_device_map else last.weight
        case "includes":
            return first.weight + 10 * _STEP_WORK
        case "matches" | "find" | "findAll":
            return _regex_work(node, first)
    linear = sum(arg.weight for arg in args) + result.weight
    match node.name:
        case "indexOf" | "lastIndexOf" if node.args[0].type != STRING:
            return linear + first.size * (5 * _STEP_WORK + first.size // 2 + args[1].size // 10)
        case "indexOf" | "lastIndexOf" | "contains" | "split" | "replace":
            return linear + first.size + first.size * args[1].size // 50
        case "distinct" | "sets.contains" | "sets.intersects" | "sets.equivalent":
            return linear + first.size * last.weight + last.size * first.weight
        case "sort" | "@sortByAssociatedKeys":
            return linear * first.size.bit_length()
        case "optional.unwrap" | "unwrapOpt":
            return first.size * (5 * _STEP_WORK + first.size // 2)
        case name if name in _IN_PYTHON or (name == "string" and node.args[0].type != STRING):
            return _CALLBACK_WORK + _CALLBACK_WORK_PER_VALUE * linear
    return 3 * linear


def _regex_work(node: ExprNode, subject: ValueInfo) -> int:
    """The work of compiling the pattern, which the engine does for every call, and of searching the subject."""
    pattern = node.args[1].string_value
    program = MAX_COMPUTED_PATTERN_SIZE if pattern is None else program_size(pattern) + len(pattern) // 4
    search = subject.weight * program
    if node.name != "matches":  # Finding each match may take a scan to the end of the subject.
        search = search * subject.weight + _CALLBACK_WORK + _CALLBACK_WORK_PER_VALUE * subject.size
    return _REGEX_WORK + program * _REGEX_WORK_PER_INSTRUCTION + search + (_CALLBACK_WORK if pattern is None else 0)
