"""Manifests that device vendors publish, each with the outcome that its authors or its contents imply.

Few vendors publish slices, so the others are made up here from what the manifests select on.
"""

import pytest
import yaml

from tests.support.answers import allocation, devices, outcome, outcomes
from tests.support.objects import a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice, gpus
from tests.support.shared import shared_path

pytestmark = pytest.mark.shared

EFA = "dranet/aws_eks_examples/gpu-efa"
GB300 = "dranet/azure_aks_examples/gb300"
MI300X = "dranet/azure_aks_examples/mi300x"
EXAMPLE = "dra-example-driver"
NVIDIA = "gpu.nvidia.com"
SHAREABLE = {"allowMultipleAllocations": True}


def real_file(name):
    return shared_path("real-files", name)


def load(api, folder):
    """A folder's slices, templates and classes, with a node for each slice."""
    files = [path for path in sorted(real_file(folder).iterdir()) if path.name != "resource-claim.yaml"]
    documents = [each for path in files for each in yaml.safe_load_all(path.read_bytes()) if each]
    objects = [item for document in documents for item in document.get("items", [document])]
    nodes = {each["spec"]["nodeName"] for each in objects if each["kind"] == "ResourceSlice"}
    classes = [
        *real_file("nvidia/deviceclasses").iterdir(),
        real_file("dranet/oci_oke_examples/BM.GPU.GB200-v3.4/deviceclass.yaml"),
    ]
    api.apply([*files, *classes, *(a_node(name, "96", "1Ti") for name in nodes)])


def publish(api, driver, published, *files, **spec):
    api.apply([a_node("n", "96", "1Ti"), a_slice("n", published, driver=driver, **spec), *map(real_file, files)])


def reserve_pods_for(api, *templates):
    """Reserve one pod for each template."""
    first = len(api.snapshot().pods)
    pods = [
        a_pod(f"pod-{number}", resourceClaims=[{"name": "c", "resourceClaimTemplateName": template}])
        for number, template in enumerate(templates, first)
    ]
    return api.reserve(pods).decisions


def reserve_file(api, name):
    return api.reserve(real_file(name)).decisions


def allocated_devices(decisions):
    return [devices(decision) for decision in decisions]


def test_four_aligned_claims_fit_and_the_fifth_does_not(api):
    load(api, EFA)
    *four, fifth = reserve_pods_for(api, *["gpu-efa-aligned"] * 5)
    assert devices(four[0]) == ["gpu-0", "pci-0000-10-1b-0"]
    assert len({device for pair in allocated_devices(four) for device in pair}) == 8
    assert (outcome(fifth), "efa" in fifth.message) == ("UNSCHEDULABLE", True)
    assert [
        len(pair) for pair in allocated_devices(reserve_file(api, "nvidia/consumable-shares/integer-sharing.yaml"))
    ] == [1] * 4


def test_an_allocated_claim_counts_without_its_pod(api):
    load(api, EFA)
    api.apply(real_file(f"{EFA}/resource-claim.yaml"))
    assert [outcome(each) for each in reserve_pods_for(api, *["gpu-efa-aligned"] * 4)] == ["PLACED"] * 3 + [
        "UNSCHEDULABLE"
    ]


def test_an_unaligned_claim_may_cross_roots(api):
    load(api, EFA)
    api.reserve([a_claim("seven", a_request(count=7, device_class=NVIDIA)), a_pod("hog", claims=["seven"])])
    assert allocated_devices(reserve_pods_for(api, "gpu-efa-unaligned")) == [["gpu-7", "pci-0000-10-1b-0"]]


@pytest.mark.parametrize(
    ("template", "nics"), [("1nic-aligned", ["0101"]), ("1nic-unaligned", ["0103"]), ("2nic-aligned", ["0101", "0102"])]
)
def test_each_gb300_template_pins_the_first_gpu(api, template, nics):
    load(api, GB300)
    assert allocated_devices(reserve_pods_for(api, template, "1nic-aligned")) == [
        ["gpu-0", *(f"pci-{nic}-00-00-0" for nic in nics)],
        [],
    ]


def test_the_recorded_gb300_allocation_is_kept(api):
    load(api, GB300)
    api.apply(real_file(f"{GB300}/resource-claim.yaml"))
    (claim,) = api.snapshot().claims
    assert allocated_devices(api.reserve(a_pod("a", claims=[claim.name])).decisions) == [["gpu-0", "pci-0103-00-00-0"]]


def test_mi300x_halves_fit_together_and_all_eight_only_alone(api):
    load(api, MI300X)
    nics = [f"pci-010{number}-00-00-0" for number in range(1, 9)]
    assert allocated_devices(reserve_pods_for(api, "8nic-all")) == [nics]
    api.delete("Pod/pod-0")
    assert allocated_devices(reserve_pods_for(api, "4nic-same-numa", "8nic-all", "4nic-cross-numa")) == [
        nics[:4],
        [],
        nics[4:],
    ]


