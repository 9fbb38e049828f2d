# Messages as their libraries print them, with invented numbers and paths; model-written and
# model-labelled. Each, read as start-up output, gives the cause it stands under. A block shows
# which of several messages wins. Those under `harmless` match no signature.

nccl-error:
  - 'RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)'
  - '[rank1]: torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:77, invalid usage (run with NCCL_DEBUG=WARN for details), NCCL version 2.27.3'
  - 'ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.'
  - 'cupy_backends.cuda.libs.nccl.NcclError: NCCL_ERROR_INVALID_USAGE: invalid usage'
  - 'RuntimeError: NCCL Error 3: internal error - please report this issue to the NCCL developers'
  - "node3:811:811 [2] transport/nvls.cc:254 NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 2 'out of memory'."
  - "node3:811:811 [2] transport/nvls.cc:158 NCCL WARN Cuda failure 1 'invalid argument'"
  - 'RuntimeError: CUDA error: peer access is not supported between these two devices'
  - "node3:811:902 [0] transport/p2p.cc:281 NCCL WARN Cuda failure 'peer mapping resources exhausted'"
  - 'node3:811:902 [0] transport/p2p.cc:235 NCCL WARN hipIpcGetMemHandle failed : invalid argument'
  - 'node3:811:811 [0] bootstrap.cc:48 NCCL WARN Bootstrap : no socket interface found'
  - 'node3:811:950 [1] transport/net_ib.cc:1696 NCCL WARN NET/IB : Got completion from peer 192.0.2.4<40112> with status=12 opcode=0 len=0 vendor err 129 (Recv)'
  - 'node3:811:950 [1] misc/ibvwrap.cc:212 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory'
  - 'RuntimeError: NCCL error: remote process exited or there was a network error'
  - 'ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.'
  - 'torch.distributed.DistBackendError: NCCL communicator was aborted on rank 3.'

custom-all-reduce-failure:
  - 'RuntimeError: failed to get pointer attr'
  - |
    File "/venv/vllm/distributed/device_communicators/custom_all_reduce.py", line 240, in register_graph_buffers
    RuntimeError: CUDA error: invalid argument
  - "Failed: Cuda error /workspace/csrc/custom_all_reduce.cuh:455 'an illegal memory access was encountered'"
  - "Failed: Cuda error /workspace/csrc/custom_all_reduce.cuh:310 'peer access is not supported between these two devices'"
  - "Failed: Cuda error /app/vllm/build/csrc/custom_all_reduce_hip.cuh:167 'invalid device pointer'"
  - 'RuntimeError: custom allreduce only supports num gpus in (2,4,6,8). Actual num gpus = 3'
  - 'RuntimeError: buffer address 139871230001152 is not registered!'
  - 'RuntimeError: Rank data buffer is overflowed by 12'

nccl-timeout:
  - '[rank2]:[E311 09:14:02.771020311 ProcessGroupNCCL.cpp:632] [Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=41, OpType=_ALLGATHER_BASE, NumelIn=4096, NumelOut=16384, Timeout(ms)=600000) ran for 600031 milliseconds before timing out.'
  - '[rank0]:[E311 09:14:03.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank 0] Received a dump signal due to a collective timeout from rank 2 and we will try our best to dump the debug info.'
  - "[rank1]:[E311 09:22:03.1 ProcessGroupNCCL.cpp:1484] [PG ID 2 PG GUID 3 Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress in monitoring enqueued collectives."
  - '[rank1]:[E ProcessGroupNCCL.cpp:1316] [PG 2 Rank 1] Heartbeat monitor timed out! Process will be terminated after dumping debug info.'
  - 'torch.distributed.DistBackendError: NCCL timeout in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:212'
  - '[rank2]:[E311 09:14:04.2 ProcessGroupNCCL.cpp:694] [Rank 2] Some NCCL operations have failed or timed out. Due to the asynchronous nature of CUDA kernels, subsequent GPU operations might run on corrupted/incomplete data.'
  - 'RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete'
  - 'RuntimeError: [Rank 0]: Ranks 3 failed to pass monitoredBarrier in 300000 ms'
  - 'RuntimeError: DeepEP error: CPU recv timeout'
  - 'RuntimeError: Fault detected in EP all2all communication: one or more ranks timed out during dispatch/combine. Mask: [0, 1]'
  - |
    RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)
    [rank1]:[E311 09:14:02.7 ProcessGroupNCCL.cpp:632] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=BROADCAST)

rpc-timeout:
  - |
    File "/venv/vllm/distributed/device_communicators/shm_broadcast.py", line 420, in acquire_read
    TimeoutError
  - 'TimeoutError: RPC call to execute_dummy_batch timed out.'
  - 'ERROR 03-11 09:14:02 async_llm_engine.py:663] Engine iteration timed out. This should never happen!'
  - "ERROR 03-11 09:14:02 client.py:250] TimeoutError('No heartbeat received from MQLLMEngine')"
  - "TimeoutError: MQLLMEngine didn't reply within 10000ms"
  - 'ray.exceptions.RayChannelTimeoutError: System error: If the execution is expected to take a long time, increase RAY_CGRAPH_get_timeout which is currently 300 seconds.'

nccl-init-hang:
  - "torch.distributed.DistBackendError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: wait timeout after 600000ms, keys: /default_pg/0//cuda//0"
  - 'torch.distributed.DistBackendError: NCCL timeout when waiting for nonblocking call to become successful.'

gloo-connect-failed:
  - 'RuntimeError: Gloo connectFullMesh failed with [../third_party/gloo/gloo/transport/tcp/pair.cc:144] no error'
  - 'RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.h:311] timed out connecting: SO_ERROR: Connection refused, remote=[127.0.1.1]:20817'
  - 'RuntimeError: [enforce fail at /pytorch/third_party/gloo/gloo/transport/tcp/device.cc:285] ss1.ss_family == ss2.ss_family. 2 vs 10'
  - 'RuntimeError: [enforce fail at /pytorch/third_party/gloo/gloo/transport/tcp/device.cc:84] ifa != nullptr. Unable to find address for: eth7'
  - 'torch.distributed.DistNetworkError: The client socket has timed out after 600000ms while trying to connect to (192.0.2.4, 29501).'
  - 'RuntimeError: The client socket has failed to connect to any network address of (node1, 29501).'
  - 'torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 4/8 clients joined.'
  - 'RuntimeError: Timed out initializing process group in store based barrier on rank: 1, for key: store_based_barrier_key:1'
  - 'torch.distributed.DistStoreError: wait timeout after 300000ms, keys: /broadcast_from/0/0'
  - "RuntimeError: Every node should have a unique IP address. Got 2 nodes with node ids ['a1', 'b2'] and 3 unique IP addresses"
  - "zmq.error.ZMQError: Cannot assign requested address (addr='tcp://192.0.2.9:41007')"

