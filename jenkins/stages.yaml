# A stage runs those of its `tests` that suit its hardware: a folder, a file, or a test's id or the start of one.
#
# hardware   cpu, emulator (the CUDA kernels on a CPU), or one of gpu_types.
#            On the first two, a test's post_merge mark must agree with the stage's. A GPU runs all that is listed.
# gpus       How many it needs. With several, it runs after merging or on request.
# kernels    Passes --gpu to pytest, which puts the kernel tests on the real GPU.
# parallel   A process for each core. Otherwise one has them all, and all the memory.
# sanity     It runs even with --skip-test.
# vllm       It runs the tests with that mark, in an environment that has vLLM.

# What `nvidia-smi` calls each.
gpu_types:
  A100: '\bA100\b'
  L40S: '\bL40S\b'
  H100: '\bH100\b'
  H200: '\bH200\b'
  B200: '\bG?B200\b'
  RTX5090: '\bRTX 5090\b'

stages:
  - name: CPU-Sanity
    hardware: cpu
    sanity: true
    parallel: true
    tests: [tests/unit/test_config.py, tests/unit/test_linear.py]
  - {name: CPU, hardware: cpu, parallel: true, tests: [tests]}
  - {name: CPU-vLLM, hardware: cpu, vllm: true, tests: [tests/other_engines/in_vllm]}
  - {name: EmulatedCUDA, hardware: emulator, parallel: true, tests: [tests]}

  - &kernels
    name: A100
    hardware: A100
    kernels: true
    tests:
      - tests/kernels
      - tests/integration/test_compile.py
      - tests/integration/test_current_models.py
      - tests/integration/test_gpu_engine.py
      - tests/integration/test_images.py
      - tests/integration/test_lora.py
      - tests/integration/test_speculative.py
      - tests/integration/test_steps.py
      - tests/weights/test_gguf.py
      - tests/weights/test_gpu_weights.py
  - {<<: *kernels, name: L40S, hardware: L40S}
  - {<<: *kernels, name: H100, hardware: H100}
  - {<<: *kernels, name: H200, hardware: H200}
  - {<<: *kernels, name: B200, hardware: B200}
  - {<<: *kernels, name: RTX5090, hardware: RTX5090}

  - name: CPU-Accuracy-Post-Merge
    hardware: cpu
    post_merge: true
    parallel: true
    tests: [tests/accuracy, tests/evaluate]
  - name: CPU-Parts-Post-Merge
    hardware: cpu
    post_merge: true
    parallel: true
    tests:
      - tests/integration/test_cache_pressure.py
      - tests/integration/test_calibration.py
      - tests/integration/test_compile.py
      - tests/integration/test_current_models.py
      - tests/integration/test_disk_tier.py
      - tests/integration/test_docs.py
      - tests/integration/test_generate.py
      - tests/integration/test_grammar_workers.py
      - tests/integration/test_images.py
      - tests/integration/test_isolation.py
      - tests/integration/test_lora.py
      - tests/integration/test_memory.py
      - tests/integration/test_speculative.py
      - tests/other_engines
      - tests/kernels
      - tests/serve
      - tests/unit
      - tests/weights
  - name: CPU-Models-Post-Merge
    hardware: cpu
    post_merge: true
    tests: [tests/integration/test_models.py, tests/integration/test_census.py]
  - {name: CPU-Manual-Post-Merge, hardware: cpu, post_merge: true, parallel: true, tests: [tests/manual]}
  - {name: CPU-Scaling-Post-Merge, hardware: cpu, post_merge: true, tests: [tests/scaling]}
  - name: CPU-Packaging-Post-Merge
    hardware: cpu
    post_merge: true
    parallel: true
    tests: [tests/integration/test_packaging.py]
  - name: CPU-Newest-Post-Merge
    hardware: cpu
    post_merge: true
    tests: ['tests/integration/test_dependency_bounds.py::test_the_emulated_launcher_generation_and_the_server[newest]']
  - name: CPU-Oldest-Post-Merge
    hardware: cpu
    post_merge: true
    tests: ['tests/integration/test_dependency_bounds.py::test_the_emulated_launcher_generation_and_the_server[oldest]']
  - {name: CPU-Offline-Host-Post-Merge, hardware: cpu, post_merge: true, tests: [tests/integration/test_offline_host.py]}
  - {name: CPU-vLLM-Post-Merge, hardware: cpu, post_merge: true, parallel: true, vllm: true, tests: [tests/other_engines/in_vllm]}
  - {name: EmulatedCUDA-Post-Merge, hardware: emulator, post_merge: true, parallel: true, tests: [tests]}

  - &accuracy
    name: A100-Post-Merge
    hardware: A100
    post_merge: true
    tests:
      - tests/accuracy/test_llm_api_pytorch.py::TestLlama3_1_8BInstruct::test_fp8[kv_cache_dtype=nvfp4-attn_backend=TRTLLM-torch_compile=False]
      - tests/accuracy/test_llm_api_pytorch.py::TestLlama3_1_8BInstruct::test_fp8[kv_cache_dtype=nvfp4-attn_backend=TRTLLM-torch_compile=True]
      - tests/accuracy/test_llm_api_pytorch.py::TestSmolLM2_135MInstruct::test_bfloat16
  - {<<: *accuracy, name: L40S-Post-Merge, hardware: L40S}
  - {<<: *accuracy, name: RTX5090-Post-Merge, hardware: RTX5090}
  - &whole_matrix
    name: H100-Post-Merge
    hardware: H100
    post_merge: true
    tests: [tests/accuracy/test_llm_api_pytorch.py]
  - {<<: *whole_matrix, name: H200-Post-Merge, hardware: H200}
  - {<<: *whole_matrix, name: B200-Post-Merge, hardware: B200}

  - {name: H100-2-GPUs, hardware: H100, gpus: 2, tests: [tests/integration/test_two_gpus.py]}