def test_selecting_on_an_absent_attribute_is_an_error(api):
    load(api, EFA)
    api.apply(list(real_file("dranet/demo_nvidia_dranet").iterdir()))
    for decision in (
        *reserve_pods_for(api, "2-gpu-nic-aligned"),
        *reserve_file(api, "nvidia/quickstart/v1/gpu-test6.yaml"),
    ):
        assert (outcome(decision), "index" in decision.message) == ("ERROR", True)


def test_an_earlier_false_condition_hides_the_absent_attribute(api):
    load(api, GB300)
    assert outcomes(api.reserve(real_file("nvidia/quickstart/v1/gpu-test6.yaml"))) == ["UNSCHEDULABLE"] * 4


ON_A100S = {
    "quickstart/v1/gpu-test1.yaml": [["gpu-0"], ["gpu-1"]],
    "quickstart/v1beta1/gpu-test1.yaml": [["gpu-0"], ["gpu-1"]],
    "quickstart/v1/gpu-test2.yaml": [["gpu-0"]],
    "quickstart/v1/gpu-test3.yaml": [["gpu-0"], ["gpu-0"]],
    "quickstart/v1/gpu-test4.yaml": [[]] * 4,
    "quickstart/v1beta1/gpu-test4.yaml": [[]] * 4,
    "specs/gpu-cel-nomatch.yaml": [[]],
    "specs/gpu-job-rct.yaml": [["gpu-0"]],
}


@pytest.mark.parametrize(("name", "expected"), ON_A100S.items())
def test_nvidia_examples_on_whole_gpus(api, name, expected):
    load(api, EFA)
    decisions = reserve_file(api, f"nvidia/{name}")
    assert allocated_devices(decisions) == expected
    assert {outcome(each) for each in decisions} == {"PLACED" if expected[0] else "UNSCHEDULABLE"}


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_nvidia_mig_examples_on_partitioned_gpus(api, version):
    profiles = [("1g.5gb", "14"), ("1g.5gb", "14"), ("2g.10gb", "28"), ("3g.20gb", "56")]
    parts = [
        a_device(f"gpu-{gpu}-{n}", {"multiprocessors": size}, type="mig", profile=profile, parentUUID=f"GPU-{gpu}")
        for n, (profile, size) in enumerate(profiles)
        for gpu in range(5)
    ]
    publish(api, NVIDIA, parts, "nvidia/deviceclasses/deviceclass-mig.yaml")
    replicas = allocated_devices(reserve_file(api, f"nvidia/quickstart/{version}/gpu-test4.yaml"))
    assert replicas == [[f"gpu-{gpu}-{n}" for n in range(4)] for gpu in range(4)]
    assert allocated_devices(reserve_file(api, "nvidia/specs/gpu-multiple-mig.yaml")) == [["gpu-4-0", "gpu-4-3"]]


@pytest.mark.parametrize(("name", "replicas"), [("memory-sharing", 2), ("integer-sharing", 4)])
def test_nvidia_replicas_share_a_shareable_gpu(api, name, replicas):
    gpu = a_device("gpu-0", {"memory": "40Gi", "shares": "4"}, SHAREABLE, type="gpu")
    gpu["capacity"]["memory"]["requestPolicy"] = {"default": "0", "validRange": {"min": "0"}}
    gpu["capacity"]["shares"]["requestPolicy"] = {"default": "1", "validRange": {"min": "1"}}
    publish(api, NVIDIA, [gpu], "nvidia/deviceclasses/deviceclass-gpu.yaml")
    assert allocated_devices(reserve_file(api, f"nvidia/consumable-shares/{name}.yaml")) == [["gpu-0"]] * replicas


@pytest.fixture
def example_gpus(api):
    published = [a_device(f"gpu-{n}", {"memory": "80Gi"}, model="LATEST-GPU-MODEL") for n in range(2)]
    publish(api, "gpu.example.com", published, f"{EXAMPLE}/v1beta1/deviceclass.yaml")