ray-placement-stuck:
  - "ValueError: Cannot provide a placement group of placement_group_specs=[{'GPU': 1.0}, {'GPU': 1.0}] within 1800 seconds. See `ray status` to make sure the cluster has enough resources."
  - 'ValueError: The number of required GPUs exceeds the total number of available GPUs in the placement group.'
  - 'ValueError: Not enough resources to allocate 4 placement groups, only created 2 placement groups.'
  - 'AssertionError: Created 1 DP placement groups, expected 2'
  - 'ValueError: Ray does not allocate any GPUs on the driver node. Consider adjusting the Ray placement group or running the driver on a GPU node.'
  - 'RuntimeError: driver node id 7be1 is not included in a placement group PlacementGroupID(44ac).'
  - 'ConnectionError: Could not find any running Ray instance. Please specify the one to connect to by setting `--address` flag or `RAY_ADDRESS` environment variable.'
  - 'AssertionError: The DP master node (ip: 192.0.2.4) is missing or dead'

worker-died:
  - 'Exception: WorkerProc initialization failed due to an exception in a background process.'
  - 'Worker VllmWorkerProcess pid 77 died, exit code: -15'
  - 'Worker VllmWorkerProcess pid 77 died, exit code: -9'
  - 'ERROR 03-11 09:14:02 [multiproc_executor.py:312] Worker proc VllmWorker-5 died unexpectedly (exit code: -9), shutting down executor.'
  - 'ERROR 03-11 09:14:02 [ray_executor_v2.py:480] RayWorkerProc rank=[6] died unexpectedly, shutting down executor.'
  - 'ERROR 03-11 09:14:02 multiproc_worker_utils.py:123] Worker VllmWorkerProcess pid 5120 died, exit code: -15'
  - 'ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.'
  - 'The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR Worker exit detail: Worker unexpectedly exits with a connection error code 2. End of file. There are some potential root causes. (1) The process is killed by SIGKILL by OOM killer due to high memory usage.'
  - '(raylet) A worker died or was killed while executing a task by an unexpected system error.'
  - 'RuntimeError: At least one Worker is dead. Dead Workers: [Actor(RayWorkerVllm, 9d01)].'
  - 'RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.4]:31337'
  - 'RuntimeError: Connection closed by peer [192.0.2.4]:31337'
  - 'torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed. Did the remote server shutdown or crash?'
  - 'ChildProcessError: worker died'
  - |
    RuntimeError: NCCL error: remote process exited or there was a network error
    ERROR 03-11 09:14:02 [multiproc_executor.py:312] Worker proc VllmWorker-1 died unexpectedly, shutting down executor.

engine-died:
  - "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {'EngineCore': -9}"
  - 'ERROR 03-11 09:14:02 [core_client.py:564] Engine core proc EngineCore_DP1 died unexpectedly, shutting down client.'
  - "ERROR 03-11 09:14:02 client.py:282] RuntimeError('Engine process (pid 5120) died.')"
  - 'RuntimeError: Process EngineCore_DP1 (PID: 5120) died with exit code 1'

shm-too-small:
  - 'RuntimeError: Insufficient space in /dev/shm for the message queue: 160 MiB required, 61 MiB free. Increase /dev/shm (e.g. --shm-size or --ipc=host).'
  - "OSError: [Errno 28] No space left on device: '/psm_4f1c09ab'"
  - 'RuntimeError: unable to write to file </torch_811_3021_0>: No space left on device (28)'
  - 'ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).'
  - 'node3:811:902 [1] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-Qk27Lm to 4194660 bytes'
  - 'node3:811:902 [1] include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device'
  - |
    torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled system error (run with NCCL_DEBUG=INFO for details), NCCL version 2.20.5
    ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
    Last error:
    Error while creating shared memory segment /dev/shm/nccl-Qk27Lm (size 5767520), error: No space left on device (28)
  - 'Fatal Python error: Bus error'
  - '/start.sh: line 4:    17 Bus error               (core dumped) vllm serve acme/model'
  - '[node3:811  :0:811] Caught signal 7 (Bus error: nonexistent physical address)'
  - '*** SIGBUS received at time=1773220442 on cpu 9 ***'

gpu-oom:
  - |
    File "/venv/vllm/model_executor/layers/linear.py", line 120, in create_weights
    torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB
  - 'torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 448.00 MiB. GPU 0 has a total capacity of 23.64 GiB of which 101.69 MiB is free.'
  - "RuntimeError: Worker failed with error 'HIP out of memory. Tried to allocate 896.00 MiB.', please check the stack trace above for the root cause"
  - 'torch.AcceleratorError: CUDA error: out of memory'
  - 'CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:62'
  - "Failed: Cuda error /workspace/csrc/custom_all_reduce.cuh:170 'out of memory'"
  - 'RuntimeError: Triton Error [CUDA]: out of memory'
  - 'RuntimeError: hipErrorOutOfMemory'
  - ':0:rocdevice.cpp :2992: 1234 us: Callback: Queue 0x7f10 Aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES: The runtime failed to allocate the necessary resources. Code: 0x1008 Available Free mem : 0 MB'
  - |
    ncclUnhandledCudaError: Call to CUDA function failed.
    Last error:
    Failed to CUDA calloc 10485760 bytes
  - |
    RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)
    node3:811:811 [0] enqueue.cc:1451 NCCL WARN Cuda failure 2 'out of memory'
  - 'RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`'
  - 'RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`'
  - 'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1016, please report a bug to PyTorch.'
  - 'RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 dummy requests. Please try lowering `max_num_seqs` or `gpu_memory_utilization` when initializing the engine.'
  - 'ERROR 03-11 09:14:02 [gpu_model_runner.py:4100] Failed to load model - not enough GPU memory. Try lowering --gpu-memory-utilization to free memory for weights, increasing --tensor-parallel-size, or using --quantization.'
  - "RuntimeError: Unable to load model, a likely reason is the model is too large for the current device's HBM memory."
  - |
    RuntimeError: CUDA error: operation failed due to a previous error during capture
    torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB.
  - |
    RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:525] Read error [192.0.2.4]:4410: Connection reset by peer
    [rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.25 GiB.

kv-cache-too-small:
  - |
    assert num_cache_lines >= batch
    AssertionError
  - "ValueError: To serve at least one request with the models's max seq len (131072), (16.00 GiB KV cache is needed, which is larger than the available KV cache memory (5.31 GiB). Based on the available memory, the estimated maximum model length is 43472. Try increasing `gpu_memory_utilization` or decreasing `max_model_len` when initializing the engine."
  - "ValueError: To serve at least one request with the model's max seq len (65536), (8.0 GiB KV cache is needed"
  - "ValueError: The model's max seq len (32768) is larger than the maximum number of tokens that can be stored in KV cache (11520). Try increasing `gpu_memory_utilization` or decreasing `max_model_len` when initializing the engine."
  - 'ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization` when initializing the engine.'
  - 'ValueError: Cannot auto-fit max_model_len: not enough GPU memory available to serve even a single token.'
  - 'ValueError: The worker already uses 3.1 GiB (model weights and runtime), more than the 2.4 GiB of CPU memory reserved for it on node 0, leaving none for the KV cache.'
  - 'ValueError: Externally held weights on device cuda:0 (70.2/79.2 GiB) exceed the desired GPU memory utilization (0.8, 63.4 GiB).'
  - 'ValueError: frontend multimodal GPU decoding reserves 6.0 GiB (4.0 GiB raw-frame budget, 2.0 GiB decoder cache budget), but only 3.5 GiB is available for the KV cache. Reduce mm_ipc_gpu_memory_gb or hw_decoders'
  - 'ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (317). Each decode sequence requires one Mamba cache block, so CUDA graph capture cannot proceed. Please lower max_num_seqs to at most 317 or increase gpu_memory_utilization.'

gpu-memory-busy:
  - 'ValueError: Available memory on node 0 (3.1/15.5 GiB) on startup is less than desired CPU memory utilization (0.9, 14 GiB).'
  - 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 96.00 MiB. GPU 0 has a total capacity of 79.11 GiB of which 60.00 MiB is free. Process 7 has 78.20 GiB memory in use. Of the allocated memory 310.00 MiB is allocated by PyTorch'
  - 'ValueError: Free memory on device cuda:1 (11.42/44.39 GiB) on startup is less than desired GPU memory utilization (0.92, 40.84 GiB).'
  - 'ValueError: Available memory on node 0 (9.1/31.2 GiB) on startup is less than desired CPU memory utilization (0.92, 28.7 GiB).'
  - 'ValueError: Available memory on node 0 (3.2/31.2 GiB) on kv cache allocation is less than requested memory for kv (8.0 GiB).'
  - 'AssertionError: Error in memory profiling. Initial free memory 20.5 GiB, current free memory 31.0 GiB.'
  - 'RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable'
  - 'RuntimeError: CUDA error: exclusive-thread device already in use by a different thread'

host-oom:
  - |
    NVRM: nvAssertOkFailedNoLog: Assertion failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051) returned from status @ kernel_graphics.c:9
    RuntimeError: Engine core initialization failed. See root cause above.
  - '[81234.112233] Memory cgroup out of memory: Killed process 5120 (VLLM::Worker_TP) total-vm:91234560kB, anon-rss:30123456kB'
  - '[81234.101010] python3 invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=937'
  - '      Reason:       OOMKilled'
  - '"OOMKilled": true,'
  - "vllm.service: Failed with result 'oom-kill'."
  - 'slurmstepd: error: Detected 1 oom_kill event in StepId=4410.batch. Some of the step tasks have been OOM Killed.'
  - 'ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.'
  - "RuntimeError: [enforce fail at alloc_cpu.cpp:124] err == 0. DefaultCPUAllocator: can't allocate memory: you tried to allocate 8589934592 bytes. Error code 12 (Cannot allocate memory)"
  - 'OSError: [Errno 12] Cannot allocate memory'
  - 'RuntimeError: unable to mmap 4976698672 bytes from file </models/m/model-00001-of-00004.safetensors>: Cannot allocate memory (12)'
  - "terminate called after throwing an instance of 'std::bad_alloc'"
  - 'MemoryError'
  - "RuntimeError: Cannot populate 64.0 GiB of huge pages: [Errno 14] Bad address. The container's memory or hugetlb limit is too small."
  - 'Killed'
  - '/start.sh: line 4:    17 Killed                  vllm serve acme/model'
  - |
    ERROR 03-11 09:14:02 [multiproc_executor.py:312] Worker proc VllmWorker-1 died unexpectedly (exit code: -9), shutting down executor.
    [81234.112233] Out of memory: Killed process 5120 (VLLM::Worker_TP) total-vm:91234560kB

