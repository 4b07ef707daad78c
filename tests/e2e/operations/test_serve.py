import gc
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import weakref
from dataclasses import fields
from pathlib import Path

import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from moorage.v1 import decision_pb2
from moorage_cli import main
from moorage_cli.commands.serve import serve
from moorage_server.worker import garbage_collection, logs
from moorage_server.worker.options import CannotStart, WorkerOptions
from moorage_server.worker.serve import log_listening
from moorage_store import StoreOptions
from tests.e2e.operations.helpers import Api, Scraper, log_of, logged, refusal, slow_cluster, slow_demand, status
from tests.support.objects import a_node, a_pod
from tests.support.paths import ROOT
from tests.support.servers import HOST, RedisServer, free_port, listening, program, wait_until
from tests.support.workers import WorkerProcess, running_worker

PASSWORD = "hunter2-of-redis"
SERVICES = ("", "moorage.v1.ClusterService", "moorage.v1.PlacementService")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux spreads a shared port's connections")


@pytest.fixture
def options_for(monkeypatch):
    """What `serve` would run a worker with."""
    monkeypatch.setattr(logs, "configure", lambda _: None)

    def parse(*flags, **env):
        given = []
        monkeypatch.setattr("moorage_server.worker.serve.serve_alone", lambda options, _: given.append(options))
        result = CliRunner().invoke(serve, flags, env=env)
        assert result.exit_code == 0, result.output
        return given[0]

    return parse


def test_the_defaults_are_the_workers_own_and_listen_on_loopback(options_for):
    assert options_for() == WorkerOptions(listen="127.0.0.1:50051")


def test_every_setting_comes_by_flag_or_by_environment(options_for, tmp_path):
    (secret := tmp_path / "secret").write_text(PASSWORD + "\n")
    values = {"duration": "7s", "integer range": "7", "file": str(secret), "text": "x"}
    settings = {
        option.opts[0]: values[option.type.name]
        for option in serve.params
        if option.type.name in values and option.name != "workers"
    }
    by_flag = options_for("--store-wait-fsync", *(f"{flag}={value}" for flag, value in settings.items()))
    variables = {"MOORAGE" + flag[1:].upper().replace("-", "_"): value for flag, value in settings.items()}
    assert options_for(MOORAGE_STORE_WAIT_FSYNC="true", **variables) == by_flag

    def untouched(options, default):
        return [each.name for each in fields(options) if getattr(options, each.name) == getattr(default, each.name)]

    assert untouched(by_flag, WorkerOptions()) + untouched(by_flag.store_options, StoreOptions()) == ["shares_port"]
    assert (by_flag.store_options.password, by_flag.store_options.log_bytes) == (PASSWORD, 7 << 20)
    assert options_for(MOORAGE_SENTINEL_PASSWORD=PASSWORD).store_options.sentinel_password == PASSWORD


def test_the_manual_names_every_flag():
    manual = (ROOT / "docs/reference/cli.md").read_text()
    assert [option.opts[0] for option in serve.params if f"`{option.opts[0]}`" not in manual] == []


BAD_STARTS = {
    "unknown flag": (["--lissen=x"], "--listen"),
    "bad number": (["--workers=0"], "0 is not in the range"),
    "bad duration": (["--search-time=soon"], "a duration such as 30s"),
    "zero duration": (["--store-timeout=0"], "0s is out of range"),
    "no host": (["--listen=:50051"], "write HOST:PORT"),
    "no such port": (["--listen=127.0.0.1:65536"], "write HOST:PORT"),
    "busy port": (["--listen={busy}"], "already in use"),
    "busy shared port": (["--listen={busy}", "--workers=2", "--store=sqlite:///db"], "already in use"),
    "busy metrics port": (["--metrics-listen={busy}"], "already in use"),
    "no folder for the socket": (["--listen=unix:absent/socket"], "No such file or directory"),
    "no folder for the store": (["--store=sqlite:///absent/db"], "absent/db"),
    "bad store": ([f"--store=redis://:{PASSWORD}/@host"], "the store URL is not understood"),
    "store without its flag": ([f"redis://:{PASSWORD}@host"], "redis://:***@host"),
    "no password file": (["--store-password-file=absent"], "cannot read the password file 'absent'"),
    "no access file": (["--access-file=absent"], "cannot read the access file 'absent'"),
    "workers in memory": (["--workers=2"], "cannot share a store in memory"),
    "workers that cannot start": (["--workers=2", "--store=sqlite:///db", "--access-file=absent"], "the access file"),
}


