import hashlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2

from moorage.v1 import cluster_pb2
from moorage_server.commit.clusters import Clusters
from moorage_server.rpc.middleware.access import AccessFile, Caller
from moorage_server.rpc.middleware.calls import AccessRole, needs
from moorage_server.rpc.middleware.handlers import Middleware
from moorage_server.worker.options import CannotStart
from moorage_server.worker.server import services
from moorage_store import open_store
from tests.e2e.operations.helpers import Api, manifests, refusal, status
from tests.support.objects import a_node, a_pod
from tests.support.servers import Certificates, wait_until
from tests.support.workers import running_worker

SECRET = "hunter2-hunter2-hunter2"
SERVED = services(Clusters(open_store("memory")))
METHODS = {method.name: method for service in SERVED for method in service.methods}
WRITERS = {
    **dict.fromkeys(["Apply", "Delete", "Sync", "Configure", "Heartbeat"], "admin"),
    **dict.fromkeys(["Reserve", "Confirm", "Release", "Renew", "TakeOver", "HoldRoom"], "reserve"),
}


def token(name):
    return f"{name}-0123456789abcdef"


def write_callers(path, *more, **roles):
    callers = [{"name": name, "token": token(name), "roles": given} for name, given in roles.items()]
    path.write_text(json.dumps({"callers": [*callers, *more]}, indent="\t"))
    return path


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    hashed = {"name": "hashed", "token_sha256": hashlib.sha256(b"short").hexdigest(), "roles": {"prod": "read"}}
    path = write_callers(
        tmp_path_factory.mktemp("access") / "access.json",
        hashed,
        root={"*": "admin"},
        most={"*": "read", "secret": "none"},
        nobody={},
        **{role: {"prod": role} for role in ("read", "reserve", "admin")},
    )
    with running_worker(access_file=path) as running:
        with Api(running.address, token("root")) as api:
            for cluster in ("prod", "secret"):
                api.apply(a_node("n"), cluster=cluster)
        yield running


def first_reply(address, bearer, method, cluster):
    request = message_factory.GetMessageClass(method.input_type)()
    if method.input_type.fields:
        (request.begin if method.client_streaming else request).cluster = cluster
    with Api(address, bearer) as api:
        call = api.channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
        return status(lambda: next(call(request.SerializeToString(), **api.how)))


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"ListClusters"}))
def test_each_method_needs_its_role_in_the_cluster_that_it_names(worker, name):
    roles = ["read", "reserve", "admin"]
    denied = [
        role for role in roles if first_reply(worker.address, token(role), METHODS[name], "prod") == "PERMISSION_DENIED"
    ]
    assert denied == roles[: roles.index(WRITERS.get(name, "read"))]
    for other in ("secret", ""):
        assert first_reply(worker.address, token("admin"), METHODS[name], other) == "PERMISSION_DENIED"
    assert first_reply(worker.address, None, METHODS[name], "prod") == "UNAUTHENTICATED"


@pytest.mark.parametrize("header", ["Bearer", "Bearer ", f"Bearer {SECRET}", f"Basic {token('root')}", token("root")])
def test_a_wrong_token_is_refused_and_not_repeated(worker, header, caplog):
    with Api(worker.address) as api:
        api.how["metadata"] = [("authorization", header)]
        code, details = refusal(api.list_clusters)
    assert code == "UNAUTHENTICATED"
    assert not any(secret in details + caplog.text for secret in (SECRET, token("root")))


def test_a_token_may_be_stored_as_its_hash_which_is_no_token_itself(worker):
    with Api(worker.address, "short") as api, Api(worker.address, hashlib.sha256(b"short").hexdigest()) as thief:
        assert api.describe("prod").revision
        assert status(thief.describe, "prod") == "UNAUTHENTICATED"


@pytest.mark.parametrize(
    ("caller", "shown"),
    [("root", ["default", "prod", "secret"]), ("most", ["default", "prod"]), ("read", ["prod"]), ("nobody", [])],
)
def test_list_clusters_shows_only_what_the_caller_may_read(worker, caller, shown):
    with Api(worker.address, token(caller)) as api:
        assert api.list_clusters() == shown


