"""Each op in plain torch. It defines what the kernels compute, and runs where there is no kernel."""
