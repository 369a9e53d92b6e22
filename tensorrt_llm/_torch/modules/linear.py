"""A linear layer that is fast on any CPU, also with 16-bit weights."""

from torch import Tensor, nn

from tensorrt_llm._torch.kernels.linear import linear


class Linear(nn.Module):
    """weight: [out_features, in_features]. It takes over the parameters, so tied weights stay tied."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
