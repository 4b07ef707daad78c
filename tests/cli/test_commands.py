import json
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import yaml

from moorage_cli import COMMANDS
from moorage_cli.output.text import format_quantity
from moorage_kube.api.kinds import KINDS
from moorage_server.manifests.objects import API_VERSIONS
from tests.clients.python.proxy import FaultyProxy
from tests.support.certificates import Certificates
from tests.support.objects import a_claim, a_node, a_pod, a_request, manifest
from tests.support.workers import WorkerProcess


def rows(result):
    return [re.split(r"\s{2,}", line.strip()) for line in result.stdout.splitlines()]


def test_reserve_renew_confirm_and_release(run, data):
    made = run("reserve -f examples/pods.yaml --owner me --ttl 1m30s")
    assert ["ml/trainer", "placed", "gpu-a2", "gpu-0, gpu-1"] in rows(made)
    reservation = re.search(r"Reserved as (\w+) until .* \(in 1m\d+s\)", made.stdout)[1]
    assert re.search(r"in (1h|59m)", run("renew --ttl 1h", reservation).stdout)
    run("confirm --pod ml/trainer", reservation)
    assert sorted(row[2:5] for row in rows(run("reservations --owner me"))[1:]) == [
        ["ml/chatbot", "mig-b2", "leased"],
        ["ml/trainer", "gpu-a2", "confirmed"],
    ]
    run("release", reservation)
    assert data("reservations") == {"reservations": []}
    assert "has ended" in run("reservations", reservation).stdout
    run("confirm", reservation, code=4)


def test_a_request_id_gives_the_first_answer_again(data):
    first, second = (data("reserve -f examples/pods.yaml --request-id once") for _ in range(2))
    assert first["reservationId"] == second["reservationId"]


def test_a_position_that_has_passed_is_a_failed_precondition(run):
    position = run("snapshot").stdout.split()[-1]
    run("reserve -f - --if-position", position, objects=a_pod("a"))
    run("reserve -f - --if-position", position, objects=a_pod("b"), code=4)


def test_replace_and_victims(run, data):
    first = data("reserve -f - --node cpu-b3", objects=a_pod("a", cpu="32"))
    run("reserve -f - --node cpu-b3", objects=a_pod("b", cpu="32"), code=1)
    run("reserve -f - --node cpu-b3 --replace", first["reservationId"], objects=a_pod("b", cpu="32"))
    run("reserve -f - --node gpu-a2 --victim ml/cache", objects=a_pod("c", memory="400Gi"))
    assert "waits for ml/cache" in run("reservations --pod c").stdout


def test_a_gang_stays_in_a_rack_and_a_minimum_count_is_success(run):
    assert (
        "The gang fits: 4 pods in rack-a."
        in run("allocate -f examples/gang.yaml --topology-key example.com/rack").stdout
    )
    refused = run("allocate -f examples/gang.yaml --gang --node gpu-a1", code=1).stdout
    assert all(text in refused for text in ("The gang does not fit", "it needs 4", "the next member"))
    run("allocate -f examples/gang.yaml --min-count 2 --node gpu-a1")


def test_chosen_devices_are_gathered_by_claim(run):
    flags = [f"--device=ml/trainer:gpu:gpu=gpu.example.com/gpu-a2/gpu-{index}" for index in (2, 3)]
    assert ["ml/trainer", "placed", "gpu-a2", "gpu-2, gpu-3"] in rows(run("allocate -f examples/pods.yaml", *flags))


def test_policy_candidates_and_nodes(run, data):
    answer = data("allocate -f - --policy pack --candidates 5 --node gpu-a2,cpu-b3", objects=a_pod("a"))
    candidates = answer["decisions"][0]["candidates"]
    assert {each["node"] for each in candidates} == {"gpu-a2", "cpu-b3"}
    assert "pack" in candidates[0]["parts"]
    run("allocate -f - --node", "", objects=a_pod("a"), code=1)