def test_a_denial_does_not_tell_whether_the_cluster_exists(worker):
    with Api(worker.address, token("read")) as api:
        real, absent = refusal(api.describe, "secret"), refusal(api.describe, "absent")
    assert real == (absent[0], absent[1].replace("absent", "secret"))
    assert real[1] == "Describe needs the read role in cluster 'secret', which caller 'read' does not have"
    assert "absent" not in {cluster.name for cluster in worker.clusters.in_memory()}


def test_a_sync_cannot_move_to_another_cluster(worker):
    with Api(worker.address, token("admin")) as api:
        stream, send = api.sync("prod")
        send(begin={"cluster": "secret", "kinds": ["Node"]})
        assert status(next, stream) == "INVALID_ARGUMENT"


def test_health_needs_no_token_but_reflection_does(worker):
    with Api(worker.address) as api:
        assert api.health() == "SERVING"
        reflect = api.channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        assert status(next, reflect(iter([b""]))) == "UNAUTHENTICATED"


def test_a_changed_file_takes_effect_and_ends_the_streams_that_lost_access(tmp_path, caplog):
    path = write_callers(tmp_path / "access.json", old={"*": "admin"}, demoted={"*": "admin"})
    with (
        running_worker(access_file=path) as worker,
        Api(worker.address, token("old")) as old,
        Api(worker.address, token("demoted")) as demoted,
        Api(worker.address, token("new")) as new,
    ):
        watch, (sync, send) = old.watch(), demoted.sync()
        before = old.describe().revision
        path.write_text(f"callers: [{SECRET}")
        wait_until(lambda: "the last good one stays in force" in caplog.text)
        assert (status(old.describe), status(new.describe)) == ("OK", "UNAUTHENTICATED")

        write_callers(path, new={"*": "read"}, demoted={"*": "read"})
        wait_until(lambda: status(new.describe) == "OK")
        send(page={"manifests": manifests(a_node("n"))})
        assert (status(list, watch), status(next, sync)) == ("UNAUTHENTICATED", "PERMISSION_DENIED")
        assert new.describe().revision == before
    assert SECRET not in caplog.text


BAD_FILES = {
    "empty": ("", "one key, callers"),
    # The line is taken from the YAML parser's message, so this case fails if that wording changes.
    "bad syntax": (f'callers:\n- token: "{SECRET}', "not YAML or JSON at line"),
    "not text": ("\udcff", "not YAML or JSON"),
    "token as a key": (f"callers: [{{name: a, {SECRET}: x, roles: {{}}}}]", "callers[0]: give name, roles and one"),
    "two credentials": (f"callers: [{{name: a, token: {SECRET}, certificate: a, roles: {{}}}}]", "one of token"),
    "no roles": (f"callers: [{{name: a, token: {SECRET}}}]", "give name, roles"),
    "unknown role": (f"callers: [{{name: a, token: {SECRET}, roles: {{p: {SECRET}}}}}]", "none, read, reserve, admin"),
    "short token": ("callers: [{name: a, token: abc, roles: {}}]", "16 to 4,096"),
    "numeric token": ("callers: [{name: a, token: 12345678901234567, roles: {}}]", "write it in quotes"),
    "token as a hash": (f"callers: [{{name: a, token_sha256: {SECRET}, roles: {{}}}}]", "64 hexadecimal digits"),
    "hash of nothing": (f"callers: [{{name: a, token_sha256: {hashlib.sha256().hexdigest()}, roles: {{}}}}]", "empty"),
    "one token twice": (f"callers: [&a {{name: a, token: {SECRET}, roles: {{}}}}, *a]", "callers[1]: an earlier"),
}


@pytest.mark.parametrize(("text", "words"), BAD_FILES.values(), ids=BAD_FILES.keys())
def test_a_bad_access_file_is_refused_without_quoting_it(tmp_path, text, words):
    (path := tmp_path / "access.yaml").write_text(text, errors="surrogateescape")
    with pytest.raises(CannotStart) as caught:
        AccessFile(path)
    assert words in str(caught.value)
    assert SECRET not in str(caught.value)