@pytest.mark.usefixtures("example_gpus")
class TestExampleDriver:
    def test_pods_share_a_claim(self, api):
        assert allocated_devices(reserve_file(api, f"{EXAMPLE}/basic-shared-claim-across-pods.yaml")) == [
            ["gpu-0"],
            ["gpu-0"],
        ]

    def test_a_selector_reads_model_and_memory(self, api):
        assert allocated_devices(reserve_file(api, f"{EXAMPLE}/cel-selector.yaml")) == [["gpu-0"]]

    def test_alternatives_are_tried_in_order(self, api):
        decisions = reserve_file(api, f"{EXAMPLE}/prioritized-alternatives.yaml")
        requests = [allocation(each.claims[0])["devices"]["results"][0]["request"] for each in decisions]
        assert requests == ["gpu/older-gpu", "gpu/latest-gpu"]

    def test_admin_access_gets_every_gpu_and_takes_none(self, api):
        reserve_file(api, f"{EXAMPLE}/cel-selector.yaml")
        assert allocated_devices(reserve_file(api, f"{EXAMPLE}/admin-access.yaml")) == [["gpu-0", "gpu-1"]]
        assert api.snapshot().nodes[0].device_utilisation == 0.5

    def test_the_old_spelling_of_the_admin_label_is_not_enough(self, api):
        for decision in reserve_file(api, f"{EXAMPLE}/v1beta2/gpu-test7.yaml"):
            assert (outcome(decision), "resource.kubernetes.io/admin-access" in decision.message) == ("ERROR", True)

    def test_only_the_tolerating_pod_gets_a_tainted_device(self, api):
        rule, pods = sorted(real_file(f"{EXAMPLE}/device-taint-pod-toleration").iterdir())
        api.apply(rule)
        assert allocated_devices(api.reserve(pods).decisions) == [[], ["gpu-0"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("partitionable-devices", [["half-0", "half-1"]]),
        ("gpu-allow-multiple-allocations-partitionable", [["half-0"]] * 2),
    ],
)
def test_example_partitions(api, name, expected):
    def draws(memory):
        return {**SHAREABLE, "consumesCounters": [{"counterSet": "gpu", "counters": {"memory": {"value": memory}}}]}

    sizes = {"half-0": "40Gi", "half-1": "40Gi", "whole": "80Gi"}
    parts = [a_device(part, {"memory": size, "compute": "50"}, draws(size)) for part, size in sizes.items()]
    counters = [{"name": "gpu", "counters": {"memory": {"value": "80Gi"}}}]
    publish(api, "gpu.example.com", parts, f"{EXAMPLE}/v1beta1/deviceclass.yaml", sharedCounters=counters)
    assert allocated_devices(reserve_file(api, f"{EXAMPLE}/{name}.yaml")) == expected


def test_example_pods_share_a_nic(api):
    publish(
        api, "net.example.com", [a_device("nic", {"ingressBandwidth": "100G", "egressBandwidth": "100G"}, SHAREABLE)]
    )
    api.apply(a_class("net.example.com", "net.example.com"))
    assert allocated_devices(reserve_file(api, f"{EXAMPLE}/net-consumable-capacity.yaml")) == [["nic"], ["nic"]]
    assert api.snapshot(sections="devices").pools[0].devices[0].consumed["ingressBandwidth"] == "15G"


def test_an_intel_gpu_taken_through_one_class_is_gone_for_the_other(api):
    published = [a_device("arc", family="Arc"), a_device("flex", family="Flex")]
    publish(
        api,
        "gpu.intel.com",
        published,
        "intel/gpu/base/device-class.yaml",
        "intel/gpu/examples/claim-external-gpu.yaml",
    )
    vfio = a_claim("vfio", a_request(count=2, device_class="gpu-vfio.intel.com"))
    assert allocated_devices(
        api.reserve([vfio, a_pod("a", claims=["one-flex"]), a_pod("b", claims=["vfio"])]).decisions
    ) == [
        ["flex"],
        [],
    ]


def test_intels_class_with_a_misplaced_domain_is_an_error(api):
    load(api, MI300X)
    name = "intel/gpu/examples/pod-inline-gpu-dranet.yaml"
    api.apply([real_file(name), real_file("intel/gpu/base/device-class.yaml")])
    assert outcomes(api.reserve(real_file(name))) == ["ERROR"]


def test_intel_qat_selectors_span_lines(api):
    published = [a_device("dc", services="dcc"), a_device("asym", services="dc;asym"), a_device("sym", services="sym")]
    publish(
        api,
        "qat.intel.com",
        published,
        "intel/qat/base/device-class.yaml",
        "intel/qat/tests/resource-claim-template.yaml",
    )
    assert allocated_devices(reserve_pods_for(api, "qat-template-sym", "qat-template-asym", "qat-template-dc")) == [
        ["sym"],
        ["asym"],
        ["dc"],
    ]


@pytest.mark.parametrize(
    ("driver", "name"), [("gpu.amd.com", "amd/deviceclass.yaml"), ("dra.cpu", "cpu/deviceclass-dracpu.part.yaml")]
)
def test_a_vendors_class_selects_its_driver(api, driver, name):
    publish(api, driver, gpus(1), name)
    demand = [a_claim("c", a_request(device_class=driver)), a_pod("a", claims=["c"])]
    assert allocated_devices(api.reserve(demand).decisions) == [["gpu-0"]]


def test_hami_writes_a_quantity_as_a_bare_integer(api):
    gpu = a_device("gpu-0", {"cores": "100", "memory": "16Gi"}, SHAREABLE, type="hami-gpu")
    publish(api, "hami-core-gpu.project-hami.io", [gpu], "hami/setup.yaml")
    pods = [a_pod(name, namespace="test-dra", claims=[name]) for name in ("double-gpu-0", "single-gpu-0")]
    assert allocated_devices(api.reserve(pods).decisions) == [["gpu-0", "gpu-0"], []]
    assert api.snapshot(sections="devices").pools[0].devices[0].consumed["cores"] == "90"


def test_a_v1beta1_tpu_template_works_with_a_v1_class(api):
    publish(api, "tpu.google.com", gpus(4), "google-tpu/deviceclass.yaml")
    assert allocated_devices(reserve_file(api, "google-tpu/multi-tpu-pod.yaml")) == [
        ["gpu-0", "gpu-1", "gpu-2", "gpu-3"]
    ]
