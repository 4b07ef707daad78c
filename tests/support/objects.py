"""Manifests with valid defaults, so that a test states only what matters to it."""

DRA = "resource.k8s.io/v1"
DRIVER = "gpu.example.com"
HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"


def manifest(api_version, kind, name, namespace=None, *, labels=None, annotations=None, uid=None, **body):
    extras = {"namespace": namespace, "labels": labels, "annotations": annotations, "uid": uid}
    metadata = {"name": name, **{key: value for key, value in extras.items() if value is not None}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def a_node(name, cpu="8", memory="32Gi", *, resources=None, labels=None, annotations=None, uid=None, **spec):
    amounts = {"cpu": cpu, "memory": memory, "pods": "110", **(resources or {})}
    labels = {HOSTNAME: name, **(labels or {})}
    status = {"capacity": amounts, "allocatable": amounts}
    return manifest("v1", "Node", name, labels=labels, annotations=annotations, uid=uid, spec=spec, status=status)


def a_pod(
    name,
    cpu="1",
    memory="1Gi",
    *,
    resources=None,
    ports=None,
    claims=(),
    namespace="default",
    labels=None,
    annotations=None,
    uid=None,
    phase=None,
    **spec,
):
    """`claims` names ResourceClaims, `ports` host ports; other keywords are fields of the spec."""
    container = {"name": "main", "image": "app", "resources": {"requests": {"cpu": cpu, "memory": memory}}}
    if resources:
        container["resources"]["limits"] = resources
    if ports:
        container["ports"] = [{"containerPort": port, "hostPort": port} for port in ports]
    if claims:
        spec["resourceClaims"] = [{"name": claim, "resourceClaimName": claim} for claim in claims]
    body = {"spec": {"containers": [container], **spec}, **({"status": {"phase": phase}} if phase else {})}
    return manifest("v1", "Pod", name, namespace, labels=labels, annotations=annotations, uid=uid, **body)


def cel(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def a_class(name="gpu", driver=DRIVER, **spec):
    return manifest(DRA, "DeviceClass", name, spec={"selectors": cel(f'device.driver == "{driver}"'), **spec})


def a_device(name, capacity=None, fields=None, **attributes):
    """Keywords are attributes, typed by their Python values. `fields` are further fields of the device."""
    types = {bool: "bool", int: "int", str: "string"}
    device = {"name": name, **(fields or {})}
    if attributes:
        device["attributes"] = {key: {types[type(value)]: value} for key, value in attributes.items()}
    if capacity:
        device["capacity"] = {key: {"value": value} for key, value in capacity.items()}
    return device


def gpus(count, **attributes):
    return [a_device(f"gpu-{index}", **attributes) for index in range(count)]


def a_slice(node, devices, *, name=None, pool=None, driver=DRIVER, generation=1, slices=1, **spec):
    """A slice on one node or, if `node` is None and `spec` does not select nodes in another way, on all nodes."""
    pool = pool or node or "fabric"
    if node:
        spec["nodeName"] = node
    elif not {"nodeSelector", "perDeviceNodeSelection"} & spec.keys():
        spec["allNodes"] = True
    pool_field = {"name": pool, "generation": generation, "resourceSliceCount": slices}
    spec = {"driver": driver, "pool": pool_field, "devices": devices, **spec}
    return manifest(DRA, "ResourceSlice", name or f"{pool}-{driver}", spec=spec)


def a_request(name="gpu", count=1, *selectors, device_class="gpu", **exactly):
    """A count of None is allocation mode All."""
    amount = {"allocationMode": "All"} if count is None else {"count": count}
    chosen = {"selectors": cel(*selectors)} if selectors else {}
    return {"name": name, "exactly": {"deviceClassName": device_class, **amount, **chosen, **exactly}}


def a_claim(name, *requests, namespace="default", uid=None, status=None, **devices):
    """One GPU, unless requests are given. Other keywords are fields of spec.devices."""
    spec = {"devices": {"requests": list(requests) or [a_request()], **devices}}
    return manifest(DRA, "ResourceClaim", name, namespace, uid=uid, spec=spec, **({"status": status} if status else {}))


def a_template(name, *requests, namespace="default", **devices):
    spec = a_claim(name, *requests, **devices)["spec"]
    return manifest(DRA, "ResourceClaimTemplate", name, namespace, spec={"spec": spec})


def allocated(node, *devices, request="gpu", driver=DRIVER):
    """The status of a claim that has these devices of a node's own pool."""
    results = [{"request": request, "driver": driver, "pool": node, "device": device} for device in devices]
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"allocation": {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [on_node]}}}
