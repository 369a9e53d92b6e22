"""Decides which of compiling, capture and overlap a step gets, and logs why one does not apply."""

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.loading.model import Model
from tensorrt_llm._torch.models.blocks import LoweredModel
from tensorrt_llm._torch.models.families import CAPTURABLE
from tensorrt_llm._torch.models.text_model import is_wrapper
from tensorrt_llm._torch.modules.fused_moe import FusedMoE
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm._torch.runner.replay import NotReplayable
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.logger import logger


def compile_and_capture(runner: ModelRunner, args: LlmArgs, model: Model) -> None:
    if args.torch_compile_config is not None:
        logger.info("Compiling the model")
        runner.compile(args.torch_compile_config)
    if (gpu := runtime.gpu_index(model.decoder.device)) is None:
        if obstacle := _obstacle_to_capture(args, model) or _capture_on_cpu(runner, model):
            logger.info("Decode steps are not replayed, since %s", obstacle)
    elif args.cuda_graph_config is not None:
        if obstacle := _obstacle_to_capture(args, model):
            logger.info("Decoding runs without CUDA graphs, since %s", obstacle)
        else:
            runner.capture_on_gpu(gpu, args.cuda_graph_config)


def overlaps(args: LlmArgs, model: Model) -> bool:
    """A CPU has finished a step when its launch returns, so there overlap would only delay the tokens."""
    return runtime.gpu_index(model.decoder.device) is not None and not args.disable_overlap_scheduler


def _obstacle_to_capture(args: LlmArgs, model: Model) -> str | None:
    if args.attn_backend != "TRTLLM":
        return f"the {args.attn_backend} backend reads the batch's lengths on the host"
    theirs = model.decoder.model
    if isinstance(model.forward, LoweredModel) or theirs.config.model_type in CAPTURABLE:
        return None
    if any(isinstance(each, FusedMoE) for each in theirs.modules()):
        return "the experts' router is transformers' own, which may read tensors on the host"
    return "the multimodal wrapper may read tensors on the host" if is_wrapper(theirs.config) else None


def _capture_on_cpu(runner: ModelRunner, model: Model) -> str | None:
    """Returns why it cannot."""
    if not isinstance(model.forward, LoweredModel):
        return "the model is not lowered"
    if model.decoder.ranks.size > 1:
        return "the ranks' collectives come between the kernels"
    try:
        runner.capture_on_cpu()
    except NotReplayable as error:
        return str(error)
    return None