def test_a_pod_that_cannot_be_judged_has_its_own_exit_code(run):
    request = a_request("gpu", 1, 'device.attributes["gpu.example.com"].absent == 1', device_class="gpu.example.com")
    objects = [a_pod("a", claims=["c"]), a_claim("c", request), a_pod("big", cpu="999")]
    assert "default/a cannot be judged" in run("allocate -f -", objects=objects, code=3).stdout


@pytest.mark.parametrize(
    "command",
    ["allocate -f examples/pods.yaml", "snapshot", "get nodes", "reservations", "clusters", "why ml/cache"],
)
def test_a_dump_needs_no_server_and_leaves_no_file(run, command, monkeypatch, tmp_path_factory):
    served, folder = run(command).stdout, tmp_path_factory.mktemp("t")
    monkeypatch.setenv("MOORAGE_SERVER", f"unix:{folder}/nobody")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    offline = run(command, "--cluster-file", "examples/cluster.yaml").stdout
    if command == "clusters":
        assert "default" in offline.split()
    else:
        assert offline.partition("@")[0] == served.partition("@")[0]
    assert list(folder.iterdir()) == []


def test_dumps_add_up(run):
    words = "allocate -f examples/pods.yaml --cluster-file examples/cluster.yaml --cluster-file -"
    result = run(words, objects=[a_node("gpu-a2", unschedulable=True), manifest("v1", "Service", "s")], code=1)
    assert result.stderr.splitlines() == [
        "Skipped Node gpu-a2: a later copy in the same request is different, and replaced it",
        "Skipped Service s: its kind does not matter to placement",
    ]


def test_get_lists_filters_and_gives_what_apply_takes(run, data):
    assert [row[0] for row in rows(run("get no -l pool=gpu"))] == ["NAME", "gpu-a1", "gpu-a2", "gpu-b1"]
    assert data("get pod ml/cache")["spec"]["nodeName"] == "gpu-a2"
    assert data("apply -f -", objects=data("get ResourceSlices"))["unchanged"] == 5


def test_the_cli_knows_the_kinds_that_a_worker_stores():
    assert {kind: versions[0].rpartition("/")[0] for kind, versions in API_VERSIONS.items()} == KINDS


def test_delete_by_name_and_by_file(run, data):
    assert data("delete pod ml/embedder --uid other")["deleted"] == 0
    assert data("delete po cache absent -n ml")["deleted"] == 1
    assert data("delete -f -", objects=manifest("longhorn.io/v1", "Node", "gpu-a1"))["deleted"] == 0
    typed = {"apiVersion": "v1", "kind": "NodeList", "items": [{"metadata": {"name": "cpu-b3"}}]}
    assert data("delete -f -", objects=typed)["deleted"] == 1
    assert data("delete -f examples/cluster.yaml")["deleted"] == 21


