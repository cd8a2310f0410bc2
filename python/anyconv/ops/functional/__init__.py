"""The functions of `ac.ops`: PyTorch's signatures, turned into operator calls."""