storage-failure:
  - "OSError: [Errno 116] Stale file handle: '/models/m/model.py'"

network-unreachable:
  - 'socket.gaierror: [Errno -3] Temporary failure in name resolution'
  - 'botocore.exceptions.EndpointConnectionError: Could not connect to the endpoint URL: "https://s3.example/m"'

disk-full:
  - "OSError: [Errno 28] No space left on device: '/data/hub/tmpq1w2e3'"
  - 'OSError: [Errno 122] Disk quota exceeded'
  - 'ray.exceptions.OutOfDiskError: Local disk is full'
  - 'Message: The node was low on resource: ephemeral-storage.'
  - 'RuntimeError: Data processing error: CAS service error : IO Error: No space left on device (os error 28)'
  - |
    RuntimeError: Ninja build failed. Ninja output:
    fatal error: error writing to /tmp/ccq1w2e3.s: No space left on device
    ninja: build stopped: subcommand failed.

jit-build-killed:
  - "subprocess.CalledProcessError: Command '['ninja', '-v', '-C', '/var/cache/flashinfer/cached_ops/fused_moe_90']' returned non-zero exit status 137."
  - "subprocess.CalledProcessError: Command '['ninja', '-v', '-C', '/var/cache/flashinfer/cached_ops/sampling']' died with <Signals.SIGKILL: 9>."
  - 'FAILED: [code=137] fused_moe_90/moe_gemm.cuda.o'
  - "nvcc error   : 'cicc' died due to signal 9 (Kill signal)"
  - 'c++: fatal error: Killed signal terminated program cc1plus'
  - '/bin/sh: line 1:  6021 Killed                  /usr/local/cuda/bin/nvcc -c moe_gemm.cu'
  - |
    [81234.101010] cicc invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0
    [81234.112233] Out of memory: Killed process 6021 (cicc) total-vm:9123456kB
  - 'triton.runtime.errors.PTXASError: PTXAS error: `ptxas` failed with error code -9'
  - 'clang++: error: unable to execute command: Killed'
  - 'virtual memory exhausted: Cannot allocate memory'
  - |
    subprocess.CalledProcessError: Command '['ninja', '-v', '-C', '/var/cache/flashinfer/cached_ops/fused_moe_90']' returned non-zero exit status 1.
    RuntimeError: Ninja build failed. Ninja output:
    FAILED: fused_moe_90/moe_gemm.cuda.o
    Killed
    ninja: build stopped: subcommand failed.

jit-build-failed:
  - "subprocess.CalledProcessError: Command '['ninja', '-v', '-C', '/var/cache/flashinfer/cached_ops/sampling', '-f', 'build.ninja']' returned non-zero exit status 2."
  - |
    RuntimeError: Ninja build failed. Ninja output:
    FAILED: [code=1] sampling/renorm.cuda.o
    renorm.cu(31): error: identifier "foo" is undefined
    ninja: build stopped: subcommand failed.
  - "RuntimeError: Error building extension 'sampling'"
  - 'RuntimeError: [aiter] build [module_fmha] under /app/aiter/jit/build/module_fmha/build failed !!!!!!'
  - "torch._inductor.exc.InductorError: CalledProcessError: Command '['/usr/bin/gcc', '/tmp/tmpq1/cuda_utils.c', '-O3', '-shared', '-lcuda']' returned non-zero exit status 1."
  - 'torch._inductor.exc.InductorError: CppCompileError: C++ compile error'
  - "nvcc fatal   : Unknown option '-generate-dependencies-with-compile'"
  - 'NVCC compilation failed: kernel.cu(9): error: expected a ";"'
  - 'RuntimeError: Blackwell BF16 rank-major nvcc build failed:'
  - 'RuntimeError: nvrtc: error: failed to open libnvrtc-builtins.so.13.0.'
  - 'triton.compiler.errors.CompilationError: at 41:11:'
  - 'RuntimeError: PassManager::run failed'
  - 'triton.runtime.errors.PTXASError: PTXAS error: Internal Triton PTX codegen error'
  - "ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'"
  - "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist"
  - '/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found'
  - "FileNotFoundError: [Errno 2] No such file or directory: '/opt/rocm/bin/hipcc'"
  - 'RuntimeError: Cannot find ptxas'
  - 'OSError: CUDA_HOME environment variable is not set. Please set it to your CUDA install root.'
  - 'sampling.cuh:20:10: fatal error: curand.h: No such file or directory'
  - 'RuntimeError: NVCC version must be at least 12.9'
  - 'RuntimeError: Assertion error (csrc/jit/compiler.hpp:147): std::filesystem::exists(nvcc_path)'
  - "nvcc fatal   : Unsupported gpu architecture 'compute_120a'"
  - "ptxas /tmp/tmpq1.ptx, line 5; fatal   : Unsupported .version 8.7; current version is '8.4'"
  - 'RuntimeError: Failed to find C compiler. Please specify via CC environment variable.'
  - "torch._inductor.exc.InductorError: InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx: (None, 'g++')"
  - '/tmp/tmpq1/main.c:5:10: fatal error: Python.h: No such file or directory'
  - "gcc: fatal error: cannot execute 'cc1plus': execvp: No such file or directory"
  - 'RuntimeError: Ninja is required to load C++ extensions (pip install ninja to get it)'
  - "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'"
  - '/usr/bin/ld: cannot find -lcuda: No such file or directory'
  - 'AssertionError: libcuda.so cannot found!'

