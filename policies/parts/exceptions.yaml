# What an exception says by its type and by where it was raised. docs/policy.md explains every key.
#
# These count only when the server has failed and no signature fits, and only for the exception
# that ended it. The last rule that fits wins, so the code that others call comes last. As they
# infer a cause, none of them may end supervision. tests/unit/exception_examples.yaml has examples.
version: 1
extends: []

exceptions:
  program-error:
    match: '\S'
    cause: unknown
    restart: while-serving # a start does the same each time
    advice: Search vLLM's issues for the exception. If it is new, go back to the last version that worked.

  device-or-file-error: # these may pass
    match:
      - '(OS|IO|EOF|BrokenPipe|FileNotFound|FileExists|Permission|Cancelled|ZMQ|Accelerator|NVML\w*)Error\b'
      - '(?i)\b(cuda|hip|nccl) error|\bray\.'
    cause: unknown

  # --- Checking the flags ---

  flags-refused:
    match: &refusals '(Value|Validation|Assertion|NotImplemented|Runtime|Key|Argument\w*|JSONDecode)Error\b|^ *(Value error|Assertion failed), '
    raised_in:
      - '/vllm/(engine/arg_utils|config|config/\w+|utils/argparse_utils|entrypoints/\w+/cli_args)\.py:'
      - ':(check_and_update_config|verify_and_update\w*|validate_\w+_args|get_(tool|reasoning)_parser)$'
    cause: bad-arguments
    restart: last

  config-refused:
    match: 'validation errors? for \w+Config\b|^ *(Value error|Assertion failed), '
    cause: bad-arguments
    restart: last

  features-conflict: # some are checked only when the engine or a worker starts
    match:
      - '(Value|NotImplemented|Assertion|Runtime)Error: .*(^|[ `(\x27])--[a-z]+(-[a-z]+)+'
      - '(Value|NotImplemented|Assertion)Error: .*(does not support LoRA|(is|are) (not compatible|incompatible) with|mutually exclusive)'
      - '(Value|NotImplemented|Assertion)Error: (?i:.*(speculative decoding|(pipeline|context) parallel|async scheduling|prefix caching|sleep mode|EPLB).*(not (yet )?supported|only supported|requires))'
      - 'ValueError: (Load format .* is not supported|Invalid value .* for VLLM_)'
      - 'ValueError: .*\b(max_num_(batched_tokens|seqs)|max_model_len|\w+_parallel_size|num_speculative_tokens|enforce_eager|max_lora\w+|(enable|disable)_\w+)\b'
    stages: starting
    cause: bad-arguments
    restart: last

  # --- Reading the model ---

  model-config-refused:
    match: &logic '(Value|Validation|Assertion|NotImplemented|Runtime|Key|Index|Attribute|Type)Error\b'
    raised_in:
      - '/transformers/(\w+/)*(configuration_\w+|modeling_rope_utils)\.py:'
      - '/vllm/transformers_utils/(config|configs/\w+|model_arch_config_convertor)\.py:'
      - '/transformers_modules/'
    cause: unsupported-model

  model-not-understood:
    match:
      - "AttributeError: '\\w+Config' object has no attribute"
      - 'AmbiguousGlobalPerLayerAttributeError: '
      - 'Tokenizer class \w+ does not exist|data did not match any variant of untagged enum'
      - 'No model architectures are specified|Unrecognized (model in|configuration class)'
      - 'Unknown RoPE scaling type|(architecture|model_type).* is not supported'
      - 'Unknown quantization (method|type)|quantization is currently not supported in'
    cause: unsupported-model

  own-config-lacks-a-field: # vLLM's own classes, which the rule above would take for a model's
    match: "AttributeError: '(Vllm|Model|Cache|Parallel|Scheduler|Speculative|Compilation|Load|LoRA)Config' object"
    cause: broken-install

  weights-refused:
    match: *logic
    raised_in:
      - ':(load_weights|_load_(module|param|w13|w2)|\w*weight_loader\w*|_?load_\w+_weights?)$'
      - '/layers/quantization/(\w+/)*\w+\.py:(from_config|_?get_scheme\w*|find_matched_target|should_ignore_layer|is_layer_skipped)$'
    cause: checkpoint-mismatch

  weights-do-not-match:
    match:
      - 'There is no module or parameter named|Attempted to load weight \(.* into parameter'
      - 'Following weights were not initialized|size mismatch for \S+: copying a param'
      - "KeyError: '[\\w.]+\\.(weight|bias|qweight|\\w+_scale\\w*|w(13|2)_\\w+)'"
      - 'Cannot find the config file for \w'
    cause: checkpoint-mismatch

  # --- Compiled code ---

  loaded-graph-failed:
    match: *logic
    raised_in: '/torch/(_dynamo/aot_compile|_inductor/output_code)\.py:|/vllm/compilation/caching\.py:|/torch_compile_cache/'
    after: 'Directly load (AOT compilation|the compiled graph)'
    stages: starting
    cause: compile-cache-corrupt

  model-not-traced:
    match: 'torch\._dynamo\.exc\.\w+|torch\.fx\.[\w.]+: '
    cause: unknown
    restart: while-serving
    ladder: [enforce-eager]
    advice: torch.compile cannot trace this model's code.

  graph-not-compiled:
    match: 'torch\._inductor\.exc\.\w+|\b(InductorError|BackendCompilerFailed): '
    cause: jit-build-failed
    restart: while-serving
    ladder: [no-compile-cache, enforce-eager]
    advice: torch.compile failed on this model. Check that torch is the version that vLLM pins.

  # --- Kernel libraries. A folder's name counts only with nothing but the package below it. ---

  kernel-refused:
    match: &kernel-errors '(Value|Assertion|NotImplemented|Runtime|Key|Index|Type|Internal|Supported|Unsupported|DSL\w*|Compil\w*|Op)Error\b'
    raised_in:
      - '/(\w*flash_attn|flash_?mla|cutlass|tilelang|xformers|triton_kernels|quack|humming|deep_ep|b12x)/(\w+/)*\w+\.\w+:'
      - '/vllm/(_custom_ops|v1/attention/ops/flashmla)\.py:'
      - '/vllm/model_executor/(layers/fused_moe/oracle|kernels)/(\w+/)*\w+\.py:'
    cause: kernel-backend-failed
    restart: while-serving # an unusual batch may be all that it refuses

  no-kernel-fits:
    match:
      - 'Failed to find a kernel that can implement'
      - 'backend .*(supports|does not support) the deployment configuration'
      - '\bBackendSupportedError: |Error in function \S+ at \S*flashinfer/'
      - 'Error: Invalid thread config|CUBLAS_STATUS_NOT_SUPPORTED'
      - 'RuntimeError: (.*\bError (Internal|Not Supported|Misaligned Operand|Invalid Problem)|\[?(?i:cutlass)|\w+, \S*/csrc/)'
      - 'Error: (This )?[Ff]lash ?([Aa]ttention|MLA).* (only supports?|does not support)'
    cause: kernel-backend-failed

  attention-refused:
    match: &unsupported '(Value|NotImplemented)Error\b|AssertionError: .*support'
    raised_in: '/vllm/(v1/)?attention/backends/\w+\.py:'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [triton-attention]

  latent-attention-refused: # which the plain Triton backend cannot do
    match: *unsupported
    raised_in: '/vllm/(v1/)?attention/backends/mla/'
    cause: kernel-backend-failed
    restart: while-serving

  in-flashinfer:
    match: *kernel-errors
    raised_in: '/flashinfer/(\w+/)*\w+\.\w+:|/vllm/utils/flashinfer\.py:'
    cause: kernel-backend-failed
    restart: while-serving

  in-flashinfer-autotuning:
    match: *kernel-errors
    raised_in: '/flashinfer/autotuner[/.]|:flashinfer_autotune$'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-flashinfer-autotune]

  in-flashinfer-attention:
    match: *kernel-errors
    raised_in: '/flashinfer/(prefill|decode|cascade|xqa|page)\.py:'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [triton-attention]

  in-flashinfer-experts:
    match: *kernel-errors
    raised_in: '/flashinfer/fused_moe/'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-flashinfer-autotune, triton-moe]

  in-flashinfer-sampler:
    match: *kernel-errors
    raised_in: '/flashinfer/sampling\.py:'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-flashinfer-sampler]

  in-flashinfer-all-reduce:
    match: *kernel-errors
    raised_in: '/flashinfer/comm/'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-custom-all-reduce]

  in-deep-gemm:
    match: *kernel-errors
    raised_in: '/deep_gemm/(\w+/)*\w+\.py:|/vllm/(\w+/)*deep_gemm(_warmup|_moe)?\.py:'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-deep-gemm]

  in-aiter:
    match: *kernel-errors
    raised_in: '/aiter/(\w+/)*\w+\.py:|/vllm/_aiter_ops\.py:'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-aiter]

  in-aiter-experts:
    match: *kernel-errors
    raised_in: '/aiter/fused_moe\w*\.py:|:_?rocm_aiter_fused_(moe|experts)\w*$'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-aiter-moe, no-aiter]

  # --- The network, whichever of the above was using it ---

  network-error:
    match:
      - '(Timeout|Connect\w*|HTTP\w*|Dist(Network|Store))Error\b|^(requests|httpx|httpcore|urllib3|aiohttp)\.'
      - '(?i)\btimed out\b|\bconnection (reset|refused|aborted|closed)|temporary failure'
    cause: unknown

  weights-not-fetched: # this happens inside load_weights, too
    raised_in:
      - ':(_prepare_weights|download_\w+_from_hf|\w+_weights_iterator|snapshot_download|hf_hub_download)$'
    cause: model-access
    restart: first
    advice: The model's files could not be fetched or read. Check the path, the storage and the network.

  # --- Connectors and background tasks ---

  in-connector:
    raised_in: &connectors
      - '/(kv_connector|ec_connector|kv_offload|lmcache|nixl\w*|mooncake)/(\w+/)*\w+\.py:'
      - '/vllm/distributed/(kv_transfer/kv_transfer_state|nixl_utils|mooncake_store)\.py:'
    cause: kv-connector-failed

  connector-error:
    match: '\bNIXL_ERR_\w+'
    cause: kv-connector-failed

  connector-unreachable:
    match: '(Timeout|Connection\w*)Error\b'
    raised_in: *connectors
    cause: kv-connector-failed
    restart: first
    outside: true

  in-output-handler: # as in the detokenizer
    raised_in: '/vllm/v1/engine/async_llm\.py:output_handler$'
    cause: engine-thread-died

  # --- The installation ---

  in-import:
    raised_in: '/\w{1,40}\.py:<module>$' # Inductor's generated modules have longer names
    cause: broken-install

  script-without-guard:
    raised_in: '/multiprocessing/spawn\.py:_check_not_importing_main$'
    cause: unknown
    restart: last
    advice: vLLM's processes import the script again. Put its work under `if __name__ == "__main__":`.

  other-interface: # a library takes other arguments than its caller gives
    match:
      - 'TypeError: .*(unexpected keyword argument|required (positional|keyword-only) argument|takes .* arguments? but|multiple values for|incompatible function arguments)'
      - "AttributeError: (type object|'[A-Z]\\w*(Wrapper|Tokenizer\\w*|Backend)' object) "
    raised_in:
      - '(?i)/\w*(flashinfer|trtllm|cute|cutlass|deep_gemm|deep_?ep|aiter|flash_attn|flashmla|triton|tilelang|xgrammar|lmcache|nixl|mooncake)\w*(/\w+)*\.py:'
      - '/(transformers|tokenizers|huggingface_hub|mistral_common|compressed_tensors|fastapi|starlette|torch/_inductor)/(\w+/)*\w+\.py:'
    cause: broken-install

  library-at-odds-with-itself: # as when its parts are of different versions
    match: '(Attribute|Name)Error: '
    raised_in: '-packages/(flashinfer|nvidia_cutlass_dsl|cutlass|quack|tilelang|tvm_ffi|triton\w*|aiter)/'
    cause: broken-install

  other-version:
    match:
      - "AttributeError: (partially initialized )?module '[\\w.]+' has no attribute"
      - "AttributeError: '_OpNamespace' .*has no attribute|operator \\w+::\\w+ does not exist"
      - '::\w+\(\) (expected at most \d+ argument|is missing value for argument|Expected a value of type)'
      - 'Mismatched (number of arguments|type on argument #\d+) when calling' # TVM FFI
      - 'version \(\S+\) does not match \S+ version' # FlashInfer's parts
      - 'has no attribute all_special_tokens_extended|is already used by a Transformers config'
      - 'numpy\.dtype size changed|Numba needs NumPy|compiled with different CUDA (major )?versions'
      - '(?i)Error: .*(\bpip install\b|please (install|upgrade)|is not installed|\b(requires?|needs?) \S+ ?(>=|version) ?\d+\.\d)'
      - 'Model architectures .* failed to be inspected'
    cause: broken-install

  import-failed:
    match:
      - '(Import|ModuleNotFound|PackageNotFound)Error\b'
      - 'OSError: .*(cannot open shared object file|undefined symbol|invalid ELF header|file too short|GLIBC)'
    cause: broken-install

  extension-not-linked:
    match: '(^|Error: .*|\.so[.\d]*: )undefined symbol: '
    cause: broken-install
    advice: >-
      A compiled extension was built for other libraries than are installed. Install the torch that
      it was built for, or build it again. A symbol that begins with `cu` is the GPU driver's.

  unknown-choice:
    match: 'ValueError: Unknown (load_format|[\w ]*backend)\b'
    stages: starting
    cause: bad-arguments
    restart: last

  bad-variable:
    match: *refusals
    raised_in: '/vllm/envs\.py:'
    cause: bad-arguments
    restart: last
    advice: A VLLM_ variable has a value that vLLM does not take.

  # --- The system ---

  user-without-name:
    match: 'getpwuid\(\): uid not found|No username set in the environment'
    stages: starting
    cause: container-user
    ladder: [name-the-user]

  home-not-writable:
    match: "PermissionError: .*'(/\\.\\w|/nonexistent|/root(/\\.|')|/home/[^/]+'|.*/\\.(cache|triton|config|local|nv|deep_gemm|tilelang)[/'])"
    cause: container-user

  fork-refused:
    match: 'BlockingIOError: \[Errno 11\]'
    raised_in: ':(_execute_child|spawnv_passfds|_launch)$'
    cause: thread-limit

  no-pinned-memory:
    match: '(^|Error: )(UVA is not available|.*requires (UVA|pin(ned)? memory))'
    stages: starting
    cause: unsupported-platform
    ladder: [wsl-pinned-memory]
    advice: vLLM needs pinned memory. Under WSL 2 that takes kernel 4.19.121 or later.

  other-platform:
    match: 'Error: (Unsupported device type|UVA tensor views are not supported|.*model runner requires Triton)'
    cause: unsupported-platform
