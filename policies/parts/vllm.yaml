# What vLLM 0.4 to 0.36 looks like from outside.
version: 1
extends: []

# Start-up phases in their usual order, each with the lines that begin it.
phases:
  launch: 'vLLM API server version|^non-default args:|^args: Namespace'
  engine: '^Initializing an? (V[01] )?LLM engine'
  placement: '^Waiting for creating a placement group|\(autoscaler .*No available node types'
  workers: '^use_ray_spmd_worker|^Copying the following environment variables'
  distributed: '^world_size=([2-9]|\d\d+) rank=|^vLLM is using nccl==|NCCL INFO (Bootstrap|Channel|comm )|^NCCL version \d|in world size ([2-9]|\d\d+) is assigned'
  load: '^Starting to load model|^Loading model from scratch|^Using model weights format|^Loading \w+ checkpoint shards'
  profile: '^Model loading took|^Loading model weights took'
  compile: '^Dynamo bytecode transform time|torch_compile_cache.* for vLLM.s torch\.compile'
  kv-cache: '^Available KV cache memory|KV cache size: |^# GPU blocks: '
  warm-up: '^DeepGEMM warmup|^JIT kernel warmup starting|^Running FlashInfer autotune'
  graphs: '^Capturing (the model|cudagraphs|CUDA graph)'
  http: '^init engine \(profile|^Starting vLLM (API )?server'

