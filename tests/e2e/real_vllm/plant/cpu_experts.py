"""Gives vLLM's CPU build the two collectives that engines need to share experts.

Load it with --worker-extension-cls cpu_experts.Extension
"""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def reduce_scatterv(self, tensor, dim, sizes):
    total = tensor.clone()
    torch.distributed.all_reduce(total, group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]


def all_gatherv(self, tensors, dim, sizes):
    def gather(tensor):
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, tensor, group=self.cpu_group)
        return torch.cat(parts, dim)

    return [gather(each) for each in tensors] if isinstance(tensors, list) else gather(tensors)


CpuCommunicator.reduce_scatterv = reduce_scatterv
CpuCommunicator.all_gatherv = all_gatherv


class Extension:
    """vLLM asks for a class, and the import does the work."""