compile-cache-corrupt:
  - 'RuntimeError: vLLM failed to compile the model. The most likely reason for this is that a previous compilation failed, leading to a corrupted compilation artifact.'
  - |
    File "/venv/triton/runtime/cache.py", line 88, in get_group
    json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)
  - |
    File "/venv/torch/_inductor/codecache.py", line 1400, in load
    FileNotFoundError: [Errno 2] No such file or directory: '/scratch/ab/cab12.cubin'
  - |
    File "/venv/triton/compiler/compiler.py", line 340, in __init__
    OSError: [Errno 116] Stale file handle
  - "FileNotFoundError: [Errno 2] No such file or directory: '/var/cache/vllm/torch_compile_cache/1f2e3d/rank_1_0/triton_cache/QX7/triton_poi_fused_0.cubin'"
  - 'ImportError: /home/llm/.triton/cache/QX7/cuda_utils.so: file too short'
  - 'RuntimeError: /var/cache/vllm/torch_compile_cache/1f2e3d/rank_0_0/artifact is corrupted'
  - "RuntimeError: Bytes object is corrupted, checksum does not match. Expected: b'1a', Got: b'2b'"
  - 'torch._inductor.exc.InductorError: JSONDecodeError: Extra data: line 1 column 181 (char 180)'
  - |
    torch._dynamo.exc.BackendCompilerFailed: backend='<vllm.compilation.backends.VllmBackend object at 0x7f10>' raised:
    JSONDecodeError: Expecting value: line 1 column 1 (char 0)
  - 'RuntimeError: Compile cache file corrupted.'
  - 'Corrupted JIT cache directory (missing kernel.cu or kernel.cubin): /var/cache/deep_gemm/cache/kernel.fp8_gemm.1f2e'
  - 'RuntimeError: Failed to load dynamic shared library /var/cache/flashinfer/cached_ops/norm/norm.so: file too short'
  - '_pickle.UnpicklingError: pickle data was truncated'
  - 'EOFError: Ran out of input'

cuda-launch-failure:
  - 'RuntimeError: Triton Error [CUDA]: unspecified launch failure'
  - 'RuntimeError: CUDA error: an illegal instruction was encountered'
  - 'RuntimeError: CUDA error: the launch timed out and was terminated'
  - 'RuntimeError: CUDA error: too many resources requested for launch'
  - 'RuntimeError: HIP error: invalid configuration argument'
  - 'RuntimeError: hipErrorLaunchFailure'
  - 'RuntimeError: CUDA driver error (csrc/jit/handle.hpp:84): 719 (CUDA_ERROR_LAUNCH_FAILED)'
  - 'HW Exception by GPU node-4 (Agent handle: 0x55d0) reason :GPU Hang'
  - 'Trying to use tma without CUTE_ARCH_TMA_SM90_ENABLED.'
  - 'ERROR : Arch conditional MMA instruction used without targeting appropriate compute capability. Aborting.'
  - 'RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx( handle, opa, opb, m, n, k)`'
  - 'RuntimeError: CUDA error: unknown error'
  - 'RuntimeError: Triton Error [CUDA]: invalid argument'
  - 'NVRM: Xid (PCI:0000:3b:00): 43, pid=5120, name=python3, Ch 00000008'

cuda-illegal-access:
  - '[rank1]:[E311 09:14:02.7 ProcessGroupNCCL.cpp:1896] [PG ID 2 PG GUID 3 Rank 1] Process group watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered'
  - '  what():  CUDA error: misaligned address'
  - 'RuntimeError: CUDA error: operation not supported on global/shared address space'
  - 'RuntimeError: CUDA driver error (csrc/jit/handle.hpp:84): 700 (CUDA_ERROR_ILLEGAL_ADDRESS)'
  - 'Memory access fault by GPU node-2 (Agent handle: 0x55d0) on address 0x7f1000. Reason: Unknown.'
  - ':0:rocdevice.cpp :2992: 1234 us: Callback: Queue 0x7f10 aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: The agent attempted to access memory beyond the largest legal address. code: 0x29'
  - 'torch.AcceleratorError: CUDA error: device-side assert triggered'
  - '/pytorch/aten/src/ATen/native/cuda/Indexing.cu:1553: indexSelectLargeIndex: block: [84,0,0], thread: [32,0,0] Assertion `srcIndex < srcSelectDimSize` failed.'
  - 'NVRM: Xid (PCI:0000:3b:00): 31, pid=5120, name=python3, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS faulted @ 0x7f10_00000000.'
  - |
    RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx( handle, opa, opb, m, n, k)`
      what():  CUDA error: an illegal memory access was encountered
  - |
    ncclUnhandledCudaError: Call to CUDA function failed.
    Last error:
    Cuda failure 700 'an illegal memory access was encountered'

cudagraph-failure:
  - 'RuntimeError: HIP error: operation not permitted when stream is capturing'
  - 'RuntimeError: CUDA error: capturing stream has unjoined work'
  - 'RuntimeError: CUDA error: dependency created on uncaptured work in another stream'
  - 'RuntimeError: CUDA error: operation would make the legacy stream depend on a capturing blocking stream'
  - 'RuntimeError: CUDA error: operation would result in a merge of separate capture sequences'
  - 'RuntimeError: Capture must end on the same stream it began on.'
  - 'RuntimeError: hipErrorStreamCaptureUnsupported'
  - 'RuntimeError: Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned.'
  - 'RuntimeError: CUDA graphs must be captured on a non-default stream.'
  - 'RuntimeError: CUDA graph capturing detected at an inappropriate time. This operation is currently disabled.'
  - 'AssertionError: MLA only supports decode-only full CUDAGraph capture. Make sure all cudagraph capture sizes <= max_num_seq.'
  - 'ValueError: CUDAGraphMode.FULL is not supported with FlexAttentionMetadataBuilder backend (support: AttentionCGSupport.NEVER)'
  - 'AssertionError: Input addresses for cudagraphs are different during replay. Expected [1024], got [2048]'
  - 'RuntimeError: Called CUDAGraph::replay without a preceding successful capture.'
  - 'RuntimeError: Error: accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run.'
  - |
    torch.AcceleratorError: CUDA error: operation failed due to a previous error during capture
    Search for `cudaErrorStreamCaptureInvalidated' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html for more information.
  - 'RuntimeError: captures_underway.empty() INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":3085'