logs:
  # Clients choose some of the text in these lines, so nothing in them is believed or kept.
  ignore:
    request: '^(Received|Added|Aborted|Finished|Generated) (\w+ )?(request|response)|^Request \S+ (details|JSON body):'
    request-end: '[\x27"], (sampling_)?params: \w+Params\('
    bad-request: '^Error with model '
    access: '^(\S+ )?- "[A-Z]+ .* HTTP/[\d.]+" \d+'
    body: '^response_body=|^Input prompt:|^Convert(ed)? (to OpenAI request|Cohere)|^LLMatcher error:'
    dump: '^Dumping scheduler output'
    # What is left of a dump after a carriage return in a request's id.
    dump-end: ',prompt_token_ids_len=\d|\}, total_num_scheduled_tokens=\d'
  # One of the lines above, from which an incident takes the requests of the step that failed.
  step_dump:
    scheduler: '^Dumping scheduler output for model execution: (?P<step>.*)'
  # The traceback below one of these may echo a client.
  request_error:
    http: '^Exception in ASGI application|(Exception|Error) caught\. Request id:'
    frontend: '^Error in (preprocessing|\w+ (\w+ )?stream generator|applying chat template|extracting tool|handling request)|^Error trying to handle streaming tool call|^An error occurred in `\w+` while applying'
    engine: '^Unexpected error pre-processing request|^Failed to (advance FSM|compile|validate) '
  # Nor is the traceback below one of these the server's failure.
  background_error:
    python: '^Exception ignored in'
    usage: '^Exception in thread .*_report_usage'
    optional: '^Failed to load plugin |^Error saving model info cache' # the start goes on
  # Any other line is cut here before it is kept.
  private:
    field: '\b(prompt|prompt_token_ids|messages|input_value|stop|bad_words)(=|: ?)[\x27"\[{]'
    request-id: '\b(for|in|of) request |\breq(uest)?_ids?='
    json: '[\x27"](prompt|messages|content|input)\\?[\x27"]: ?[\\\x27"\[{]'
  # The server quotes its own error here, so the quotes do not point to a client.
  relay:
    worker: 'Worker failed with error .(?P<text>.*)'
    repr: '^\w+Error\(.(?P<text>.*)'
  # Never an error, whatever they quote.
  harmless:
    library-log: '^\[?\d[\d :,.T-]+\]? (- )?([\w.]+ (- )?)?\[?(DEBUG|INFO|WARNING)\b|^(\[rank\d+\]:)?[VIW]\d{4} [\d:.]+ \d+ \S+\.py:\d+\]|LMCache (DEBUG|INFO|WARNING):'
    native-log: '^(\[rank\d+\]: ?)?\[[WI][\d ]|NCCL INFO '
    autotuning: 'select_algorithm\.py:\d+\]|Ignoring this choice'
    source-code: '^(\[rank\d+\]:)?[ |]*((raise|assert) |File ".*", line \d+)|^(-+>| +) *\d+ {2,}\S'
    people: '^\[(Bug|Usage|Installation|Misc|Performance|BUG)\]|^#+ +[A-Za-z[]\D|^[^:]*(\bI[ \x27]|\b([Mm]y|anyone) |\?$)'
  version:
    banner: '(█ +version|^vLLM (API )?server version) (?P<version>\d\S+)'
    engine: '^Initializing an? (V[01] )?LLM engine \(v(?P<version>\d[^)]+)\)'
  # Values in effect, for remedies to compute with. Each group is named after its flag.
  setting:
    batch: '^Chunked prefill is enabled with max_num_batched_tokens=(?P<max_num_batched_tokens>\d+)'
    # Not every version prints that line, but its largest compiled range ends at the same number.
    compiled-batch: '^Initializing an? .*compile_ranges_(endpoints|split_points).: \[(\d+, )*(?P<max_num_batched_tokens>\d+)\]'
    encoder: '^Encoder cache will be initialized with a budget of (?P<max_num_encoder_input_tokens>\d+) '
    context: '^Using max model len (?P<max_model_len>\d+)'
    tensor: '^Initializing an? .* tensor_parallel_size=(?P<tensor_parallel_size>\d+)'
    pipeline: '^Initializing an? .* pipeline_parallel_size=(?P<pipeline_parallel_size>\d+)'
    eager: '^Initializing an? .* enforce_eager=(?P<enforce_eager>True)'
    all-reduce: '^Initializing an? .* disable_custom_all_reduce=(?P<disable_custom_all_reduce>True)'
  # What a start finds in the cache of compiled graphs. A draft model's lines begin with its tag.
  cache_hit:
    graph: '^(\[\S+\] )?Directly load (AOT compilation|the compiled graph)'
  cache_miss:
    graph: '^(\[\S+\] )?(Cache the graph .* for later use|saved AOT compiled function to )'
  cache_unusable:
    graph: '^(\[\S+\] )?Compiling model again due to a load failure'
  cache_off:
    graph: '^(\[\S+\] )?vLLM.s torch\.compile cache is disabled'
  # The first of these tells whether Ray's workers inherit the server's variables.
  own_ray:
    started: '-- Started a local Ray instance'
  shared_ray:
    connecting: '-- Connecting to existing Ray cluster'
  rank:
    init: '^world_size=\d+ rank=(?P<rank>\d+)'
    assigned: '^rank (?P<rank>\d+) in world size \d+ is assigned'
    torch: '^\[rank(?P<rank>\d+)\]:'
    nccl: 'NCCL INFO .*comm 0x\w+ rank (?P<rank>\d+) n[rR]anks'
  address:
    banner: '^Starting vLLM (API )?server (\d+ )?on http://\S*:(?P<port>\d+)'
    uvicorn: '^Uvicorn running on http://\S*:(?P<port>\d+)'
  listening:
    uvicorn: '^Application startup complete'
    rust: 'OpenAI server is ready to accept requests'
  tokens:
    throughput: '^(Engine (?P<engine>\d+): )?Avg .*(throughput|tput): (0\.0*)?[1-9]'
  progress_bar:
    tqdm: '^(?P<name>[^|]*?) *(?P<position>\d+%( Completed)? ?\|([^|]*\|)? *[\d.]+\w*)/'
  work:
    jit: 'JIT compilation during inference|flashinfer\.jit: .*(Loading JIT ops|Autotuning process)'
    ray-placement: '^Waiting for creating a placement group'
  shm_warning:
    broadcast: '^No available (shared memory broadcast )?block found in \d+ second'
  hold:
    pause: '^setting pause state to PAUSED'
    sleep: '^It took [\d.]+ seconds to fall asleep'
  # An engine waits for what the id names, until a line of `release`.
  wait:
    orchestrator: '^\[FT\] Busy loop raised .*Waiting for recovery'
    rescaling: '^\[Elastic EP\] Committing prepared reconfiguration'
  release:
    resume: '^setting pause state to UNPAUSED'
    recovered: '^\[FT\] Engine \d+ status -> HEALTHY'
  rescaled:
    elastic: '^\[Elastic EP\] Scale (up|down) completed, new data parallel size: (?P<engines>\d+)$'
  raised:
    worker: '^(Ray)?WorkerProc (hit an exception|failed)|^Exception in worker \S+ while processing method'
    ray: '^Error executing method .*might cause deadlock'
  # The server, or its engine, is lost. These say nothing of why.
  failed:
    engine: '^EngineCore(Proc)? (failed to start|encountered a fatal error|hit an exception)|^Engine background task failed|engine core exited unexpectedly|(?i:got|received) fatal signal from worker|^Dumping input data|^Engine core proc(ess)? \S+ died unexpectedly'
    wrapper: '^(\w+\.)*\w*(Error|Exception): (Engine core initialization failed|Engine process failed to start|WorkerProc initialization failed|Executor failed|cancelled$|(Frontend|DP Coordinator) process failed|Process \S+ \(PID: \d+\) died)'
    repr: '^\w+Error\([\x27"]' # V0's engine prints its last error so
    frontend: '^Application startup failed|^AsyncLLM output_handler failed'
    dead: '^[ |]*(\w+\.)*(Async|MQ)?EngineDeadError\b|^(MQ|Async)LLMEngine (is already dead|has failed)|^engine (is already dead|has failed)'
    crash: '^(\[rank\d+\]: ?)?(Fatal Python error: |terminate called )|^!+ Segfault encountered|^\*\*\* SIG(SEGV|ABRT|BUS) received'
    shell: '(^|\d +)(Killed|Aborted|Segmentation fault|Bus error|Illegal instruction|killed|segmentation fault)( +\(core dumped\))?( +\S*(vllm|python).*)?$'
    manager: '^(\S+ )?exited with code [1-9]|Main process exited, code=(killed|dumped|exited, status=[1-9])'
  exception:
    python: '^(\[rank\d+\]:)?[ |]*(([A-Za-z_][\w.]*)?(Error|Exception)(\(\w+\))?|StopIteration)(: |:?$)'
    qualified: '^(\[rank\d+\]:)?[ |]*([a-z_]\w*\.)+[A-Z][a-z]\w*: '
    pydantic: '^ *(Value error|Assertion failed), '
  # A crash prints a stack below one of these, with the innermost frame first.
  crash_stack:
    python: '^(Current thread 0x\w+.*|Stack) \(most recent call first\):'
    tvm: '^!+ Segfault encountered'
  crash_frame:
    python: '^ *File ".*", line \d+ in \S'
    native: '^ *File "(<unknown>|[^"]*\.(c|cc|cpp|cuh?|h|hpp))", line \d+, in [A-Za-z]'

  # The rest is for saved logs.
  start:
    banner: '█ +version \d|^vLLM (API |gRPC )?server version|^Launching .*headless'
    arguments: '^non-default args:|^args: Namespace'
    usage: '^usage: (vllm|api_server\.py)'
    supervisor: '^\{"logger": "vllm-supervisor".*"event": "launch"' # in a log that `--log` follows
  engine_start:
    config: '^Initializing an? (V[01] )?LLM engine'
  arguments:
    recent: '^non-default args: \{(?P<pairs>.*)'
    old: '^args: Namespace\((?P<pairs>.*)'
  statistics:
    engine: '^(Engine (?P<engine>\d+): )?Avg prompt (throughput|tput): .*Running: (?P<running>\d+)(.*(Waiting|Pending): (?P<waiting>\d+))?(.*GPU KV cache usage: (?P<cache>[\d.]+))?'
  owed:
    # Older versions, whose idle workers warn as well, say "60 second".
    waiter: '^No available shared memory broadcast block found in \d+ seconds'
  response:
    uvicorn: '^(\S+ )?- "[A-Z]+ .* HTTP/[\d.]+" \d+'
  success:
    uvicorn: '^(\S+ )?- "POST .* HTTP/[\d.]+" 2\d\d'
  refusal:
    uvicorn: '^(\S+ )?- "POST .* HTTP/[\d.]+" 4\d\d'
  server_error:
    uvicorn: '^(\S+ )?- "(POST .*|GET /(health|v1/models)) HTTP/[\d.]+" 500'
  shutdown:
    signal: '^\[shutdown\].*(received signal|shutdown triggered)|^(DPSupervisor r|R)eceived (signal|shutdown signal|KeyboardInterrupt|SIG(TERM|INT))'
    http: '^Shutting down( FastAPI HTTP server\.)?$'
    keyboard: '^\^C|^(\[rank\d+\]: ?)?KeyboardInterrupt(: .*terminated)?$'
    manager: '^Stopping (\S+\.service|.*(?i:vllm))|^Gracefully stopping|\*\*\* (JOB|STEP) .* CANCELLED AT'
  # An orderly stop prints this too, sometimes before the request.
  ending:
    worker: '^Parent process exited, terminating worker'

