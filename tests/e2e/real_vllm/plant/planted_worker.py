"""Plants the simulator's faults in an unmodified vLLM: --worker-cls planted_worker.PlantedWorker

FAULT_KIND=crash FAULT_AT=poison is short for a PLANTED_FAULTS with that one fault in every rank.
"""

import os
import time

from vllm.platforms import current_platform

from vllm_supervisor.simulator.faults import Fault, damage, encode, reached

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

if "FAULT_KIND" in os.environ:
    os.environ |= encode(Fault(os.environ["FAULT_KIND"], os.environ["FAULT_AT"], rank=None))


def _spoiled(hidden):
    """Garbage is finite but wrong, as from a kernel that reads the wrong memory."""
    if damage.output == "nan":
        return hidden * float("nan")
    return hidden.roll(1, dims=-1) if damage.output == "garbage" else hidden


def _spoil_argument(pooler, args, kwargs):
    if args:
        return (_spoiled(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _spoiled(kwargs["hidden_states"])}


class PlantedWorker(Worker):
    _next_moment = None  # warm-up calls execute_model too; those calls do not count

    @property
    def _global_rank(self):
        parallel = self.vllm_config.parallel_config
        return getattr(parallel, "data_parallel_index", 0) * parallel.world_size + self.rank

    def init_device(self):
        reached("init", self._global_rank)
        return super().init_device()

    def compile_or_warm_up_model(self):
        result = super().compile_or_warm_up_model()
        self._next_moment = "first-request"
        model = self.get_model()
        if self.model_config.runner_type == "pooling":
            model.pooler.register_forward_pre_hook(_spoil_argument, with_kwargs=True)
        else:
            compute = model.compute_logits
            model.compute_logits = lambda hidden, *rest: compute(_spoiled(hidden), *rest)
        return result

    def execute_model(self, scheduler_output):
        if self._next_moment and scheduler_output.total_num_scheduled_tokens > 0:
            moment, self._next_moment = self._next_moment, "step"
            reached(moment, self._global_rank)
            new = scheduler_output.scheduled_new_reqs
            reached("poison", self._global_rank, [len(each.prompt_token_ids or ()) for each in new])
            if damage.delay:
                time.sleep(damage.delay)
        return super().execute_model(scheduler_output)