tp-shape-mismatch:
  - |
    assert self.total_num_kv_heads % tp_size == 0
    AssertionError
  - 'ValueError: Total number of attention heads (28) must be divisible by tensor parallel size (8).'
  - 'AssertionError: 3420 is not divisible by 8'
  - 'AssertionError: num_key_value_heads must be divisible by TP size'
  - 'AssertionError: Tensor parallel world size must divide num heads.'
  - 'ValueError: Tensor parallel size 16 is greater than the number of experts 8.'
  - 'ValueError: The input size is not aligned with the quantized weight shape. This can be caused by too large tensor parallel size.'
  - 'RuntimeError: Invalid thread config: thread_m_blocks = 1, thread_k = -1, thread_n = -1, num_threads = -1 for MKN = [2048, 352, 4096]'
  - "RuntimeError: Worker failed with error 'size_n = 1376 is not divisible by tile_n_size = 64', please check the stack trace above for the root cause"
  - 'ValueError: Weight output_size_per_partition = 2736 is not divisible by  min_thread_n = 64. Consider reducing tensor_parallel_size or running with --quantization gptq.'
  - "ValueError: The output_size of gate's and up's weight = 192 is not divisible by weight quantization block_n = 128."
  - 'ValueError: MXFP4 requires input_size_per_partition (360) to be divisible by 32.'

cuda-device-mismatch:
  - 'ValueError: World size (2) is larger than the number of available GPUs (0) in this node.'
  - 'RuntimeError: No HIP GPUs are available'
  - 'RuntimeError: CUDA error: no CUDA-capable device is detected'
  - 'RuntimeError: Failed to infer device type, please set the environment variable `VLLM_LOGGING_LEVEL=DEBUG` to turn on verbose logging to help debug the issue.'
  - "ValueError: Current node has no GPU available. current_node_resource={'CPU': 16.0}."
  - 'RuntimeError: 0 active drivers ([]). There should only be one.'
  - 'docker: Error response from daemon: could not select device driver "" with capabilities: [[gpu]].'
  - |
    pydantic_core._pydantic_core.ValidationError: 1 validation error for ParallelConfig
      Value error, World size (4) is larger than the number of available GPUs (2) in this node.
  - 'AssertionError: local_world_size (4) must be less than or equal to the number of visible devices (2).'
  - 'ValueError: Local TP/PP/PCP replica size (4) exceeds the number of visible XPU devices (2).'
  - 'RuntimeError: please set tensor_parallel_size (4) to less than max local gpu count (2)'
  - 'AssertionError: DP adjusted local rank 2 is out of bounds.'
  - 'torch.AcceleratorError: CUDA error: invalid device ordinal'
  - 'AssertionError: Invalid device id'
  - |
    ncclInvalidUsage: This usually reflects invalid usage of NCCL library.
    Last error:
    Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 3b000
  - 'RuntimeError: CUDA_VISIBLE_DEVICES is set to empty string, which means GPU support is disabled.'
  - 'nvidia-container-cli: device error: 4: unknown device: unknown.'
  - 'RuntimeError: device >= 0 && device < num_gpus INTERNAL ASSERT FAILED at "/pytorch/aten/src/ATen/cuda/CUDAContext.cpp":52, please report a bug to PyTorch. device=3, num_gpus=2'
  - "RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the 'spawn' start method"
  - 'RuntimeError: CUDA error: initialization error'

cuda-driver-mismatch:
  - 'RuntimeError: The NVIDIA driver on your system is too old (found version 12020).'
  - 'RuntimeError: CUDA error: CUDA driver version is insufficient for CUDA runtime version'
  - 'torch.AcceleratorError: CUDA error: the provided PTX was compiled with an unsupported toolchain.'
  - 'RuntimeError: CUDA error: API call is not supported in the installed CUDA driver'
  - 'nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.9, please update your driver to a newer version, or use an earlier cuda container: unknown.'
  - 'RuntimeError: Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling NumCudaDevices() that might have already set an error? Error 803: system has unsupported display driver / cuda driver combination'
  - |
    /venv/torch/cuda/__init__.py:182: UserWarning: CUDA initialization: Unexpected error from cudaGetDeviceCount(). Error 804: forward compatibility was attempted on non supported HW
    RuntimeError: No CUDA GPUs are available
  - 'Failed to initialize NVML: Driver/library version mismatch'
  - 'NVRM: API mismatch: the client has the version 580.95.05, but this kernel module has the version 580.65.06.'
  - "node3:811:811 [0] init.cc:410 NCCL WARN Cuda failure 'CUDA driver is a stub library'"
  - 'RuntimeError: Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed a driver'
  - 'ImportError: libcuda.so.1: cannot open shared object file: No such file or directory'
  - "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
  - 'ImportError: libcudart.so.12: cannot open shared object file: No such file or directory'
  - 'ImportError: /venv/nvidia/cusparse/lib/libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4, version libnvJitLink.so.12'
  - 'AssertionError: Torch not compiled with CUDA enabled'
  - 'RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized'
  - 'RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment, e.g. changing env variable CUDA_VISIBLE_DEVICES after program start.'
  - 'RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.'
  - 'Failed to initialize NVML: Unknown Error'

unsupported-gpu:
  - |
    EngineCore failed to start.
    triton.compiler.errors.CompilationError: at 3:0:
    ValueError("type fp8e4nv not supported in this architecture.")
  - 'RuntimeError: CUDA error: no kernel image is available for execution on the device'
  - 'RuntimeError: HIP error: invalid device function'
  - '"hipErrorNoBinaryForGpu: Unable to find code object for all current devices!"'
  - 'rocBLAS error: Cannot read /opt/rocm/lib/rocblas/library/TensileLibrary.dat: Illegal seek for GPU arch : gfx1103'
  - 'NotImplementedError: No compiled cutlass_scaled_mm for a compute capability less than CUDA device capability: 120'
  - 'RuntimeError: No supported CUDA architectures found for major versions [10].'
  - 'RuntimeError: FlashAttention only supports Ampere GPUs or newer.'
  - 'RuntimeError: FlashInfer requires GPUs with sm75 or higher.'
  - 'torch._inductor.exc.GPUTooOldForTriton: Found Tesla P40 which is too old to be supported by the triton GPU compiler, which is used as the backend.'
  - 'AssertionError: Unsupported compute capability. Supported: 9.x, 10.x, 11.x'
  - "ValueError: Selected backend AttentionBackendEnum.FLASH_ATTN is not valid for this configuration. Reason: ['compute capability not supported']"
  - |
    triton.runtime.errors.PTXASError: PTXAS error: Internal Triton PTX codegen error
    ptxas /tmp/tmpq1.ptx, line 88; error   : Feature '.bf16' requires .target sm_80 or higher
  - 'ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0. Your Tesla T4 GPU has compute capability 7.5.'
  - '  Value error, The quantization method awq is not supported for the current GPU. Minimum capability: 75. Current capability: 70.'
  - "RuntimeError: ('Quantization scheme is not supported for ', 'the current GPU. Min capability: 80. ', 'Current capability: 75.')"
  - |
    triton.compiler.errors.CompilationError: at 1:0:
    ValueError("type fp8e4nv not supported in this architecture. The supported fp8 dtypes are ('fp8e4b15', 'fp8e5')")
  - 'ValueError: FP8 KV cache is not supported by the Triton attention backend on A100 (compute capability 8.0); native FP8 (fp8e4nv) requires SM89+.'
  - 'RuntimeError: torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9, or ROCm MI300+'
  - 'triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 81920, Hardware limit: 65536. Reducing block sizes or `num_stages` may help.'
  - "RuntimeError: Worker failed with error 'out of resource: shared memory, Required: 81920, Hardware limit: 65536.'"

