"""vLLM's CPU platform refuses Ray for want of a resource to ask it for. This plug-in names one."""


def register():
    return "cpu_on_ray_platform.Platform"
