"""The extension's names, as `native.View`, `native.Step` and so on: most have namesakes on the Python side.

`from ... import _native` would count as an import of the whole package, against the order of layers. _native.pyi lists
the names, and mypy checks each use.
"""

from ..._native import *  # noqa: F403