@pytest.mark.parametrize(("flags", "words"), BAD_STARTS.values(), ids=BAD_STARTS.keys())
def test_a_bad_start_is_one_clear_line(flags, words, tmp_path, monkeypatch, capfd):
    # These three would change the whole of the test's own process.
    monkeypatch.setattr(logs, "configure", lambda _: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    monkeypatch.chdir(tmp_path)
    with socket.create_server((HOST, 0), reuse_port=True) as busy, pytest.raises(SystemExit, match="2"):
        main(["serve", "--store=memory", f"--listen={HOST}:0", *filled(flags, busy)])
    (line,) = "".join(capfd.readouterr()).splitlines()
    assert line.startswith("Error: ")
    assert words in line
    assert PASSWORD not in line


def filled(flags, busy):
    return [flag.format(busy=f"{HOST}:{busy.getsockname()[1]}") for flag in flags]


def test_a_running_workers_unix_socket_is_not_taken_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with running_worker(listen="unix:socket") as worker, Api(worker.address) as api:
        with pytest.raises(CannotStart, match="already in use"):
            running_worker(listen="unix:socket")
        assert api.health() == "SERVING"


@pytest.mark.parametrize(
    ("address", "options", "missing"),
    [
        ("127.0.0.1:1", {}, []),
        ("[::1]:1", {}, []),
        ("unix:/a", {}, []),
        ("0.0.0.0:1", {}, ["TLS", "tokens"]),
        ("[::]:1", {"tls_cert": "a"}, ["tokens"]),
        ("0.0.0.0:1", {"access_file": "a"}, ["TLS"]),
        ("0.0.0.0:1", {"tls_cert": "a", "tls_client_ca": "b"}, []),
    ],
)
def test_listening_beyond_loopback_unprotected_is_warned_of(address, options, missing, caplog):
    log_listening(WorkerOptions(**options), address, None, 1)
    assert [word for word in ("TLS", "tokens") if f"without {word}" in caplog.text] == missing


def test_it_starts_without_redis_and_its_health_follows_the_store():
    with RedisServer(password=PASSWORD) as redis:
        redis.kill()
        flags = ["--store-retry-time=0", "--log-level=debug"]
        with WorkerProcess(redis.url, *flags) as worker, Api(worker.address) as api:
            assert {api.health(service) for service in SERVICES} == {"NOT_SERVING"}
            code, details = refusal(api.apply, a_node("n"))
            assert code == "UNAVAILABLE"

            redis.start()
            wait_until(lambda: {api.health(service) for service in SERVICES} == {"SERVING"})
            assert api.apply(a_node("n")).written == 1
            wait_until(lambda: logged(worker, "Redis does not persist"))

            redis.kill()
            wait_until(lambda: {api.health(service) for service in SERVICES} == {"NOT_SERVING"})
            assert len(logged(worker, "the store is unavailable")) == 2
            assert status(api.health, "other") == "NOT_FOUND"
            assert PASSWORD not in worker.output() + details


def test_shutdown_reports_not_serving_ends_streams_and_lets_calls_finish():
    metrics = f"{HOST}:{free_port()}"
    with WorkerProcess("memory", "--search-time=1s", "--metrics-listen", metrics) as worker, Api(worker.address) as api:
        api.apply(*slow_cluster())
        health = api.health_service.Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        watch, (sync, _), search = api.watch(), api.sync(), api.start_reserving(*slow_demand())
        wait_until(lambda: Scraper(metrics)("moorage_calls_in_progress", kind="requests"))

        worker.popen.terminate()
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
        ended = ("UNAVAILABLE", "this worker is shutting down; call again, to reach another")
        assert refusal(list, watch) == refusal(list, sync) == ended
        assert search.result().decisions[0].outcome == decision_pb2.OUTCOME_UNDECIDED
        assert worker.popen.wait(15) == 0
        assert log_of(worker)[-1]["message"] == "stopped"


def test_new_calls_are_told_to_go_elsewhere_before_the_server_stops():
    with running_worker() as worker, Api(worker.address) as api:
        worker.middleware.refuse_new_calls()
        assert refusal(api.describe) == ("UNAVAILABLE", "this worker is shutting down; call again, to reach another")


def test_a_call_that_outlasts_the_grace_period_is_cut():
    worker = running_worker(grace_seconds=0.1, search_seconds=60)
    with Api(worker.address) as api:
        with worker:
            api.apply(*slow_cluster())
            search = api.start_reserving(*slow_demand())
            wait_until(lambda: worker.middleware.requests.in_progress)
        assert search.code().name == "UNAVAILABLE"


def test_an_old_connection_is_replaced_without_ending_its_streams():
    with running_worker(max_connection_seconds=0.2) as worker, Api(worker.address) as api:
        states = []
        api.channel.subscribe(lambda state: states.append(state.name))
        watch = api.watch()
        wait_until(lambda: "READY" in states and "IDLE" in states[states.index("READY") :])
        with Api(worker.address) as other:
            assert other.apply(a_node("n")).revision == next(watch).revision


@pytest.fixture(scope="module")
def observed():
    metrics = f"{HOST}:{free_port()}"
    with WorkerProcess("memory", "--log-level=debug", env={"MOORAGE_METRICS_LISTEN": metrics}) as worker:
        worker.scrape = Scraper(metrics)
        yield worker


def test_metrics_count_calls_outcomes_and_clusters_that_exist(observed):
    name, scrape = 'a "b" \\c', observed.scrape
    with Api(observed.address) as api:
        api.apply(a_node("n1"), a_node("n2"), cluster=name)
        api.reserve(a_pod("a"), a_pod("b"), a_pod("c"), a_pod("huge", cpu="99"), cluster=name)
        assert status(api.reserve, a_pod("a"), cluster="typo") == "NOT_FOUND"
    by_status = [scrape("moorage_requests_total", method="Reserve", status=each) for each in ("OK", "NOT_FOUND")]
    by_outcome = [scrape("moorage_decisions_total", outcome=each) for each in ("placed", "unschedulable")]
    assert (by_status, by_outcome, scrape("moorage_commits_total")) == ([1, 1], [3, 1], 2)
    assert scrape("moorage_request_duration_seconds_bucket", method="Reserve", le="+Inf") == 2
    assert scrape("moorage_request_duration_seconds_sum", method="Reserve") > 0
    assert [(each.labels["cluster"], each.value) for each in scrape.samples("moorage_cluster_nodes")] == [(name, 2)]
    assert (scrape("moorage_cluster_holds"), scrape("moorage_store_up")) == (3, 1)


def test_the_call_metrics_keep_their_names_labels_and_buckets(observed):
    samples = observed.scrape.samples("moorage_request_duration_seconds_bucket")
    bounds = [sample.labels["le"] for sample in samples if sample.labels["method"] == "Renew"]
    assert " ".join(bounds) == "0.0005 0.001 0.0025 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1.0 2.5 5.0 10.0 30.0 +Inf"
    unused = [each for each in observed.scrape.samples("moorage_requests_total") if each.labels["method"] == "Renew"]
    assert [(each.labels, each.value) for each in unused] == [({"method": "Renew", "status": "OK", "process": "0"}, 0)]
    assert observed.scrape.samples("moorage_requests_created") == []


def test_a_callers_text_stays_inside_its_log_line(observed):
    forged = 'x"}\n{"level": "error", "message": "forged"}\u2028\x1b[2J'
    with Api(observed.address) as api:
        assert status(api.describe, forged) == "INVALID_ARGUMENT"
    (entry,) = [entry for entry in log_of(observed) if entry.get("method") == "Describe"]
    assert (entry["cluster"], entry["status"], logged(observed, "forged")) == (forged, "INVALID_ARGUMENT", [])


@pytest.mark.parametrize("form", ["json", "text"])
def test_no_part_of_a_record_can_start_a_line_or_steer_a_terminal(form):
    forged = "a\n2026 ERROR forged\r\x1b[2J\u2028"
    record = logging.makeLogRecord(
        {"msg": forged, "levelname": "INFO", "fields": {"x": forged}, "exc_info": (OSError, OSError(forged), None)}
    )
    first, *rest = logs.FORMATTERS[form].format(record).split("\n")
    assert all(line.isprintable() for line in (first, *rest))
    assert all(line.startswith("    ") for line in rest)
    assert (json.loads(first)["x"] == forged) if form == "json" else rest


def test_reflection_answers_under_both_names_and_suits_grpcurl(observed):
    with Api(observed.address) as api:
        for version in ("v1", "v1alpha"):
            reflect = api.channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
            request = ServerReflectionRequest(list_services="").SerializeToString()
            assert b"moorage.v1.PlacementService" in next(reflect(iter([request])))
    command = [program("grpcurl"), "-plaintext", observed.address, "describe"]
    assert "rpc Reserve (" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children_of(process):
    pid = process.popen.pid
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@on_linux
@pytest.mark.slow
def test_workers_share_a_port_are_replaced_when_they_die_and_never_outlive_the_supervisor(tmp_path):
    scrape = Scraper(metrics := f"{HOST}:{free_port()}")
    with WorkerProcess(f"sqlite:///{tmp_path}/db", "--workers=2", "--metrics-listen", metrics) as supervisor:
        wait_until(lambda: logged(supervisor, "listening"))
        for number in range(30):
            with Api(supervisor.address) as api:
                assert api.apply(a_node(f"n{number}")).revision == number + 1
        wait_until(lambda: scrape("moorage_requests_total", method="Apply") == 30)
        assert all(scrape("moorage_requests_total", method="Apply", process=each) for each in "01")
        assert scrape("moorage_request_duration_seconds_bucket", method="Apply", le="+Inf") == 30

        killed, kept = children_of(supervisor)
        os.kill(killed, signal.SIGKILL)
        wait_until(lambda: scrape("moorage_process_restarts_total") == 1 and scrape("moorage_processes") == 2)
        assert logged(supervisor, "ended with code -9")
        children = children_of(supervisor)
        assert (len(children), kept in children) == (2, True)

        supervisor.kill()
        wait_until(lambda: not any(map(is_running, children)) and not listening(supervisor.port), seconds=10)


@on_linux
@pytest.mark.slow
def test_a_supervisor_passes_on_the_password_and_a_graceful_shutdown():
    with (
        RedisServer(password=PASSWORD) as redis,
        WorkerProcess(
            f"redis://{redis.address}", "--workers=2", env={"MOORAGE_STORE_PASSWORD": PASSWORD}
        ) as supervisor,
        Api(supervisor.address) as api,
    ):
        wait_until(lambda: logged(supervisor, "listening") and logged(supervisor, "does not persist"))
        watch, children = api.watch(), children_of(supervisor)
        assert supervisor.stop() == 0
        assert "shutting down" in refusal(list, watch)[1]
        assert not any(map(is_running, children))
        assert len(logged(supervisor, "does not persist")) == 1


def test_old_garbage_is_collected_only_when_memory_grows_while_the_clusters_do_not(monkeypatch):
    class Cycle:
        pass

    blocks, thresholds = [10_000_000], gc.get_threshold()
    monkeypatch.setattr(sys, "getallocatedblocks", lambda: blocks[0])
    try:
        collector, cycle = garbage_collection.GarbageCollector(), Cycle()
        cycle.itself, alive = cycle, weakref.ref(cycle)
        gc.collect()
        del cycle
        replica = [[] for _ in range(500_000)]
        for blocks[0] in (50_000_000, 90_000_000):
            collector.collect_if_due(len(replica))
        assert alive()
        blocks[0] = 110_000_000
        collector.collect_if_due(len(replica))
        assert not alive()
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
