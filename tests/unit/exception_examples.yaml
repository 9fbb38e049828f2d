# Exceptions for each rule of policies/parts/exceptions.yaml: the message, then the frames from the
# outermost in. Frames follow the libraries' source; model-written and model-labelled.

program-error:
  - ["TypeError: 'NoneType' object is not iterable", vllm/model_executor/models/llama.py:__init__]
  - ["TypeError: Attention.__init__() got an unexpected keyword argument 'gate'", vllm/model_executor/models/lynx.py:__init__]
  # A program's own module is no import, and an environment's name is no library.
  - ["KeyError: 3", "/venv/bin/vllm:<module>", vllm/v1/core/block_pool.py:touch]
  - ["KeyError: 3", "<frozen runpy>:_run_code", "vllm/entrypoints/openai/api_server.py:<module>", vllm/v1/utils.py:f]
  - ["RuntimeError: bad", /envs/flashinfer/lib/python3.12/site-packages/vllm/v1/utils.py:f]
  - ["NameError: x", vllm/v1/worker/gpu/kv_connector.py:no_forward]
  - ["RuntimeError: bad", torch/_dynamo/aot_compile.py:__call__]
  - ["NameError: x", vllm/v1/utils.py:f, "/cache/ab/cabcdefghijklmnopqrstuvwxyz234567abcdefghijklmnopqrst.py:<module>"]
device-or-file-error:
  - ["PermissionError: [Errno 13] Permission denied: '/root/models/m'"]
  - ["RuntimeError: CUDA error: operation not permitted"]
network-error:
  - ["ConnectionResetError: [Errno 104] Connection reset by peer", vllm/distributed/utils.py:create]
  - ["RuntimeError: Request timed out", vllm/transformers_utils/config.py:get_config]
  - ["pydantic_core.ValidationError: 1 validation error for ModelConfig\n  Value error, Connection reset by peer", vllm/engine/arg_utils.py:create_model_config]
  - ["RuntimeError: Timed out waiting for peers", flashinfer/comm/mnnvl.py:barrier]
script-without-guard:
  - ["RuntimeError: ", "<string>:<module>", "/srv/run.py:<module>", multiprocessing/spawn.py:_check_not_importing_main]
flags-refused:
  - ["NotImplementedError: Concurrent Partial Prefill is not supported.", vllm/engine/arg_utils.py:create_engine_config]
  - ["AssertionError", vllm/platforms/cuda.py:check_and_update_config]
config-refused:
  - ["pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig\n  Value error, no."]
features-conflict:
  - ["ValueError: Sparse attention needs --block-size 64."]
  - ["ValueError: LynxForCausalLM does not support LoRA yet."]
  - ["NotImplementedError: Speculative decoding with a draft model is not supported yet."]
  - ["ValueError: Load format `zip` is not supported"]
  - ["ValueError: One image has more tokens than max_num_batched_tokens (64)."]
model-config-refused:
  - ["KeyError: 'type'", vllm/config/model.py:__post_init__, transformers/modeling_rope_utils.py:validate]
  - ["ValueError: Found conflicts between 'rope_type=yarn' and 'type=linear'", vllm/transformers_utils/config.py:patch_rope]
  - ["AssertionError", /cache/modules/transformers_modules/org/m/configuration_m.py:__init__]
model-not-understood:
  - ["AttributeError: 'LynxConfig' object has no attribute 'rope_theta'", vllm/model_executor/models/lynx.py:__init__]
  - ["transformers.AmbiguousGlobalPerLayerAttributeError: head_dim differs between layers"]
  - ["ValueError: Tokenizer class TokenizersBackend does not exist or is not currently imported."]
  - ["ValueError: No model architectures are specified"]
  - ["ValueError: Unknown RoPE scaling type lynx"]
  - ["ValueError: awq quantization is currently not supported in cpu."]
own-config-lacks-a-field:
  - ["AttributeError: 'VllmConfig' object has no attribute 'lynx_config'", a_plugin/worker.py:__init__]