torch-ipc-mismatch:
  - "RuntimeError: Worker failed with error 'received sharable handle from a future version of torch that this version does not know how to handle'"
  - 'RuntimeError: unexpected or illformed shareable handle type'

gpu-hardware-fault:
  - 'RuntimeError: CUDA error: uncorrectable ECC error encountered'
  - 'RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error'
  - 'RuntimeError: hipErrorECCNotCorrectable'
  - 'RuntimeError: CUDA driver error: 220 (CUDA_ERROR_NVLINK_UNCORRECTABLE)'
  - 'amdgpu 0000:3b:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block'
  - |
    RuntimeError: CUDA error: unspecified launch failure
    NVRM: Xid (PCI:0000:3b:00): 79, pid=5120, name=python3, GPU has fallen off the bus.
  - 'vllm.third_party.pynvml.NVMLError_GpuIsLost: GPU is lost'
  - 'Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error'
  - 'NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:2015)'
  - 'NVRM: Xid (PCI:0000:3b:00): 119, pid=5120, name=python3, Timeout after 6s of waiting for RPC response from GPU0 GSP!'
  - 'NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)'
  - 'nvidia-nvswitch2: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 30 LTSSM Fault Up'

port-in-use:
  - 'OSError: [Errno 98] Address already in use'
  - "ERROR:    [Errno 98] error while attempting to bind on address ('0.0.0.0', 8000): address already in use"
  - "zmq.error.ZMQError: Address already in use (addr='tcp://127.0.0.1:29550')"
  - 'Error: Address already in use (os error 98)'
  - 'docker: Error response from daemon: Bind for 0.0.0.0:8000 failed: port is already allocated.'
  - 'torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address. port: 41007, useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use'

model-access:
  - 'openai_harmony.HarmonyError: error downloading or loading vocab file: an underlying IO error occurred'
  - 'huggingface_hub.errors.GatedRepoError: 403 Client Error. (Request ID: Root=1-0a1b)'
  - 'OSError: You are trying to access a gated repo.'
  - 'huggingface_hub.errors.HfHubHTTPError: 403 Forbidden: Please enable access to public gated repositories in your fine-grained token settings to view this repository..'
  - "httpx.HTTPStatusError: Client error '401 Unauthorized' for url 'https://huggingface.co/acme/model/resolve/main/config.json'"
  - 'huggingface_hub.errors.RepositoryNotFoundError: 404 Client Error. (Request ID: Root=1-0a1b)'
  - "OSError: acme/modle is not a local folder and is not a valid model identifier listed on 'https://huggingface.co/models'"
  - 'OSError: v9 is not a valid git identifier (branch name, tag name or commit id) that exists for this model name.'
  - "  Value error, Invalid repository ID or local directory specified: '/models/m'."
  - "huggingface_hub.errors.HFValidationError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/models/m'. Use `repo_type` argument if needed."
  - "OSError: Incorrect path_or_model_id: '/models/m'. Please provide either the path to a local folder or the repo_id of a model on the Hub."
  - 'RuntimeError: Cannot find any model weights with `/models/m`'
  - 'ValueError: No supported config format found in /models/m'
  - 'OSError: /models/m does not appear to have a file named config.json.'
  - "OSError: Can't load tokenizer for '/models/m'. If you were trying to load it from 'https://huggingface.co/models', make sure you don't have a local directory with the same name."
  - 'FileNotFoundError: No such file or directory: "/models/m/model-00003-of-00004.safetensors"'
  - 'safetensors_rust.SafetensorError: Error while deserializing header: incomplete metadata, file not fully covered'
  - 'RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory'
  - "_pickle.UnpicklingError: invalid load key, 'v'."
  - "OSError: It looks like the config file at '/models/m/config.json' is not a valid JSON file."
  - "PermissionError: [Errno 13] Permission denied: '/data/huggingface/hub/models--acme--model'"
  - 'OSError: PermissionError at /data/hub when downloading acme/model. Check cache directory permissions.'
  - "OSError: [Errno 30] Read-only file system: '/data/huggingface/hub/.locks'"
  - 'huggingface_hub.errors.LocalEntryNotFoundError: Cannot find the requested files in the disk cache and outgoing traffic has been disabled.'
  - 'huggingface_hub.errors.OfflineModeIsEnabled: Cannot reach https://huggingface.co/api/models/acme/model: offline mode is enabled.'
  - "OSError: We couldn't connect to 'https://huggingface.co' to load the files, and couldn't find them in the cached files."
  - 'huggingface_hub.errors.LocalEntryNotFoundError: An error happened while trying to locate the file on the Hub and we cannot find the requested files in the local cache.'
  - 'huggingface_hub.errors.LocalEntryNotFoundError: The request timed out. We also cannot find the requested files in the local cache.'
  - "requests.exceptions.ReadTimeout: HTTPSConnectionPool(host='cdn-lfs.hf.co', port=443): Read timed out. (read timeout=10)"
  - 'huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests for url: https://huggingface.co/api/models/acme/model'
  - "httpx.HTTPStatusError: Server error '503 Service Unavailable' for url 'https://huggingface.co/api/models/acme/model'"
  - 'OSError: Consistency check failed: file should be of size 4976698672 but has size 1048576 (model.safetensors).'
  - 'RuntimeError: Data processing error: CAS service error : Reqwest Error: error sending request'
  - 'RuntimeError: An error occurred while downloading using `hf_transfer`. Consider disabling HF_HUB_ENABLE_HF_TRANSFER for better error handling.'

