"""The LIBDNN backend: kernels that are specialised to a layer's filter and epilogue, with tiles that can be tuned."""
