"""Which batch sizes decode is captured for."""

from pydantic import NonNegativeInt, PositiveInt, model_validator

from tensorrt_llm.config.base import StrictModel


class CudaGraphConfig(StrictModel):
    """It only tunes speed on a GPU. Each of `batch_sizes` and `max_batch_size` follows from the other."""

    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: NonNegativeInt = 0
    enable_padding: bool = False

    @model_validator(mode="after")
    def _complete(self) -> "CudaGraphConfig":
        sizes = sorted(set(self.batch_sizes or _sizes_up_to(self.max_batch_size or 128, self.enable_padding)))
        if self.max_batch_size not in (0, sizes[-1]):
            raise ValueError(
                f"max_batch_size is {self.max_batch_size} but the largest of batch_sizes is {sizes[-1]}; set only one"
            )
        self.__dict__.update(batch_sizes=sizes, max_batch_size=sizes[-1])  # Assigning would validate again.
        return self


def _sizes_up_to(largest: int, padding: bool) -> list[int]:
    if padding:
        sizes = [1, 2, 4, *range(8, 128, 8), *range(128, largest, 64)]
    else:
        sizes = [*range(1, 32), *(2**power for power in range(5, largest.bit_length()))]
    return [*(size for size in sizes if size < largest), largest]
