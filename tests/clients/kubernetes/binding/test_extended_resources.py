import pytest

from moorage_kube.binding.extended_resources import request_mappings


def container(name, count, **fields):
    return {"name": name, "resources": {"requests": {"cpu": "1", "example.com/gpu": str(count)}}, **fields}


MAPPINGS = {
    "an init container borrows from one that has enough": (
        [container("init", 2)],
        [container("a", 1), container("b", 2)],
        {1: 1, 2: 2},
        [("init", 2), ("a", 1), ("b", 2)],
    ),
    "and gets what it lacks from a request of its own": (
        [container("init", 3)],
        [container("a", 2)],
        {1: 2, 0: 1},
        [("init", 1), ("init", 0), ("a", 1)],
    ),
    "but never from a sidecar that is running already": (
        [container("side", 1, restartPolicy="Always"), container("init", 1)],
        [container("a", 0)],
        {0: 1, 1: 1},
        [("side", 0), ("init", 1)],
    ),
}


@pytest.mark.parametrize(("starting", "running", "counts", "want"), MAPPINGS.values(), ids=MAPPINGS.keys())
def test_containers_are_mapped_to_the_requests_for_their_extended_resources(starting, running, counts, want):
    requests = [
        {"name": f"container-{index}-request-0", "exactly": {"count": count}} for index, count in counts.items()
    ]
    found = request_mappings(
        {"spec": {"initContainers": starting, "containers": running}}, {"spec": {"devices": {"requests": requests}}}
    )
    assert [(each["containerName"], int(each["requestName"].split("-")[1])) for each in found] == want