frames:
  # Only code that compiles. Compiled code runs under other _dynamo and _inductor frames.
  work:
    torch.compile: 'torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile|cpp_builder|select_algorithm))\.py:'
    compile-cache: 'torch/(_inductor/(standalone_compile|codecache)|_dynamo/aot_compile)\.py:(load|deserialize)\w*$'
    triton: 'triton/(compiler/compiler\.py:compile|runtime/build\.py:)'
    autotuning: 'autotuner\.py:(_bench|_profile_single_kernel)$|triton_heuristics\.py:(autotune_to_one_config|precompile)$'
    flashinfer: 'flashinfer/jit/.*:(build|build_and_load|run_ninja|download_file)$'
    # CuTeDSL, TileLang and FlyDSL compile inside the worker, also while it serves.
    kernel-dsl: '/(cutlass|tilelang|flydsl)/.*:_?compile\w*$|/cutlass/base_dsl/compiler\.py:'
    cpp-extension: 'torch/utils/cpp_extension\.py:'
    deep-gemm: 'deep_gemm_warmup\.py:'
    sleep-or-wake: 'vllm/v1/worker/\w+\.py:(sleep|wake_up)$'
  # A wait for what the id names. Not a download itself: one that works shows in its writes.
  outside:
    file-lock: '/filelock/.*:acquire$'
    model-hub: 'huggingface_hub/utils/_http\.py:_?http_backoff\w*$'
    weight-store: ':runai_safetensors_weights_iterator$|runai_utils\.py:pull_files$|/(tensorizer|modelexpress)_loader\.py:'
    weight-cache: 'ipc_weight_cache_loader\.py:(_with_startup_wait|_request_state_once)$|preload/model_share\.py:load_model$'
    ray-cluster: 'ray_utils\.py:_wait_until_pg_ready$'
    trainer: 'vllm/v1/worker/\w+\.py:(init_weight_transfer_engine|update_weights|finish_weight_update|reload_weights)$'
    lora-adapter: 'vllm/lora/utils\.py:get_adapter_absolute_path$'
    profiler: 'vllm/profiler/wrapper\.py:_call_stop$'
    new-engines: 'core_client\.py:_wait_for_new_engine_ready$'
  collective:
    torch: 'torch/distributed/(distributed_c10d|rendezvous)\.py:'
    nccl: '/device_communicators/pynccl(_wrapper)?\.py:'
    data-parallel: 'vllm/v1/worker/(gpu/)?dp_utils\.py:' # on a GPU it waits as it reads the result
    deep-ep: '/deep_ep/buffer\.py:\w*(dispatch|combine)$'
    by-name: ':(\w+_)?(all_reduce|all_gatherv?|reduce_scatterv?|all_to_all|barrier|broadcast_tensor_dict)_?$'
  # NCCL calls return at once; on a GPU the wait shows where results are fetched.
  device_wait:
    synchronize: ':(synchronize|_sync_device)$'
    output: 'vllm/v1/(worker|sample)/.*:(_to_list|_bookkeeping_sync|parse_output|get_output)$'
    # A wait for a torch.Event leaves no frame of its own.
    event: 'vllm/v1/.*/(async_utils\.py:collect|(spec_decode/utils|adaptive_verification)\.py:wait)$|:(record_confidences|input_tensor_semaphore)$'
  idle:
    queue: ':dequeue$|shm_broadcast\.py:'
    engine: ':_process_input_queue$'
    ray-channel: 'shared_memory_channel\.py:read$'
  # Parts of a step that take no fixed time for each token. They explain nothing, as they also hang.
  lengthy:
    lora: 'vllm/lora/worker_manager\.py:'
    grammar: 'vllm/v1/structured_output/'
  # A thread with one of these runs the model in place of the main thread.
  stepping:
    ray-graph: 'compiled_dag_node\.py:do_exec_tasks$'
  # A thread in one of these has handed its work to others, as to the hub's pool of downloads.
  joining:
    threads: '/threading\.py:(wait|join|_wait_for_tstate_lock)$'

