"""Compiles and evaluates the CEL selectors of DeviceClasses and ResourceClaims, with the results that Kubernetes gives.

The expressions run on Google's CEL engine (cel-expr-python). Compiling one has four steps: `checker` checks its types,
`cost` and `validation` refuse what is too expensive or invalid, `reads` finds the attributes that it uses, and
`rewrite` works around the engine's differences from Kubernetes. The engine then runs the result, and calls back into
Python for the functions that Kubernetes adds to CEL, which are in `library`.
"""

from moorage_server.plugins.dra.cel.errors import SelectorFailed, SelectorInvalid
from moorage_server.plugins.dra.cel.selector import Selector, compile_selector

__all__ = ["Selector", "SelectorFailed", "SelectorInvalid", "compile_selector"]