def test_delete_refuses_an_alias_bomb_as_apply_does(run):
    levels = "".join(f"- &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(40))
    result = run("delete -f -", stdin=f"- &a0 [{json.dumps(a_node('cpu-b3'))}]\n{levels}", code=2)
    assert "standard input: YAML aliases expand" in result.stderr
    run("get node cpu-b3")


@pytest.mark.slow
def test_delete_takes_a_file_with_more_objects_than_one_request_may_hold(data):
    services = '{"apiVersion":"v1","kind":"Service","metadata":{"name":"s"}}\n' * 250_000
    assert data("delete -f -", stdin=services + json.dumps(a_node("cpu-b3")))["deleted"] == 1


@pytest.mark.parametrize("kind", ["PersistentVolumeClaim", "pvc", "StorageClasses", "csistoragecapacities"])
def test_a_kind_may_be_written_as_for_kubectl(data, kind):
    assert data("get", kind)["kind"] == "List"


def test_apply_says_what_it_skipped(run):
    result = run("apply -f -", objects=[a_pod("a"), manifest("v1", "Secret", "s", "ml")])
    assert "2 objects: 1 written, 0 unchanged, 1 skipped" in result.stdout
    assert result.stderr.startswith("Skipped Secret ml/s")


def test_snapshot_filters_and_shows_what_blocks_a_partition(run):
    shown = rows(run("snapshot --section devices --section nodes -l pool=inference"))
    assert shown[1][:4] == ["mig-b2", "8/32", "32Gi/256Gi", "1/110"]
    states = {row[2]: row[3] for row in shown if row[2:3] and row[2].startswith("gpu-0-")}
    assert states == {"gpu-0-7g": "blocked", "gpu-0-3g-0": "taken", "gpu-0-3g-1": "free"}


def test_watch_prints_the_commits_after_a_position(run):
    position = run("snapshot").stdout.split()[-1]
    run("reserve -f -", objects=a_pod("a"))
    run("delete pod a")
    assert "Hold of default/a ended" in run("watch --count 2 --after", position).stdout
    lines = run("watch --count 2 -o json --after", position).stdout.splitlines()
    assert [json.loads(line)["revision"] for line in lines] == ["2", "3"]


def test_configure_changes_only_what_is_given(run, data):
    run("configure --feature-gate DRAAdminAccess=false --mirror --mirror-kind nodes")
    settings = data("configure --silence-limit 2m")
    assert settings["mirror"] == {"enabled": True, "kinds": ["Node"], "silenceLimit": "120s", "enforceQueues": False}
    assert ["DRAAdminAccess", "off"] in rows(run("configure"))
    run("reserve -f examples/pods.yaml", code=4)
    run("configure --no-mirror")
    run("reserve -f examples/pods.yaml")


BAD_INPUT = {
    "missing file": ("apply -f absent.yaml", None, "absent.yaml: No such file"),
    "folder without manifests": ("apply -f tests/cli", None, "tests/cli: the folder holds no file"),
    "syntax": ("apply -f examples/pods.yaml -f -", "a: [", "standard input: the text is neither JSON nor YAML"),
    "syntax in a dump": ("why --cluster-file -", "a: [", "standard input: the text is neither"),
    "empty dump": ("why --cluster-file -", "", "standard input: there is no node, pod or other object"),
    "syntax in delete": ("delete -f -", "a: [", "standard input: the text is neither"),
    "depth in delete": ("delete -f -", "[" * 100_000, "nests more than 100 levels"),
    "quantity": ("allocate -f -", yaml.safe_dump(a_pod("a", memory="1GB")), "standard input: Pod default/a: spec"),
    "nothing to apply": ("apply -f -", "# empty", "there is no object"),
    "nothing to place": ("allocate -f -", "", "standard input: there is no pod"),
    "standard input twice": ("allocate -f - --cluster-file -", "", "only once"),
    "two sources": ("snapshot -s unix:nowhere --cluster-file examples/cluster.yaml", None, "not both"),
    "unknown cluster": ("snapshot --cluster absent", None, "absent"),
    "address": ("snapshot -s nowhere", None, "write HOST:PORT"),
    "duration": ("renew r --ttl soon", None, "such as 30s"),
    "huge duration": ("renew r --ttl 99999999999999h", None, "out of range"),
    "device": ("allocate -f examples/pods.yaml --device gpu-0", None, "POD:CLAIM:REQUEST"),
    "kind": ("get widgets", None, "one of CSIDriver, CSINode"),
    "absent object": ("get node absent", None, "there is no Node 'absent'"),
    "selector": ("snapshot -l a=(", None, "node_selector"),
    "bytes that are not text": ("release \udcff", None, "is not valid"),
    "gate": ("configure --feature-gate Nope=true", None, "is not a gate"),
    "delete of a whole kind": ("delete pods", None, "Give a KIND and names"),
    "command": ("alocate", None, "Did you mean 'allocate'"),
}


@pytest.mark.parametrize(("command", "stdin", "message"), BAD_INPUT.values(), ids=BAD_INPUT.keys())
def test_bad_input_exits_with_2_and_says_what_is_wrong(run, command, stdin, message):
    result = run(command, stdin=stdin, code=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_an_unreachable_server_has_its_own_exit_code_and_advice(run, tmp_path):
    result = run(f"reserve -f examples/pods.yaml -s unix:{tmp_path}/nobody", code=5)
    assert all(text in result.stderr for text in ("cannot reach", "moorage serve", "--request-id"))


def test_a_worker_that_is_not_serving_is_told_from_one_that_is_absent(run, worker):
    with FaultyProxy(worker.address) as proxy:
        proxy.report_unhealthy()
        assert "is not serving" in run(f"clusters -s {proxy.address}", code=5).stderr


def test_tls_and_tokens(run, worker, tmp_path, monkeypatch):
    files = Certificates(tmp_path)
    monkeypatch.setenv("MOORAGE_TOKEN", "from-environment")
    with FaultyProxy(worker.address, files) as proxy:
        words = f"clusters -s {proxy.address} --tls-ca {files.ca}"
        words += f" --tls-client-cert {files.client_cert} --tls-client-key {files.client_key}"
        run(words)
        assert proxy.metadata["authorization"] == "Bearer from-environment"
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
            (tmp_path / "token").write_text(f"in-{encoding}\r\n", encoding)
            run(words, "--token-file", tmp_path / "token")
            assert proxy.metadata["authorization"] == f"Bearer in-{encoding}"
        for status, code in ((grpc.StatusCode.PERMISSION_DENIED, 6), (grpc.StatusCode.INTERNAL, 7)):
            proxy.refuse("ListClusters", status)
            run(words, code=code)


@pytest.mark.parametrize(
    ("resource", "number", "want"),
    [("cpu", 1500, "1500m"), ("cpu", 2000, "2"), ("memory", 3 << 29, "1.5Gi"), ("x/gpu", 2048, "2048")],
)
def test_amounts(resource, number, want):
    assert format_quantity(resource, number) == want


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(run, name):
    assert f"Usage: moorage {name}" in run(name, "--help").stdout


def test_the_manual_names_every_option_of_its_commands(run):
    manual = Path("docs/reference/cli.md").read_text()
    for name in (
        "why",
        "allocate",
        "reserve",
        "renew",
        "reservations",
        "delete",
        "get",
        "snapshot",
        "watch",
        "configure",
    ):
        options = re.findall(r"^  (?:-\w, )?(--[-\w]+)", run(name, "--help").stdout, re.MULTILINE)
        assert [option for option in options if option not in manual] == []


def test_help_loads_neither_grpc_nor_rich():
    script = "import sys; from moorage_cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"click", "grpc", "rich", "numpy"}.intersection(loaded) == {"click"}


def test_commands_that_may_parse_a_file_do_not_load_the_server_until_then():
    script = "import sys, moorage_cli.commands.objects, moorage_cli.commands.scale_up; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"moorage_cli", "moorage_server", "kubernetes"}.intersection(loaded) == {"moorage_cli"}


def test_completion(run, monkeypatch):
    assert "_MOORAGE_COMPLETE" in run("completion zsh").stdout
    monkeypatch.setenv("_MOORAGE_COMPLETE", "bash_complete")
    for typed, want in (("moorage rel", "plain,release"), ("moorage allocate -f - --policy pa", "plain,pack")):
        monkeypatch.setenv("COMP_WORDS", typed)
        monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
        assert run("").stdout.split() == [want]


def test_a_real_worker_with_tls_and_roles(run, tmp_path, monkeypatch):
    files, token = Certificates(tmp_path), "a-token-of-some-length"
    callers = [{"name": "reader", "token": token, "roles": {"*": "read"}}]
    (tmp_path / "access.json").write_text(json.dumps({"callers": callers}))
    flags = ["--tls-cert", files.server_cert, "--tls-key", files.server_key, "--access-file", tmp_path / "access.json"]
    with WorkerProcess("memory", *flags) as secured:
        where = f"-s {secured.address} --tls-ca {files.ca}"
        run(f"clusters {where}", code=6)
        monkeypatch.setenv("MOORAGE_TOKEN", token)
        assert run(f"clusters {where}").stdout == "default\n"
        run(f"apply -f examples/cluster.yaml {where}", code=6)