bad-arguments:
  - '  Assertion failed, In Mamba cache align mode, block_size (1056) must be <= max_num_batched_tokens (512).'
  - 'vllm: error: unrecognized arguments: --swap-space 4'
  - "vllm serve: error: argument --dtype: invalid choice: 'fp16' (choose from 'auto', 'bfloat16', 'float16')"
  - 'api_server.py: error: ambiguous option: --max could match --max-model-len, --max-num-seqs'
  - 'pydantic_core._pydantic_core.ValidationError: 1 validation error for CacheConfig'
  - 'ValueError: max_num_batched_tokens (2048) is smaller than max_model_len (32768).'
  - 'ValueError: GPU memory utilization must be less than 1.0. Got 90.0.'
  - 'ValueError: Too large swap space. 32.00 GiB out of the 31.20 GiB total CPU memory is allocated for the swap space.'
  - "  Value error, Unknown quantization method: int3. Must be one of ['awq', 'fp8']."
  - 'ValueError: Quantization method specified in the model config (gptq) does not match the quantization method specified in the `quantization` argument (awq).'
  - 'ValueError: torch.bfloat16 is not supported for quantization method awq. Supported dtypes: [torch.float16]'
  - "ValueError: Selected backend AttentionBackendEnum.FLASHINFER is not valid for this configuration. Reason: ['head_size not supported']"
  - 'NotImplementedError: Pipeline parallelism is not supported for this model. Supported models implement the `SupportsPP` interface.'
  - 'TypeError: Error: --enable-auto-tool-choice requires --tool-call-parser'
  - "KeyError: 'invalid tool call parser: hermez (chose from { hermes,mistral })'"
  - "ValueError: The supplied chat template string (/templates/chat.jinja) appears path-like, but doesn't exist!"
  - 'ValueError: Invalid data-parallel launch options: `--nnodes 3` must evenly divide the total world size (8).'
  - 'ValueError: With `vllm serve`, you should provide the model as a positional argument or in a config file instead of via the `--model` option.'
  - 'ERROR 01-01 00:00:00 [argparse_utils.py:1] Unable to read the config file at /m/vllm.yaml. Check path correctness'
  - 'ValueError: Config file must be of a yaml/yml type. json supplied'
  - 'ValueError: VLLM_USE_V2_MODEL_RUNNER=0 is no longer supported: Model Runner V1 has been removed. Unset this variable.'
  - "ValueError: VLLM_PORT 'tcp://192.0.2.4:8000' appears to be a URI. This may be caused by a Kubernetes service discovery issue"
  - |
    pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig
      Value error, User-specified max_model_len (65536) is greater than the derived max_model_len (max_position_embeddings=8192 or model_max_length=None in model's config.json).
  - |2
      Value error, The repository acme/model contains custom code which must be executed to correctly load the model.
    Please pass the argument `trust_remote_code=True` to allow custom code to be run.
  - 'ValueError: Loading acme/model requires you to execute the configuration file in that repo on your local machine.'

startup-stall:
  - 'TimeoutError: Timed out waiting for engine core processes to start. This is often caused by slow weight loading for large models. Waited 600s (configured by VLLM_ENGINE_READY_TIMEOUT_S).'
  - 'TimeoutError: Timed out waiting for engines to sendinitial message on input socket.'
  - "TimeoutError: RPCServer didn't reply within 10000 ms"
  - 'RuntimeError: Did not receive response from front-end process within 5 minutes'
  - 'RuntimeError: DP Coordinator process failed to report ZMQ addresses within timeout=120 seconds during startup.'

kernel-backend-failed:
  - 'RuntimeError: Assertion error (csrc/apis/gemm.hpp:212): m % 4 == 0'
  - 'RuntimeError: DeepGEMM backend is unavailable in the current vLLM environment'
  - 'RuntimeError: DeepGEMM backend is not available or outdated.'
  - 'RuntimeError: Unsupported kernel config for moe heuristic dispatch'
  - 'RuntimeError: wrong! device_gemm with the specified compilation parameters does not support this GEMM problem'
  - 'ValueError: MXFP4 quantization is not supported on gfx942'

no-attention-backend:
  - 'ValueError: No valid attention backend found for cuda with AttentionSelectorConfig(head_size=80). Reasons: {FLASH_ATTN: [kv_cache_dtype not supported]}.'
  - 'ValueError: No valid MLA prefill backend found with dtype=float16. Reasons: {}.'
  - 'ValueError: Invalid attention backend for cuda'

unsupported-model:
  - '  Value error, The checkpoint you are trying to load has model type `lynx` but Transformers does not recognize this architecture.'
  - "  Value error, Model architectures ['LynxForCausalLM'] are not supported for now. Supported architectures: dict_keys([])"
  - "ValueError: Model architecture 'LynxForCausalLM' is not supported by ROCm for now."
  - "ValueError: The Transformers implementation of 'LynxForCausalLM' is not compatible with vLLM."
  - "ValueError: Cannot find model module. 'Lynx' is not a registered model in the Transformers library"
  - 'ValueError: LynxForCausalLM has no vLLM implementation and the Transformers implementation is not compatible with vLLM.'
  - '  Value error, Model architecture BartModel was supported in vLLM until v0.10.2, and is not supported anymore.'

kv-connector-failed:
  - |
    File "/venv/vllm/distributed/kv_transfer/kv_connector/v1/example_connector.py", line 9, in start_load_kv
    safetensors.SafetensorError: Error while deserializing header: incomplete metadata
  - 'RuntimeError: NIXL is not available'
  - 'RuntimeError: Mooncake memory registration failed.'
  - 'RuntimeError: Initialize MooncakeDistributedStore failed.'

requests-failing:
  - "AttributeError: '_IncludedRouter' object has no attribute 'path'"

mm-cache-desync:
  - |
    Exception in thread Thread-2 (process_input_sockets):
    AssertionError: Expected a cached item for mm_hash='0a1b'

engine-thread-died:
  - 'Exception in thread Thread-3 (process_output_sockets):'
  - 'Exception in thread WorkerAsyncOutputCopy:'

native-crash:
  - '!!!!!!! Segfault encountered !!!!!!!'
  - 'Fatal Python error: Segmentation fault'
  - '*** SIGSEGV received at time=1700000000 on cpu 12 ***'
  - '[node3:811  :0:811] Caught signal 11 (Segmentation fault: address not mapped to object at address (nil))'
  - './serve.sh: line 4:   811 Segmentation fault      (core dumped) vllm serve m'
  - 'Worker proc VllmWorker-5 died unexpectedly (exit code: -11), shutting down executor.'
  - 'Worker VllmWorkerProcess pid 77 died, exit code: -11'
  - "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {'EngineCore': -11}"
  - 'vllm.service: Main process exited, code=dumped, status=11/SEGV'
  - 'Fatal Python error: Illegal instruction'
  - 'Illegal instruction (core dumped)'
  - "terminate called after throwing an instance of 'std::length_error'"
  - |
    free(): invalid pointer
    Aborted (core dumped)

thread-limit:
  - "RuntimeError: can't start new thread"
  - 'libgomp: Thread creation failed: Resource temporarily unavailable'
  - 'OpenBLAS blas_thread_init: pthread_create failed for thread 9 of 64: Resource temporarily unavailable'
  - |
    RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)
    Call to pthread_create failed: Resource temporarily unavailable
  - |
    terminate called after throwing an instance of 'std::system_error'
      what():  Resource temporarily unavailable
    Worker proc VllmWorker-3 died unexpectedly (exit code: -6), shutting down executor.
  - 'Resource temporarily unavailable (src/thread.cpp:241)'
  - 'pyo3_runtime.PanicException: The global thread pool has not been initialized.: ThreadPoolBuildError { kind: IOError(Os { code: 11, kind: WouldBlock }) }'
  - './serve.sh: fork: Resource temporarily unavailable'
  - 'cgroup: fork rejected by pids controller in /system.slice/vllm.service'