weights-refused:
  - ["RuntimeError: start (0) + length (96) exceeds dimension size (64).", vllm/model_executor/parameter.py:load_qkv_weight]
  - ["ValueError: Unable to find matching target for a.b", vllm/model_executor/layers/quantization/compressed_tensors/utils.py:find_matched_target]
weights-do-not-match:
  - ["ValueError: There is no module or parameter named 'base_model' in LlamaForCausalLM"]
  - ["ValueError: Following weights were not initialized from checkpoint: {'lm_head.weight'}"]
  - ["KeyError: 'layers.1.mlp.experts.w2_weight_scale'"]
  - ["ValueError: Cannot find the config file for awq"]
weights-not-fetched:
  - ["ValueError: File access error", vllm/model_executor/models/llama.py:load_weights, vllm/model_executor/model_loader/weight_utils.py:runai_safetensors_weights_iterator]
loaded-graph-failed:
  - ["Directly load AOT compilation from path /cache/a", "AssertionError: expected size 4==8", torch/_dynamo/aot_compile.py:__call__]
model-not-traced:
  - ["torch._dynamo.exc.Unsupported: Attempted to call function marked as skipped"]
graph-not-compiled:
  - ["torch._inductor.exc.InductorError: LoweringException: AssertionError"]
kernel-refused:
  - ["RuntimeError: head_size_v must be 512", vllm/third_party/flashmla/flash_mla_interface.py:flash_mla_with_kvcache]
  - ["RuntimeError: b_scales has 3 dimensions", vllm/_custom_ops.py:marlin_gemm]
  - ["ValueError: moe_backend='marlin' is not supported for FP8 MoE.", vllm/model_executor/layers/fused_moe/oracle/fp8.py:map_fp8_backend]
no-kernel-fits:
  - ["ValueError: Failed to find a kernel that can implement the NVFP4 linear layer. Reasons:"]
  - ["NotImplementedError: No FP8 MoE backend supports the deployment configuration."]
  - ["flashinfer.utils.BackendSupportedError: No suitable auto backends found for bmm_fp8"]
  - ["RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul"]
  - ["RuntimeError: Error Internal"]
  - ["RuntimeError: FlashAttention forward only supports head dimension at most 256"]
attention-refused:
  - ["NotImplementedError: FlashInfer mm-prefix does not support logits_soft_cap", vllm/v1/attention/backends/flashinfer.py:build]
latent-attention-refused:
  - ["NotImplementedError: FP8 is not implemented", vllm/v1/attention/backends/mla/triton_mla.py:forward]
in-flashinfer:
  - ["ValueError: No suitable backend found for bmm_mxfp8", flashinfer/gemm/gemm_base.py:bmm_mxfp8]
in-flashinfer-autotuning:
  - ["AssertionError: At least one runner is required", flashinfer/autotuner/autotuner.py:choose_one]
in-flashinfer-attention:
  - ["RuntimeError: Unsupported head_dim: 80", flashinfer/prefill.py:plan]
in-flashinfer-experts:
  - ["RuntimeError: Check failed: top_k <= 10", flashinfer/fused_moe/core.py:trtllm_fp8_block_scale_moe]
in-flashinfer-sampler:
  - ["RuntimeError: TopKMaskLogits failed", flashinfer/sampling.py:top_k_mask_logits]
in-flashinfer-all-reduce:
  - ["ValueError: No suitable backend found.", flashinfer/comm/allreduce.py:create_allreduce_fusion_workspace]
in-deep-gemm:
  - ["RuntimeError: Unsupported architecture", vllm/utils/deep_gemm.py:fp8_gemm_nt]
in-aiter:
  - ["AssertionError: Group size must be 128", vllm/_aiter_ops.py:group_fp8_quant]
in-aiter-experts:
  - ["RuntimeError: no kernel for this shape", aiter/fused_moe.py:fused_moe]
in-connector:
  - ["IndexError: list index out of range", vllm/distributed/kv_transfer/kv_connector/v1/nixl/worker.py:start_load_kv]
  - ["ValueError: Unsupported connector type: X", vllm/distributed/kv_transfer/kv_transfer_state.py:ensure_kv_transfer_initialized]
