"""lm-eval's own command line, with our model registered: python -m tensorrt_llm.evaluate --model trtllm-nvfp4 ..."""

from tensorrt_llm.evaluate.harness import lm_eval_main

if __name__ == "__main__":
    lm_eval_main()
