"""Device selectors: CEL as Kubernetes has it, on Google's engine.

An expression is type-checked (`checker`), bounded (`cost`), scanned for what it reads (`reads`) and rewritten where
the engine and Kubernetes differ (`lowering`). The engine runs the result, calling back for Kubernetes' `library`.
"""

from moorage_server.plugins.dra.cel.errors import SelectorFailed, SelectorInvalid
from moorage_server.plugins.dra.cel.selector import Selector, compile_selector

__all__ = ["Selector", "SelectorFailed", "SelectorInvalid", "compile_selector"]
