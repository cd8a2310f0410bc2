"""The machine's limits, against which the figures of `Session.profile` can be read."""

from __future__ import annotations

import os
import subprocess
import tempfile
from pathlib import Path


def measure_limits(threads: int) -> tuple[float, float]:
    """The FMA peak in GFLOP/s, and the bandwidth of reading main memory in GB/s."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, str(source), "-o", str(program)], check=True)
        peak, bandwidth = map(float, subprocess.check_output([program, str(threads)]).split())
    return peak, bandwidth