processes:
  # Matched against log prefixes and against what follows "::" in a process title.
  names:
    worker:
      match: '^(RayWorker[A-Za-z]*|Worker)(_DP(?P<dp>\d+))?(_PP(?P<pp>\d+))?(_PCP(?P<pcp>\d+))?(_TP(?P<tp>\d+))?(_DCP\d+)?(_EP\d+)?$'
      role: worker
    numbered-worker:
      match: '^VllmWorker( rank=|-| TP)(?P<rank>\d+)$'
      role: worker
    v0-worker:
      match: '^VllmWorkerProcess$'
      role: worker
      parent_is_rank_0: true
    engine:
      match: '^(DP(MoE)?)?EngineCore(Actor)?(_(DP)?(?P<dp>\d+))?$'
      role: engine
    frontend:
      match: '^(APIServer|ApiServer|RustFrontend|DPSupervisor)'
      role: frontend
    coordinator:
      match: '^DPCoordinator$'
      role: helper
  unnamed_child: 'from multiprocessing\.spawn import spawn_main'
  frontend_files: '^(serving\w*|api_server|chat_utils|protocol|harmony\w*|\w*(tool|reasoning)_parser|(request_)?logger)\.py:'
  dump_files: '(^|/)dump_input\.py:' # where a line of logs.step_dump must come from
  compilers:
    build-tool: '^(\S*/)?(?P<name>ninja|make|cmake)( |$)'
    cuda: '^(\S*/)?(?P<name>nvcc|cicc|ptxas|cudafe\+\+|fatbinary|nvlink|hipcc)( |$)'
    c: '^(\S*/)?(\w+-linux-gnu-)?(?P<name>cc|c\+\+|gcc|g\+\+|cc1|cc1plus|clang|clang\+\+|ld|lld)(-\d+)?( |$)'
    inductor: 'torch[./]_inductor[./](?P<name>compile_worker)'
  ray_worker: '^ray::'
  resource_tracker: 'from multiprocessing\.resource_tracker import main'
  # No tracker knows the last three kinds, and CPU builds leave theirs even at a clean stop.
  shm_files: '^(psm_|sem\.mp-|vllm_mm_|nccl-|vllm_(offload|ec)_.*\.mmap$|.*-cpushm_\d+$)'