container-user:
  - "PermissionError: [Errno 13] Permission denied: '/.cache/huggingface'"
  - 'OSError: PermissionError at /.cache when downloading org/m. Check cache directory permissions.'
  - "OSError: [Errno 30] Read-only file system: '/.triton'"

harmless:
  - 'zmq.error.Again: Resource temporarily unavailable'
  - './serve.sh: fork: retry: Resource temporarily unavailable'
  - 'NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051)'
  - 'NIXL transfer failure: NIXL_ERR_REMOTE_DISCONNECT, marking blocks as invalid'
  - 'Current thread 0x00007f31c2a4d740 (most recent call first):'
  - '[Bug]: RuntimeError: NCCL error: unhandled system error'
  - 'It is not CUDA out of memory, I checked.'
  - "(autoscaler +16s) Error: No available node types can fulfill resource request {'GPU': 1.0, 'node:192.0.2.4': 0.001}. Add suitable node types to this cluster to resolve this issue."
  - 'json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)'
  - '2026-03-11 09:14:02,731 - WARNING - autotuner.py:480 - flashinfer.jit: Skipping tactic: CUDA out of memory'
  - '    raise ValueError("No available memory for the cache blocks. "'
  - 'With `vllm serve`, you should provide the model as a positional argument or in a config file instead of via the `--model` option. The `--model` option will be removed in a future version.'
  - "ERROR 03-11 09:14:02 [repo_utils.py:65] Error retrieving safetensors: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/models/m'. Use `repo_type` argument if needed., retrying 1 of 2"
  - 'ERROR 03-11 09:14:02 [repo_utils.py:65] Error retrieving file list: 429 Client Error: Too Many Requests for url: https://huggingface.co/api/models/acme/model/tree/main, retrying 1 of 2'
  - 'ERROR 03-11 09:14:02 [repo_utils.py:63] Error retrieving safetensors: Cannot reach https://huggingface.co/acme/model/resolve/main/model.safetensors: offline mode is enabled.'
  - '''(ReadTimeoutError("HTTPSConnectionPool(host=''huggingface.co'', port=443): Read timed out. (read timeout=10)"), ''(Request ID: 0a1b)'')'' thrown while requesting HEAD https://huggingface.co/acme/model/resolve/main/config.json'
  - 'HTTP Error 429 thrown while requesting HEAD https://huggingface.co/acme/model/resolve/main/config.json'
  - "Ignored error while writing commit hash to /data/huggingface/hub/models--acme--model/refs/main: [Errno 30] Read-only file system: '/data/huggingface/hub/models--acme--model/refs/main'."
  - "Could not cache non-existence of file. Will ignore error and continue. Error: [Errno 30] Read-only file system: '/data/huggingface/hub/models--acme--model/.no_exist/0a1b/added_tokens.json'"
  - '/venv/huggingface_hub/file_download.py:752: UserWarning: Not enough free disk space to download the file. The expected file size is: 0.01 MB.'
  - "Failed to import from vllm._C with ImportError('libcuda.so.1: cannot open shared object file: No such file or directory')"
  - 'ERROR 03-11 09:14:02 [fa_utils.py:86] Cannot use FA version 2 is not supported due to FA2 is only supported on devices with compute capability >= 8'
  - 'ERROR 03-11 09:14:02 [pynccl_wrapper.py:300] Failed to load NCCL library from libnccl.so.2. It is expected if you are not running on NVIDIA/AMD GPUs.'
  - "/venv/torch/cuda/__init__.py:827: UserWarning: Can't initialize NVML"
  - 'NVIDIA GB10 with CUDA capability sm_121 is not compatible with the current PyTorch installation.'
  - "No CUDA runtime is found, using CUDA_HOME='/usr/local/cuda'"
  - 'node3:811:811 [0] misc/ibvwrap.cc:94 NCCL WARN Call to ibv_open_device failed'
  - 'node3:811:811 [0] transport/net_ib.cc:115 NCCL WARN NET/IB : mlx5_0:1 Got async event : client reregistration'
  - 'node3:811:811 [0] NCCL INFO cuMem host allocations do not appear to be working; falling back to a /dev/shm/ based implementation.'
  - 'node3:811:902 [0] proxy.cc:1521 NCCL WARN [Service thread] Accept failed Resource temporarily unavailable'
  - '[W311 09:14:02.7 socket.cpp:755] [c10d] The client socket has failed to connect to [node1]:29501 (errno: 97 - Address family not supported by protocol).'
  - '[W311 09:14:02.7 socket.cpp:464] [c10d] The server socket has failed to bind to [::]:29501 (errno: 98 - Address already in use).'
  - '[rank1]:[W311 09:14:02.7 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=61, addr=[localhost]:50112, remote=[localhost]:29501): Failed to recv, got 0 bytes. Connection was likely closed. Did the remote server shutdown or crash?'
  - '[rank0]:[W311 09:14:02.7 ProcessGroupNCCL.cpp:1538] Warning: WARNING: destroy_process_group() was not called before program exit, which can leak resources.'
  - '[W311 09:14:02.7 ProcessGroupGloo.cpp:727] Warning: Unable to resolve hostname to a (local) address. Using the loopback address as fallback. Manually set the network interface to bind to with GLOO_SOCKET_IFNAME.'
  - '[rank0]:[W311 09:14:02.7 CUDACachingAllocator.cpp:3900] memory allocation failed with OOM on device 0 while trying to allocate 2147483648 bytes (free: 1048576, total: 85899345920).'
  - '[Gloo] Rank 0 is connected to 3 peer ranks. Expected number of connected peer ranks is : 3'
  - '[rank0]:E0311 09:14:02.700000 811 torch/_inductor/select_algorithm.py:2100] [0/0] No valid triton configs. OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.'
  - '[Autotuner]: Skipping tactic <MoERunner object at 0x7f10> 14, due to failure while profiling: Failed to initialize cutlass TMA WS grouped gemm. Error: Error Internal'
  - 'CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.'
  - 'Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.'
  - 'ptxas warning : Value of threads per SM for entry kernel is out of range. .minnctapersm will be ignored'
  - "clang: error: argument unused during compilation: '-pie'"
  - '(raylet) file_system_monitor.cc:116: /tmp/ray/session_1 is over 95% full, available space: 9.1 GB; capacity: 500 GB. Object creation will fail if spilling is required.'
  - '"OOMKilled": false,'
  - 'pcieport 0000:00:01.0: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)'
  - 'NVRM: Xid (PCI:0000:3b:00): 63, pid=5120, Row Remapper: New row marked for remapping, reset gpu to activate.'
  - 'amdgpu 0000:3b:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block'
  - 'MemoryError: Not enough space in the data buffer, try calling free_buf() to free up space'
  - "ValueError: This model's maximum context length is 4096 tokens. However, you requested 5000 tokens."
  - 'requests.exceptions.HTTPError: 404 Client Error: Not Found for url: https://huggingface.co/datasets/acme/images/resolve/main/cat.png'
  - 'json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)'
  - 'ConnectionResetError: [Errno 104] Connection reset by peer'
  - 'ValueError: Image patch grid 27x31 is not divisible by the spatial merge size 2.'