connector-error:
  - ["nixl._bindings.nixlNotFoundError: NIXL_ERR_NOT_FOUND"]
connector-unreachable:
  - ["ConnectionRefusedError: [Errno 111] Connection refused", lmcache/v1/storage_backend/connector/lm_connector.py:__init__]
  - ["TimeoutError", vllm/distributed/mooncake_store.py:setup]
in-output-handler:
  - ["OverflowError: out of range", vllm/v1/engine/async_llm.py:output_handler, vllm/v1/engine/detokenizer.py:decode_next]
in-import:
  - ["TypeError: dataclass() got a surprise", "/venv/bin/vllm:<module>", "vllm/config/__init__.py:<module>", dataclasses.py:wrap]
other-interface:
  - ["TypeError: mm_fp4() got an unexpected keyword argument 'use_nvfp4'", vllm/utils/flashinfer.py:flashinfer_mm_fp4]
  - ["AttributeError: type object 'AutoConfig' has no attribute 'lynx'", transformers/models/auto/auto_factory.py:register]
library-at-odds-with-itself:
  - ["AttributeError: 'MlirType' object has no attribute 'shape'", nvidia_cutlass_dsl/cutlass/cute/core.py:make_layout]
other-version:
  - ["AttributeError: module 'cutlass.cute' has no attribute 'TensorMap'", flashinfer/cute_dsl/gemm.py:build]
  - ["AttributeError: '_OpNamespace' '_moe_C' object has no attribute 'topk_sigmoid'", vllm/_custom_ops.py:topk_sigmoid]
  - ["RuntimeError: _C::rms_norm() is missing value for argument 'epsilon'.", vllm/_custom_ops.py:rms_norm]
  - ["TypeError: Mismatched type on argument #4 when calling: `run(...)`", flashinfer/decode.py:run]
  - ["RuntimeError: flashinfer-jit-cache version (0.6.1) does not match flashinfer version (0.7.6)."]
  - ["ValueError: 'lynx' is already used by a Transformers config, pick another name."]
  - ["ValueError: numpy.dtype size changed, may indicate binary incompatibility."]
  - ["RuntimeError: torchaudio is required for audio. Install with: pip install torchaudio"]
  - ["ValueError: Model architectures ['LlamaForCausalLM'] failed to be inspected."]
import-failed:
  - ["ModuleNotFoundError: No module named 'lmcache'", vllm/distributed/kv_transfer/kv_connector/factory.py:loader]
  - ["OSError: libnuma.so.1: cannot open shared object file: No such file or directory", ctypes/__init__.py:__init__]
extension-not-linked:
  - ["ImportError: /venv/vllm/_moe_C.abi3.so: undefined symbol: _ZN3c106detail14torchCheckFailEv"]
  - ["ImportError: /venv/vllm/_C.abi3.so: undefined symbol: cuMemCreate"]
unknown-choice:
  - ["ValueError: Unknown attention backend: 'FA2'. Valid options are: FLASH_ATTN", vllm/v1/attention/backends/registry.py:__getitem__]
bad-variable:
  - ["ValueError: invalid literal for int() with base 10: 'yes'", "/venv/bin/vllm:<module>", "vllm/logger.py:<module>", "vllm/envs.py:<lambda>"]
user-without-name:
  - ["OSError: No username set in the environment", "/venv/bin/vllm:<module>", "vllm/env_override.py:<module>", getpass.py:getuser]
home-not-writable:
  - ["PermissionError: [Errno 13] Permission denied: '/home/llm/.cache/flashinfer'", flashinfer/jit/env.py:setup]
fork-refused:
  - ["BlockingIOError: [Errno 11] Resource temporarily unavailable", multiprocessing/popen_fork.py:_launch]
no-pinned-memory:
  - ["RuntimeError: UVA is not available", vllm/v1/worker/gpu/buffer_utils.py:__init__]
other-platform:
  - ["RuntimeError: Unsupported device type: mps", vllm/v1/worker/gpu_worker.py:init_device]