metrics:
  # Not request_success_total: it counts aborts.
  tokens: ['vllm:generation_tokens_total', 'vllm:prompt_tokens_total']
  cache_usage: ['vllm:kv_cache_usage_perc', 'vllm:gpu_cache_usage_perc']
  requests: ['vllm:num_requests_running', 'vllm:num_requests_waiting']
  running: ['vllm:num_requests_running']
  waiting_by_reason: ['vllm:num_requests_waiting_by_reason']
  sleep_state: 'vllm:engine_sleep_state'
  cache_config: ['vllm:cache_config_info']
  finished: ['vllm:request_success_total']
  steps: ['vllm:iteration_tokens_total']
  # The first that has counted anything. Embedding models have only the last.
  latency:
    - 'vllm:inter_token_latency_seconds'
    - 'vllm:time_per_output_token_seconds'
    - 'vllm:request_inference_time_seconds'
  prefill: ['vllm:request_prefill_time_seconds_sum']
  prefill_tokens: ['vllm:request_prefill_kv_computed_tokens_sum']
  preemptions: ['vllm:num_preemptions_total']
  drafted: ['vllm:spec_decode_num_draft_tokens_total']
  accepted: ['vllm:spec_decode_num_accepted_tokens_total']
  replies: [http_requests_total]
  inference_routes: [
    /v1/completions, /v1/chat/completions, /v1/responses, /v1/messages, /cohere/v2/chat,
    /inference/v1/generate, /invocations, /v1/audio/transcriptions, /v1/audio/translations,
    /v1/embeddings, /v2/embed, /pooling, /classify, /score, /v1/score, /rerank, /v1/rerank, /v2/rerank,
  ]
  # After one of these the answers may differ for good reasons.
  weight_routes: [/collective_rpc, /start_weight_update, /update_weights, /finish_weight_update]

