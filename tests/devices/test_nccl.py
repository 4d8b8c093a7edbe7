import pynvml
import pytest
from accelerate.utils import environment as accelerate_environment

from prefpad import Topology, device_env
from prefpad.devices.topology import read_topology

CUDA, DISABLE, LEVEL, IB = "CUDA_VISIBLE_DEVICES", "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_IB_DISABLE"
RTX = "NVIDIA GeForce RTX 4090"
OLD_RTX = Topology([RTX] * 2, driver="535.54.03")
IOMMU = Topology(2, iommu=True)


def added(devices=(0, 1), **arguments):
    return {name: value for name, value in device_env(devices, **arguments).items() if name != CUDA}


@pytest.mark.parametrize(("p2p", "expected"), [("off", {DISABLE: "1"}), ("nvlink", {LEVEL: "NVL"}), ("keep", {})])
@pytest.mark.parametrize("topology", [None, OLD_RTX, IOMMU])
def test_an_explicit_mode_adds_exactly_its_variable(p2p, expected, topology):
    assert added(p2p=p2p, topology=topology) == expected


def test_an_explicit_mode_says_what_it_replaces_and_what_defeats_it(caplog):
    assert added(p2p="nvlink", env={LEVEL: "SYS", DISABLE: "1"}) == {LEVEL: "NVL"}
    assert f"It replaces {LEVEL}=SYS from the environment" in caplog.text
    assert "turns NVLink off too" in caplog.text


def test_no_driver_is_a_normal_case_said_once(caplog):
    assert added() == {}
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert "No working NVIDIA driver" in caplog.text


@pytest.mark.parametrize(
    "machine",
    [{}, {"p2p": False}, {"iommu": "identity"}, {"iommu": "DMA", "p2p": False}, {"iommu": "DMA", "nvlink": [(0, 1)]}],
)
def test_auto_sets_nothing_without_evidence(install_gpus, machine, caplog):
    install_gpus(["A100"] * 2, **machine)
    assert added() == {}
    assert caplog.messages == []
    pynvml.nvmlShutdown.assert_called_once()


@pytest.mark.parametrize("iommu", ["DMA", "DMA-FQ"])
def test_auto_keeps_pcie_peers_apart_behind_an_iommu(install_gpus, iommu, caplog):
    install_gpus(["A100"] * 2, iommu=iommu)
    assert added() == {LEVEL: "NVL"}
    [reason] = caplog.messages
    assert reason.startswith(f"{LEVEL}=NVL, because GPUs 0 and 1 are PCIe peers behind an IOMMU")


@pytest.mark.parametrize("inherited", ["3,0,2", "GPU-3,GPU-0f,GPU-2f00d"])
def test_auto_looks_at_the_links_of_the_chosen_physical_gpus(install_gpus, inherited):
    install_gpus(["A100"] * 4, nvlink=[(0, 1), (2, 3)], iommu="DMA")
    assert added([0, 2], env={CUDA: inherited}) == {}
    assert added([0, 1], env={CUDA: inherited}) == {LEVEL: "NVL"}
    assert added([0], env={CUDA: inherited}) == {}


