"""Write the scheduler output of a failed step as vLLM 0.32 logs it."""

from vllm_supervisor.simulator.scheduler import Batch, Share

MESSAGE = "Dumping scheduler output for model execution: "
SAMPLING: dict[str, object] = {
    "n": 1,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "watermarking": False,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "seed": None,
    "stop": [],
    "stop_token_ids": [],
    "bad_words": [],
    "thinking_token_budget": None,
    "include_stop_str_in_output": False,
    "ignore_eos": False,
    "max_tokens": 16,
    "min_tokens": 0,
    "logprobs": None,
    "prompt_logprobs": None,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "structured_outputs": None,
    "extra_args": None,
}


def scheduler_output(batch: Batch) -> str:
    shares = batch.values()
    new = ", ".join(_new_request(share) for share in shares if not share.computed)
    cached = [share for share in shares if share.computed]
    table = ", ".join(f"{share.request.id}: {share.tokens}" for share in shares)
    return (
        f"SchedulerOutput(scheduled_new_reqs=[{new}], scheduled_cached_reqs=CachedRequestData("
        f"req_ids={[share.request.id for share in cached]},resumed_req_ids=set(),"
        f"new_token_ids_lens=[],all_token_ids_lens={{}},new_block_ids={[None] * len(cached)},"
        f"num_computed_tokens={[share.computed for share in cached]},"
        f"num_output_tokens={[share.request.generated for share in cached]}), "
        f"num_scheduled_tokens={{{table}}}, "
        f"total_num_scheduled_tokens={sum(share.tokens for share in shares)}, "
        "scheduled_spec_decode_tokens={}, scheduled_encoder_inputs={}, finished_req_ids=[], "
        "free_encoder_mm_hashes=[], kv_connector_metadata=null, num_common_prefix_blocks=[])"
    )


def _new_request(share: Share) -> str:
    request = share.request
    settings = SAMPLING | request.sampling | {"max_tokens": request.max_tokens}
    sampling = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return (
        f"NewRequestData(req_id={request.id},prompt_token_ids_len={request.prompt_tokens},"
        f"prefill_token_ids_len=None,mm_features=[],sampling_params=SamplingParams({sampling}),"
        "block_ids=([1],),num_computed_tokens=0,lora_request=None,prompt_embeds_shape=None)"
    )
