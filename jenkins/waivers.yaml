# Tests that some stages skip. `test` is written as in stages.yaml, and `stages` may hold wildcards.
- test: tests/accuracy/test_llm_api_pytorch.py::TestLlama3_1_8BInstruct
  stages: [CPU-*]
  reason: 5,415 questions for each setting of an 8B model are too much for a CPU; the GPU stages ask them
