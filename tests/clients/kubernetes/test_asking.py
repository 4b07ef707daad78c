"""Questions about a live cluster, and about dumps of it, with no server."""

import codecs
import json
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from moorage_cli import main
from tests.clients.kubernetes.helpers import ONE_PLANE, Sandbox
from tests.support.objects import a_request, allocated, manifest

pytestmark = ONE_PLANE

DUMPED = "nodes,namespaces,pods,deviceclasses,resourceslices,resourceclaims,resourceclaimtemplates"


def run(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), prog_name="moorage", catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def busy(plane):
    """One node with two GPUs, of which one is taken, and a pod that wants both."""
    sandbox = Sandbox(plane)
    sandbox.scheduler, node = "nobody", f"{sandbox.name}-a"
    plane.create(*sandbox.node("a", 2), taken := sandbox.claim("taken"), sandbox.claim("both", a_request(count=2)))
    plane.patch(taken, {"status": allocated(node, "gpu-0")}, "/status")
    tricky = {"note": "naïve — 🚢\nsecond line", "yes": "no", "octal": "0755", "when": "2026-01-01"}
    plane.create(sandbox.pod("holder", claims=["taken"], nodeName=node), sandbox.claim("one"))
    plane.create(sandbox.pod("greedy", claims=["both"], annotations=tricky), sandbox.pod("modest", claims=["one"]))
    return sandbox


def answers(sandbox, *source):
    why = json.loads(run("why", "-n", sandbox.name, "-o", "json", *source, code=1).stdout)
    return why["decisions"]


def test_why_live_explains_a_pending_gpu_pod_with_the_mirror_s_rights(plane, busy, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig_of("moorage", "moorage-sync")))
    output = run("why", "--live", f"{busy.name}/greedy", code=1).stdout
    assert f"{busy.name}-a" in output
    assert "wants 2 devices: of 2 here, 2 match, 1 is free" in output
    assert f"held by {busy.name}/holder" in output
    assert "fits now" in run("why", "--context", "test", f"{busy.name}/modest").stdout


def test_why_live_judges_a_suspended_job_from_its_manifest(plane, busy):
    template = {"spec": {**busy.pod("any", claims=["both"])["spec"], "restartPolicy": "Never"}}
    plane.create(manifest("batch/v1", "Job", "queued", busy.name, spec={"suspend": True, "template": template}))
    source = ("-n", busy.name, "--kubeconfig", plane.kubeconfig)
    assert f"held by {busy.name}/holder" in run("why", "job/queued", *source, code=1).stdout
    assert "there is no JobSet" in run("why", "jobset/queued", *source, code=2).stderr


def test_dumps_in_every_form_give_the_answers_of_the_live_cluster(plane, busy, tmp_path):
    live = answers(busy, "--kubeconfig", plane.kubeconfig)
    assert [each["outcome"] for each in live] == ["OUTCOME_UNSCHEDULABLE", "OUTCOME_PLACED"]
    texts = {form: plane.kubectl("get", DUMPED, "-A", "-o", form).stdout for form in ("yaml", "json")}
    documents = [yaml.safe_dump(each) for each in json.loads(texts["json"])["items"]]
    variants = {
        "empty documents": f"---\n---\n{texts['yaml']}---\n\n---\n".encode(),
        "comments": ("# A dump\n" + texts["yaml"].replace("\n- apiVersion", "\n# next\n- apiVersion")).encode(),
        "a document each": "--- # next\n".join(documents).encode(),
    }
    for form, text in texts.items():
        variants[form] = text.encode()
        variants[f"{form} with a byte order mark"] = text.encode("utf-8-sig")
        variants[f"{form} with CRLF"] = text.replace("\n", "\r\n").encode()
        variants[f"{form} from PowerShell"] = codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le")
        variants[f"{form} in big-endian UTF-16"] = codecs.BOM_UTF16_BE + text.encode("utf-16-be")
    for name, data in variants.items():
        (tmp_path / "dump").write_bytes(data)
        assert answers(busy, "--cluster-file", tmp_path / "dump") == live, name


def test_live_names_every_kind_that_the_caller_may_not_list(plane, sandbox):
    plane.create(manifest("v1", "ServiceAccount", "powerless", sandbox.name))
    error = run("why", "--kubeconfig", plane.kubeconfig_of(sandbox.name, "powerless"), code=6).stderr
    assert "does not let you list Namespace, Node, " in error
    assert "ResourceClaim, Pod across" in error


NO_SERVER = "{current-context: c, contexts: [{name: c, context: {cluster: k}}], clusters: [{name: k, cluster: {}}]}"
BAD_KUBECONFIGS = {
    "absent": (None, "there is no kubeconfig at"),
    "empty": ("", "is empty"),
    "not YAML": ("users: [{token: hush", "cannot be read as a kubeconfig"),
    "no server": (NO_SERVER, "has no server"),
    "no such context": (NO_SERVER.replace("current-context: c", "current-context: other"), "with name other"),
}


@pytest.mark.parametrize(("text", "complaint"), BAD_KUBECONFIGS.values(), ids=BAD_KUBECONFIGS.keys())
def test_a_bad_kubeconfig_is_named_and_never_quoted(tmp_path, monkeypatch, text, complaint):
    if text is not None:
        (tmp_path / "config").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    error = run("why", "--live", code=2).stderr
    assert complaint in error
    assert str(tmp_path / "config") in error
    assert "hush" not in error


@pytest.mark.parametrize("words", ["why --live", "sync", "schedule"])
def test_without_the_extra_a_command_says_how_to_install_it(tmp_path, monkeypatch, words):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    monkeypatch.setenv("MOORAGE_SERVER", f"unix:{tmp_path}/socket")
    assert "pip install 'moorage[kubernetes]'" in run(*words.split(), code=2).stderr


def test_live_excludes_the_other_sources(tmp_path):
    assert "only one of" in run("why", "--live", f"--server=unix:{tmp_path}/socket", code=2).stderr


def test_the_table_of_kinds_imports_without_the_extra_or_any_slow_library():
    code = "import sys; from moorage_kube.api.kinds import KINDS; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "moorage_kube.api.kinds" in loaded
    assert {"kubernetes", "urllib3", "grpc", "msgspec", "moorage"}.isdisjoint(loaded)
