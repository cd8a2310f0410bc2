"""What the compiler and a backend know of each other. The backends themselves are the subpackages."""

from .engine import Address, Engine, Event, Segment, Settings, Step, Target
from .implementation import BackendType, Builder, Claim, Implementation, Layout, Refusal, Surroundings
from .view import Buffer, View

__all__ = [
    "Address",
    "BackendType",
    "Buffer",
    "Builder",
    "Claim",
    "Engine",
    "Event",
    "Implementation",
    "Layout",
    "Refusal",
    "Segment",
    "Settings",
    "Step",
    "Surroundings",
    "Target",
    "View",
]
