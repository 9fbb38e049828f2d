"""Remedies give each vLLM what it needs, and nothing that it refuses."""

import pytest

from tests.timeline import World, command, policy
from vllm_supervisor.recover.ladder import applicable_remedies
from vllm_supervisor.vllm.command import apply_change

SYMMETRIC, FLASHINFER = "VLLM_ALLREDUCE_USE_SYMM_MEM", "VLLM_ALLREDUCE_USE_FLASHINFER"
PCIE = "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"
UNFUSED = {"pass_config": {"fuse_allreduce_rms": False}}


def after(remedy, version, flags="", env=None):
    """None if the remedy is skipped."""
    launch = command(f"vllm serve m -tp 2 {flags}", env, version=version)
    changes = dict(applicable_remedies([remedy], {}, launch, policy()))
    return apply_change(launch, changes[remedy]) if changes else None


@pytest.mark.parametrize("remedy", ["no-p2p", "no-custom-all-reduce"])
@pytest.mark.parametrize(
    ("version", "variables", "config"),
    [
        ((0, 6, 0), [], {}),
        ((0, 10, 2), [], {}),
        ((0, 11, 0), [SYMMETRIC], {}),
        ((0, 16, 0), [SYMMETRIC], {}),
        ((0, 17, 0), [SYMMETRIC, FLASHINFER], UNFUSED),
        ((0, 36, 0), [SYMMETRIC, FLASHINFER], UNFUSED),
        (None, [SYMMETRIC, FLASHINFER], {}),
    ],
)
def test_each_all_reduce_that_a_version_has_is_turned_off(remedy, version, variables, config):
    launch = after(remedy, version)
    assert launch.switch("--disable-custom-all-reduce")
    ours = {name: value for name, value in launch.env.items() if name.startswith("VLLM_")}
    assert ours == dict.fromkeys(variables, "0")
    assert launch.json("--compilation-config") == config


def test_an_all_reduce_that_the_user_chose_is_turned_off_and_other_passes_stay():
    flags = "-cc.pass_config.fuse_allreduce_rms=true -cc.pass_config.fuse_norm_quant=true"
    launch = after("no-custom-all-reduce", (0, 32, 0), flags, {PCIE: "1"})
    assert PCIE not in launch.env
    assert launch.json("--compilation-config") == {
        "pass_config": {"fuse_allreduce_rms": False, "fuse_norm_quant": True}
    }


def test_the_flag_alone_makes_the_remedy_needless_on_old_versions_only():
    assert not after("no-custom-all-reduce", (0, 10, 2), "--disable-custom-all-reduce")
    assert after("no-custom-all-reduce", (0, 32, 0), "--disable-custom-all-reduce")


def test_rungs_that_are_combined_keep_what_the_version_needs():
    world = World(on_launch=lambda server: server.stall())
    world.given_up()
    assert "--enforce-eager" in world.launches[-1].argv
    assert world.launches[-1].env[FLASHINFER] == "0"


def test_the_compile_cache_is_turned_off_only_where_the_variable_exists():
    assert not after("no-compile-cache", (0, 6, 4))
    assert after("no-compile-cache", (0, 6, 5))


@pytest.mark.parametrize(
    ("flags", "share"),
    [
        ("", None),  # the default is all of the memory
        ("--no-enable-extensible-kv-cache", "0.95"),
        ("--disable-extensible-kv-cache", "0.95"),
        ("--enable-elastic-ep", "0.95"),
        ("--kv-transfer-config.kv_connector=NixlConnector", "0.95"),
    ],
)
def test_the_share_of_memory_is_raised_where_the_cache_is_not_extensible(flags, share):
    launch = after("raise-utilization", (0, 36, 0), flags)
    assert (launch and launch.value("--gpu-memory-utilization")) == share
