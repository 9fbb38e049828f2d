# Models that cannot be found, read or run.
version: 1
extends: []

signatures:
  # --- The model's files ---
  # Hub patterns include the exception's name: vLLM logs the bare text of requests that it
  # retries or can do without, and then starts.

  hub-access-denied:
    match:
      - '\bGatedRepoError[:)]'
      - 'You are trying to access a gated repo|is a gated repository\. Make sure'
      - 'HfHubHTTPError: (.* )?.?40[13] (Client Error|Forbidden|Unauthorized)'
      - 'HTTP(Status)?Error: (Client error .)?40[13] .*huggingface\.co/'
    cause: model-access
    advice: >-
      The hub refused access. Set HF_TOKEN to a valid token of an account that has accepted the
      model's terms and may read it.

  model-not-found:
    match:
      - '\b(Repository|Revision)NotFoundError[:)]'
      - 'is not a local folder and is not a valid model identifier'
      - 'is not a valid git identifier \(branch name'
    cause: model-access
    advice: Check the model's name or path. A private model needs HF_TOKEN.
    advice_with: {--revision: Check that the model has the revision in --revision.}

  # vLLM says this of a wrong name and of a hub that did not answer.
  model-not-listed:
    match: 'Invalid repository ID or local directory specified'
    cause: model-access
    restart: first
    outside: true
    advice: Check the model's name or path and, for a model on the hub, HF_TOKEN and the network.

  model-path-missing:
    match:
      - '(HFValidationError|OSError): Repo id must (be in the form|use alphanumeric)'
      - 'Incorrect path_or_model_id: '
    cause: model-access
    outside: true
    advice: The model's path does not exist. Check the spelling and, in a container, the mount.

  model-files-missing:
    match:
      - 'Cannot find any model weights with'
      - 'No supported config format found|Could not detect config format'
      - 'Error: .*does not appear to have a file named'
      - "Can't load (the configuration of|tokenizer for|(image )?processor for) '"
      - 'FileNotFoundError: .*(\.safetensors|\.gguf|/config\.json)\W*$'
    cause: model-access
    outside: true
    advice: A file of the model is missing. Check the path, or download the model again.

  model-files-damaged:
    match:
      - 'Error while deserializing header' # safetensors
      - 'PytorchStreamReader failed reading zip archive'
      - "invalid load key, 'v'" # a Git LFS pointer
      - 'It looks like the config file at .* is not a valid JSON file'
    cause: model-access
    outside: true
    advice: A file of the model is cut short or is only a Git LFS pointer. Download it again.

  stored-cache-damaged: # connectors keep the KV cache in the same format
    match: 'Error while deserializing header'
    after: '/(kv|ec)_connector/'
    cause: kv-connector-failed

  model-files-forbidden:
    match:
      - 'PermissionError: .*(/huggingface|/models--|\.safetensors|/config\.json)'
      - 'PermissionError at \S+ when downloading'
      - 'OSError: \[Errno 30\] Read-only file system: .*(/huggingface|/models--)'
    cause: model-access
    outside: true
    advice: The server's user cannot use the model's folder. Correct its rights, or set HF_HOME.

  model-not-cached:
    match:
      - 'Error: .*and outgoing traffic has been disabled'
      - '\b(OfflineModeIsEnabled|IncompleteSnapshotError): '
    cause: model-access
    outside: true
    advice: The model is not fully in the local cache. Download it, or unset HF_HUB_OFFLINE.

  hub-unreachable:
    match:
      - "We couldn't connect to 'http"
      - 'LocalEntryNotFoundError: (An error happened while trying|Connection error|Got: )'
      - 'We also cannot find the requested files in the local cache'
      - '(^|\]: )(requests|urllib3)\.exceptions\.\w+: .*host=.[\w.-]*(huggingface|hf)\.co'
      - 'HfHubHTTPError: (.* )?.?(429|50[0234]) '
      - 'HTTP(Status)?Error: (\w+ error .)?(429|50[0234]) .*(huggingface|hf)\.co/'
      - 'Error: Consistency check failed: file should be of size'
      - 'Error: .*CAS (service|Client) [Ee]rror' # Xet storage
      - 'An error occurred while downloading using .hf_transfer'
    cause: model-access
    yields_to: [disk-full]
    outside: true
    restart: first
    advice: >-
      The hub is unreachable or limits requests. Check the network and the proxy, or download the
      model beforehand and set HF_HUB_OFFLINE=1.

  vocabulary-unreachable: # gpt-oss fetches it from a server of its own
    match: '^(\w+\.)?HarmonyError: error downloading or loading vocab file'
    cause: model-access
    per_request: true
    outside: true
    restart: first
    advice: >-
      The model's vocabulary could not be fetched. Set TIKTOKEN_ENCODINGS_BASE to a folder that
      holds o200k_base.tiktoken and cl100k_base.tiktoken.

  # --- Models that this installation does not know ---

  model-too-new:
    match:
      - 'Transformers does not recognize this architecture'
      - 'Model architectures? .* (are|is) not supported (by ROCm )?for now'
      - 'The Transformers implementation of \S+ is not compatible with vLLM'
      - 'Cannot find model module\. \S+ is not a registered model'
      - 'has no vLLM implementation and the Transformers implementation is not compatible'
    cause: unsupported-model
    advice: A newer vLLM or transformers may know this model. Its card usually names the versions.

  model-removed:
    match: 'Model architecture \S+ (was supported in vLLM until|is not supported in-tree anymore)'
    cause: unsupported-model
    advice: Use the older vLLM, or install the plugin, that the message names.

  no-attention-backend:
    match:
      - '(^|Error: |error .)No valid (attention|(CPU )?MLA prefill) backend found'
      - 'Error: Invalid attention backend for \w'
    cause: no-attention-backend

  # --- The multimodal cache ---

  # The warning "Multi-modal cache miss" of later versions heals itself.
  mm-cache-miss:
    match: '^(AssertionError: )?Expected (a cached|an address) item for mm_hash'
    cause: mm-cache-desync
    lasting: true
    per_request: true