SAVED_FILES = {
    "YAML": f"callers:\r\n- name: zoë\r\n  token: {SECRET}\r\n  roles: {{prod: read}}\r\n",
    "JSON with tabs": "\t"
    + json.dumps({"callers": [{"name": "zoë", "token": SECRET, "roles": {"prod": "read"}}]}, indent="\t"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", SAVED_FILES.values(), ids=SAVED_FILES.keys())
def test_an_access_file_reads_the_same_in_every_unicode_encoding(tmp_path, text, encoding):
    (path := tmp_path / "access").write_bytes(text.encode(encoding))
    context = SimpleNamespace(metadata=[("authorization", f"Bearer {SECRET}")])
    assert AccessFile(path).callers.identify(context) == Caller("zoë", {"prod": AccessRole.READ})


def test_a_method_without_a_role_or_a_request_without_a_cluster_fails_at_start():
    class Unmarked:
        def apply(self, request, call):
            return cluster_pb2.ApplyResponse()

    class Nowhere:
        check = needs(AccessRole.READ)(lambda *_: health_pb2.HealthCheckResponse())

    middleware = Middleware(
        None, access_file=None, search_seconds=1, max_requests=1, max_streams=1, max_message_bytes=1
    )
    with pytest.raises(TypeError, match=r"Unmarked\.apply does not say who may call it"):
        middleware.handlers_for(METHODS["Apply"].containing_service, Unmarked())
    with pytest.raises(TypeError, match="HealthCheckRequest names no cluster"):
        middleware.handlers_for(health_pb2.DESCRIPTOR.services_by_name["Health"], Nowhere())


def trusting(authority, cert=None, key=None):
    return grpc.ssl_channel_credentials(*(path and Path(path).read_bytes() for path in (authority, key, cert)))


def health_with(address, credentials):
    with Api(address, credentials=credentials) as api:
        return status(api.health)


def tls_of(certificates):
    return {"tls_cert": Path(certificates.server_cert), "tls_key": Path(certificates.server_key)}


def test_tls_refuses_plain_text_and_takes_a_renewed_certificate_once_its_key_has_come(tmp_path):
    old, new = Certificates(tmp_path / "old"), Certificates(tmp_path / "new")
    with running_worker(**tls_of(old)) as worker:
        assert health_with(worker.address, None) == "UNAVAILABLE"
        assert health_with(worker.address, trusting(new.ca)) == "UNAVAILABLE"
        shutil.copy(new.server_cert, old.server_cert)
        assert health_with(worker.address, trusting(old.ca)) == "OK"
        shutil.copy(new.server_key, old.server_key)
        assert health_with(worker.address, trusting(new.ca)) == "OK"


def test_mutual_tls_demands_a_certificate_whose_name_may_have_roles(tmp_path):
    ours, theirs = Certificates(tmp_path / "ours", "scheduler"), Certificates(tmp_path / "theirs", "scheduler")
    named = {"name": "scheduler", "certificate": "scheduler", "roles": {"default": "reserve"}}
    path = write_callers(tmp_path / "access.json", named, root={"*": "admin"})
    scheduler, stranger = trusting(ours.ca, ours.client_cert, ours.client_key), trusting(ours.ca, *ours.issue("other"))
    with running_worker(**tls_of(ours), tls_client_ca=Path(ours.ca), access_file=path) as worker:
        assert health_with(worker.address, trusting(ours.ca)) == "UNAVAILABLE"
        assert health_with(worker.address, trusting(ours.ca, theirs.client_cert, theirs.client_key)) == "UNAVAILABLE"
        for bearer, credentials, want in [
            (None, scheduler, ["OK", "PERMISSION_DENIED"]),
            (SECRET, scheduler, ["UNAUTHENTICATED"] * 2),
            (None, stranger, ["UNAUTHENTICATED"] * 2),
            (token("root"), stranger, ["OK"] * 2),
        ]:
            with Api(worker.address, bearer, credentials) as api:
                assert [status(api.reserve, a_pod("p")), status(api.apply, a_node("n"))] == want


def test_tls_files_that_cannot_work_are_refused_at_start(tmp_path):
    made = Certificates(tmp_path)
    for options, words in [
        ({"tls_client_ca": Path(made.ca)}, "give both --tls-cert and --tls-key"),
        (tls_of(made) | {"tls_key": Path(made.client_key)}, "are not a certificate and its unencrypted key"),
        (tls_of(made) | {"tls_key": tmp_path / "absent"}, "cannot read the key"),
        (tls_of(made) | {"tls_client_ca": Path(made.server_key)}, "holds no certificate of an authority"),
    ]:
        with pytest.raises(CannotStart, match=words):
            running_worker(**options)