http:
  # Tried in order until the model accepts one.
  canaries:
    generate:
      path: /v1/completions
      body: '{"prompt": "ping", "max_tokens": 2, "ignore_eos": true, "temperature": 0}'
      answer: choices
    embed:
      path: /v1/embeddings
      body: '{"input": "ping"}'
      answer: data
    score:
      path: /v1/score
      body: '{"text_1": "ping", "text_2": "pong"}'
      answer: data
    pool:
      path: /pooling
      body: '{"input": "ping"}'
      answer: data
    # Without a tokenizer text is refused, and some servers refuse a temperature of 0.
    generate-from-ids:
      path: /v1/completions
      body: '{"prompt": [0], "max_tokens": 2, "ignore_eos": true}'
      answer: choices
    pool-from-ids:
      path: /pooling
      body: '{"input": [0]}'
      answer: data
    transcribe:
      path: /v1/audio/transcriptions
      body: '{"language": "en", "max_completion_tokens": 2}'
      audio: file
      answer: text
  # An ordinary request crashes these servers.
  no_canary:
    p2p-nccl: {flag: --kv-transfer-config, match: P2pNcclConnector}
  # Sent in place of the canary with the same path. Without a `cache_salt`, a prompt's first block
  # comes from the prefix cache and the rest is computed, so both are checked.
  checks:
    generate:
      path: /v1/completions
      body: '{"max_tokens": 4, "ignore_eos": true, "temperature": 0, "repetition_penalty": 1, "logprobs": 5}'
      prompts:
        letters:
          body: '{"prompt": "A B C D E F G A B C D E F G A B C"}'
          continues: D E F G A B C D
        numbers:
          body: '{"prompt": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"}'
          continues: 13, 14, 15, 16,
        work:
          body: '{"prompt": "all work and no play makes Jack a dull boy, all work and no play makes Jack a dull boy, all work and no"}'
          continues: play makes Jack a dull boy,
        months:
          body: '{"prompt": "May, June, July, August, September, October, May, June, July, August, September, October, May, June,"}'
          continues: July, August, September, October,
        fox:
          body: '{"prompt": "the quick brown fox jumps over the lazy dog, the quick brown fox jumps over the lazy dog, the quick brown"}'
          continues: fox jumps over the lazy dog,
        bird:
          body: '{"prompt": "A bird in the hand is worth two in the bush. A bird in the hand is worth two in the bush. A bird in the hand"}'
          continues: is worth two in the bush.
    embed:
      path: /v1/embeddings
      prompts:
        cat: {group: cats, body: '{"input": "The cat sleeps on the sofa."}'}
        tax: {group: taxes, body: '{"input": "Income tax is due in April."}'}
        rain: {group: weather, body: '{"input": "Heavy rain is expected tomorrow."}'}
        cat-again: {group: cats, body: '{"input": "A cat is sleeping on the sofa."}'}
        tax-again: {group: taxes, body: '{"input": "In April the income tax is due."}'}
        rain-again: {group: weather, body: '{"input": "Tomorrow we expect heavy rain."}'}
    score:
      path: /v1/score
      prompts:
        paris:
          group: relevant
          body: '{"text_1": "What is the capital of France?", "text_2": "Paris is the capital of France."}'
        bread:
          group: irrelevant
          body: '{"text_1": "What is the capital of France?", "text_2": "Knead the dough for ten minutes."}'
        week:
          group: relevant
          body: '{"text_1": "How many days are in a week?", "text_2": "There are seven days in a week."}'
        tyres:
          group: irrelevant
          body: '{"text_1": "How many days are in a week?", "text_2": "The car needs new tyres."}'
        water:
          group: relevant
          body: '{"text_1": "When does water boil?", "text_2": "Water boils at 100 degrees Celsius."}'
        violin:
          group: irrelevant
          body: '{"text_1": "When does water boil?", "text_2": "She plays the violin in an orchestra."}'
  # These servers' answers mean nothing.
  no_check:
    random-weights: {flag: --load-format, match: dummy}
  # vLLM cannot put NaN into JSON, and answers with this error.
  nan_errors:
    json: 'Out of range float values are not JSON compliant'
  hold_checks:
    /is_sleeping: is_sleeping
    /is_paused: is_paused
  # The settings of a request that an incident shows, unless they have the value given here.
  request_defaults:
    n: 1
    presence_penalty: 0
    frequency_penalty: 0
    repetition_penalty: 1
    temperature: 1
    top_p: 1
    top_k: [0, -1]
    min_p: 0
    min_tokens: 0
    watermarking: 'False'
    ignore_eos: 'False'
    include_stop_str_in_output: 'False'
    skip_special_tokens: 'True'
    spaces_between_special_tokens: 'True'
    max_tokens: None
    seed: None
    logprobs: None
    prompt_logprobs: None
    thinking_token_budget: None
    truncate_prompt_tokens: None
    stop: None
    stop_token_ids: None
    bad_words: None
    logit_bias: None
    structured_outputs: None
    guided_decoding: None
    extra_args: None
    mm_features: None
    mm_kwargs: None
    mm_inputs: None
    lora_request: None
    prompt_embeds_shape: None

