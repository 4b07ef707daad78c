"""tools/compare_schema.py, on a small made-up release and on the schema of a real API server."""

import json
import sys

import pytest

from moorage_server.manifests import POD_SPEC_FIELDS, Treatment
from tests.manual.pages import run
from tests.support.control_plane import ControlPlane
from tools.api_schema import read_kinds
from tools.compare_schema import Verdict, compare

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def fields(**properties):
    return {"type": "object", "properties": properties}


def list_of(**properties):
    return {"type": "array", "items": fields(**properties)}


def kind(name, api_version, **properties):
    group, _, version = api_version.rpartition("/")
    names = [{"group": group, "version": version, "kind": name}]
    return {
        f"{api_version.replace('/', '.')}.{name}": fields(**properties) | {"x-kubernetes-group-version-kind": names}
    }


def release(path, new):
    """Writes a schema. If `new`, it has fields, values and kinds that Moorage cannot know."""

    def added(**properties):
        return properties if new else {}

    mode = TEXT | {"enum": ["Immediate", *(["Sometimes"] if new else [])]}
    future = TEXT | {"description": "Comes in\na later release."}
    port = list_of(hostPort=NUMBER, **added(future=fields(inner=TEXT)))
    definitions = {
        **kind("Pod", "v1", spec=fields(hostname=TEXT, containers=list_of(ports=port))),
        **kind("StorageClass", "storage.k8s.io/v1", volumeBindingMode=mode, **added(provisioners=TEXT)),
        **kind("Namespace", "v1", status=fields(phase=TEXT, **added(future={"$ref": "#/definitions/Tree"}))),
        **kind("PersistentVolume", "v1", spec=fields(nfs=fields(server=TEXT, **added(future=future)))),
        **kind("Service", "v1"),
        "Tree": fields(branch={"$ref": "#/definitions/Tree"}),
    }
    if new:
        definitions |= kind("Node", "v2") | kind("Rack", "scheduling.k8s.io/v1")
    path.write_text(json.dumps({"definitions": definitions}))
    return path


def tool(*arguments):
    return run([sys.executable, "-m", "tools.compare_schema", *map(str, arguments)])


def verdicts(*files):
    return {(each.kind, ".".join(each.path)): each.verdict for each in compare(read_kinds(files))}


def test_only_what_a_release_adds_is_listed_with_what_moorage_does_about_it(tmp_path):
    done = tool(release(tmp_path / "new", True), "--since", release(tmp_path / "old", False), "--describe")
    assert (done.returncode, done.stdout.splitlines()) == (
        0,
        [
            "ignored    Namespace (v1) status.future",
            # A volume's source is kept whole as text, which does not count as reading its fields.
            "ignored    PersistentVolume (v1) spec.nfs.future",
            "           Comes in a later release.",
            "refused    Pod (v1) spec.containers[].ports[].future",
            "refused    StorageClass (v1) provisioners",
            "refused    StorageClass (v1) volumeBindingMode=Sometimes",
            "skipped    Rack (v1)",
            "unknown    Node (v2)",
        ],
    )


def test_fields_that_are_read_are_told_apart_from_those_that_are_only_listed(tmp_path):
    found = verdicts(release(tmp_path / "schema", False))
    assert found["Pod", "spec.containers.[].ports.[].hostPort"] is Verdict.READ
    assert found["Pod", "spec.hostname"] is Verdict.IRRELEVANT
    assert found["Namespace", "status.phase"] is Verdict.IGNORED
    assert found["Service", ""] is Verdict.SKIPPED


@pytest.mark.parametrize(("text", "problem"), [("kind: Pod", "as JSON"), ('{"paths": {}}', "no Kubernetes kinds")])
def test_a_file_that_is_not_a_schema_is_refused(tmp_path, text, problem):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=problem):
        read_kinds([tmp_path / "file"])


@pytest.mark.slow
def test_the_schema_of_a_real_api_server(tmp_path):
    v2, v3 = tmp_path / "v2.json", tmp_path / "v3.json"
    with ControlPlane(tmp_path, controllers=False) as plane:
        v2.write_text(plane.kubectl("get", "--raw", "/openapi/v2").stdout)
        v3.write_text(plane.kubectl("get", "--raw", "/openapi/v3/api/v1").stdout)
    found = verdicts(v2)

    assert [key for key, verdict in found.items() if verdict is Verdict.UNKNOWN] == []
    # matchFields shares its type with matchExpressions, but the API server allows it only In and NotIn.
    assert [key for key, verdict in found.items() if verdict is Verdict.REFUSED and "matchFields" not in key[1]] == []
    in_spec = {
        (path.split(".")[1], verdict)
        for (kind, path), verdict in found.items()
        if kind == "Pod" and path.startswith("spec.")
    }
    evaluated = {name for name, _ in in_spec if POD_SPEC_FIELDS[name] is Treatment.EVALUATED}
    assert len(evaluated) > 15
    assert evaluated <= {name for name, verdict in in_spec if verdict is Verdict.READ}
    assert found["Pod", "spec.dnsPolicy"] is Verdict.IRRELEVANT
    assert found["Pod", "status.podIP"] is Verdict.IGNORED
    assert found["Pod", "status.containerStatuses.[].allocatedResources"] is Verdict.READ
    assert found["ResourceSlice", "spec.devices.[].capacity.[*].requestPolicy.validRange.step"] is Verdict.READ
    assert found["ResourceSlice", "spec.devices.[].nodeSelector"] is Verdict.READ
    assert found["Job", "spec.parallelism"] is Verdict.READ

    def pod_fields(found):
        return {path: verdict for (kind, path), verdict in found.items() if kind == "Pod" and "=" not in path}

    assert pod_fields(verdicts(v3)) == pod_fields(found)
