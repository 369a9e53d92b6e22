"""torch.library ops over the native kernels."""