command_line:
  aliases:
    -tp: {flag: --tensor-parallel-size}
    -pp: {flag: --pipeline-parallel-size}
    -pcp: {flag: --prefill-context-parallel-size}
    -dcp: {flag: --decode-context-parallel-size}
    -dp: {flag: --data-parallel-size}
    -dpn: {flag: --data-parallel-rank}
    -dpr: {flag: --data-parallel-start-rank}
    -dpl: {flag: --data-parallel-size-local}
    -dpa: {flag: --data-parallel-address}
    -dpp: {flag: --data-parallel-rpc-port}
    -dpb: {flag: --data-parallel-backend}
    -dph: {flag: --data-parallel-hybrid-lb}
    -dpe: {flag: --data-parallel-external-lb}
    -dpm: {flag: --data-parallel-multi-port-external-lb}
    -ep: {flag: --enable-expert-parallel}
    -asc: {flag: --api-server-count}
    -q: {flag: --quantization}
    -n: {flag: --nnodes}
    -r: {flag: --node-rank}
    -cc: {flag: --compilation-config}
    -ac: {flag: --attention-config}
    -sc: {flag: --speculative-config}
    -dc: {flag: --diffusion-config}
    -O:
      flag: --optimization-level
      formerly: {flag: --compilation-config, bare_key: level, before: 0.12}
    --device-memory-utilization: {flag: --gpu-memory-utilization}
  # vLLM accepts any unique prefix of a flag. These are flags themselves, not short for another.
  whole_names:
    - --async-scheduling
    - --chat-template
    - --config
    - --data-parallel-size
    - --disable-lora
    - --enable-lora
    - --grpc
    - --headless
    - --kv-cache-dtype
    - --kv-cache-metrics
    - --long-prefill-token-threshold
    - --model
    - --numa-bind
    - --quantization
    - --reasoning-parser
    - --tokenizer
    - --watermark
  negation_since: 0.10 # --no-FLAG exists
  config_false_since: 0.32 # `false` in a --config file means --no-FLAG
  # A change to one of these is a new launch, which starts without remedies.
  launch_variables: '^(VLLM|NCCL|CUDA|TORCH|PYTORCH|HIP|ROCR|GLOO|RAY|FLASHINFER|TRITON)_|^MAX_JOBS$'
  # vLLM copies these to the workers of a Ray cluster that was started separately.
  ray_copies: '^(VLLM|NCCL)_|^MAX_JOBS$'
  ray_copies_since: 0.32 # the oldest that was checked
  # The values of flags, variables and JSON keys with such names are never written by us.
  secret_names: '(?i:(^|[-_.])(token|pass|pwd?|pat|creds|credentials?|auth|authorization|cookies?|dsn|sig(nature)?|access_key_id|key_base|connection_string)|[a-z0-9][-_]key|_headers|(api|access|secret|private|license)[-_]?keys?|(api|auth|access)token|secrets?|pass(w(or)?ds?|phrase)|(ssh|require|db)pass|(master|basic)auth)([-_]?\d{1,2})?$|[a-z](Token|Key|Pass|Pwd|Auth|Credentials?)$'
