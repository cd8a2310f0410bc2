"""The extension's names. Importing it as a module would also import the package above, against the order of layers."""

from ..._native import *  # noqa: F403