def test_indices_of_mixed_models_are_trusted_only_in_pci_order(caplog):
    mixed = Topology(["A100", "A100", "H100"], nvlink=[(0, 1)], iommu=True)
    assert added(topology=mixed, env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == {}
    assert added(topology=mixed) == {LEVEL: "NVL"}
    assert "fastest first" in caplog.text


def test_a_failing_gpu_leaves_the_mapping_working(install_gpus, caplog):
    install_gpus([RTX] * 2, driver="535.54.03")
    pynvml.nvmlDeviceGetName.side_effect = pynvml.NVMLError_GpuIsLost()
    assert device_env([1, 0]) == {CUDA: "1,0"}
    assert "GPU is lost" in caplog.text
    pynvml.nvmlShutdown.assert_called_once()


def test_a_gpu_without_permission_leaves_the_topology_of_the_others(install_gpus, caplog):
    install_gpus(["A100"] * 3, nvlink=[(1, 2)])
    pynvml.nvmlDeviceGetHandleByIndex.side_effect = [pynvml.NVMLError_NoPermission(), 1, 2]
    topology = read_topology()
    assert (topology.uuids, topology.nvlink) == (["GPU-1f00d", "GPU-2f00d"], [(0, 1)])
    assert "denies permission for its GPU 0" in caplog.text


def test_an_unanswered_link_query_is_not_evidence(install_gpus, caplog):
    install_gpus(["A100"] * 4, iommu="DMA")
    pynvml.nvmlDeviceGetP2PStatus.side_effect = pynvml.NVMLError_NotSupported()
    assert added() == {}
    assert caplog.text.count("no peer-to-peer status") == 1


@pytest.mark.parametrize("driver", ["535.54.03", "550.40.06", "550.40.07", "550.100"])
@pytest.mark.parametrize("names", [[RTX], [RTX, RTX], ["A100", "RTX 4000 Ada"], ["RTX 3090"] * 2])
def test_the_rtx_40_rule_is_accelerates_even_for_one_chosen_gpu(install_gpus, mocker, names, driver, caplog):
    install_gpus(names, driver=driver)
    mocker.patch.object(accelerate_environment, "get_gpu_info", return_value=(names, len(names)))
    mocker.patch.object(accelerate_environment, "get_driver_version", return_value=driver)
    expected = {} if accelerate_environment.check_cuda_p2p_ib_support() else {DISABLE: "1", IB: "1"}
    assert added([0]) == expected
    assert caplog.text.count("because accelerate requires it") == len(expected)


def test_the_cpu_needs_no_nccl_variable():
    assert added("cpu", topology=OLD_RTX) == {}


@pytest.mark.parametrize(
    ("topology", "env", "expected"),
    [
        (IOMMU, {LEVEL: "SYS"}, {}),
        (IOMMU, {DISABLE: "0"}, {}),
        (OLD_RTX, {DISABLE: "0"}, {IB: "1"}),
        (OLD_RTX, {LEVEL: "PIX"}, {IB: "1"}),
        (OLD_RTX, {IB: "0"}, {DISABLE: "1"}),
    ],
)
@pytest.mark.parametrize("in_file", [False, True])
def test_auto_never_overrides_the_user(topology, env, expected, in_file, tmp_path, caplog):
    [(name, value)] = env.items()
    if in_file:
        (tmp_path / "job.conf").write_text(f"{name}={value}\n")
        env = {"NCCL_CONF_FILE": str(tmp_path / "job.conf")}
    assert added(env=env, topology=topology) == expected
    assert f"{name}={value} from {tmp_path / 'job.conf' if in_file else 'the environment'} is kept" in caplog.text


def test_a_files_rtx_40_values_are_repeated_where_accelerate_can_see_them(tmp_path):
    (tmp_path / "job.conf").write_text(f"{DISABLE}=1\n")
    env = {"NCCL_CONF_FILE": str(tmp_path / "job.conf"), IB: "1"}
    assert added(env=env, topology=OLD_RTX) == {DISABLE: "1"}


def test_off_on_an_old_rtx_40_says_what_accelerate_still_needs(caplog):
    added(p2p="off", topology=OLD_RTX)
    assert f"accelerate needs {IB} in the environment" in caplog.text


@pytest.mark.parametrize("name", [".nccl.conf", "system.conf"])
def test_this_machines_files_count_except_for_a_made_up_machine(install_gpus, name, tmp_path):
    install_gpus(["A100"] * 2, iommu="DMA")
    (tmp_path / name).write_bytes(b"# caf\xe9\n#NCCL_P2P_LEVEL=SYS\nNCCL_DEBUG=WARN\n")
    assert added() == {LEVEL: "NVL"}
    (tmp_path / name).write_text(f"{LEVEL}=SYS")
    assert added() == {}
    assert added(topology=IOMMU) == {LEVEL: "NVL"}


def test_a_named_file_replaces_the_users_and_is_reported_if_missing(install_gpus, tmp_path, caplog):
    install_gpus(["A100"] * 2, iommu="DMA")
    (tmp_path / ".nccl.conf").write_text(f"{LEVEL}=SYS\n")
    assert added(env={"NCCL_CONF_FILE": str(tmp_path / "absent.conf")}) == {LEVEL: "NVL"}
    assert "absent.conf are ignored" in caplog.text
