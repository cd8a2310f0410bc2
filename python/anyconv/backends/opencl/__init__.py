"""The OPENCL and LIBDNN backends, and the runtime that they share. The kernels are in `anyconv/cl_kernels`.

This package imports pyopencl, so it is itself imported only once an OpenCL device is asked for.
"""
