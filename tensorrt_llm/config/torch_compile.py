"""How the model's step is compiled."""

from tensorrt_llm.config.without_effect import TorchCompileTuning


class TorchCompileConfig(TorchCompileTuning):
    enable_fullgraph: bool = True  # If not, Python runs whatever the compiler cannot trace.
    enable_inductor: bool = False  # If not, the traced graph runs on torch's own kernels.
