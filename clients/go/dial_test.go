package moorage_test

import (
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"moorage"
	mooragev1 "moorage/v1"
)

func listClusters(t *testing.T, client *moorage.Client, options ...grpc.CallOption) error {
	_, err := client.Cluster.ListClusters(t.Context(), &mooragev1.ListClustersRequest{}, options...)
	return err
}

// reach calls until that many workers have answered.
func reach(t *testing.T, client *moorage.Client, workers int) {
	t.Helper()
	seen := map[string]bool{}
	for start := time.Now(); len(seen) < workers; {
		if time.Since(start) > time.Minute {
			t.Fatalf("only %v answered", seen)
		}
		var worker peer.Peer
		succeed(t, listClusters(t, client, grpc.Peer(&worker)))
		seen[worker.Addr.String()] = true
	}
}

func TestDialRefusesBadSettings(t *testing.T) {
	for _, address := range []string{"", "host", ":1", "host:0", "host:65536", "http://host:1", "a:1,", "a b:1", "unix:"} {
		_, err := moorage.Dial(address, moorage.Options{})
		failsWith(t, err, "is not an address; write HOST:PORT")
	}
	_, err := moorage.Dial("user:secret@host:1", moorage.Options{})
	failsWith(t, err, `"...@host:1"`)
	for want, options := range map[string]moorage.Options{
		"Token holds a line break": {Token: "secret\n"},
		"Timeout is -1s":           {Timeout: -time.Second},
		"Attempts is -1":           {Attempts: -1},
	} {
		_, err := moorage.Dial(setting(t, "WORKER"), options)
		failsWith(t, err, want)
	}
}

func TestEveryFormOfAddressConnects(t *testing.T) {
	worker, socket := setting(t, "WORKER"), setting(t, "SOCKET_WORKER")
	named := strings.Replace(worker, "127.0.0.1", "localhost", 1)
	for address, workers := range map[string]int{named: 1, "dns:///" + named: 1, socket: 1, named + ", " + socket: 2} {
		reach(t, dial(t, address, moorage.Options{}), workers)
	}
}

func TestAnUnhealthyWorkerIsPassedOver(t *testing.T) {
	// It has no other service, so a call that reached it would fail as Unimplemented.
	server, checks := grpc.NewServer(), health.NewServer()
	checks.SetServingStatus("", healthv1.HealthCheckResponse_NOT_SERVING)
	healthv1.RegisterHealthServer(server, checks)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	go server.Serve(listener)
	defer server.Stop()

	hasCode(t, listClusters(t, dial(t, listener.Addr().String(), moorage.Options{Attempts: 1})), codes.Unavailable)
	client := dial(t, listener.Addr().String()+","+setting(t, "WORKER"), moorage.Options{})
	for range 20 {
		succeed(t, listClusters(t, client))
	}
}

func TestNoDeviceIsLostOrGivenTwiceWhenOneOfTwoWorkersIsKilled(t *testing.T) {
	const callers, each = 4, 15
	doomed := must(os.FindProcess(must(strconv.Atoi(setting(t, "DOOMED_PID")))(t)))(t)
	client := dial(t, setting(t, "WORKER")+","+setting(t, "DOOMED_WORKER"), moorage.Options{})
	must(client.Apply(t.Context(), node("n1", 100), gpuClass(), gpuSlices(1, callers*each)))(t)
	reach(t, client, 2)

	var requests [callers * each]*mooragev1.ReserveRequest
	var responses [callers * each]*mooragev1.ReserveResponse
	var failures [callers * each]error
	for i := range requests {
		name := fmt.Sprint("p", i)
		requests[i] = asking(t, pod(name, name), gpuClaim(name))
	}
	var group sync.WaitGroup
	var done atomic.Int32
	var killing error
	for caller := range callers {
		group.Go(func() {
			for i := caller * each; i < (caller+1)*each; i++ {
				responses[i], failures[i] = client.Reserve(t.Context(), requests[i])
				if done.Add(1) == each {
					killing = doomed.Kill()
				}
			}
		})
	}
	group.Wait()
	succeed(t, killing)

	devices := map[string]bool{}
	for i, response := range responses {
		succeed(t, failures[i])
		equal(t, response.Decisions[0].Outcome, mooragev1.Outcome_OUTCOME_PLACED)
		devices[must(moorage.Allocation(response.Decisions[0].Claims[0]))(t).Devices.Results[0].Device] = true
	}
	equal(t, len(devices), callers*each)
	equal(t, len(must(client.Snapshot(t.Context(), nil))(t).Reservations), callers*each)
}

func TestMutualTLSAndTokens(t *testing.T) {
	worker, token := setting(t, "TLS_WORKER"), setting(t, "TOKEN")
	list := worker + "," + strings.Replace(worker, "127.0.0.1", "localhost", 1)
	mutual := must(moorage.LoadTLS(setting(t, "CA"), setting(t, "CERT"), setting(t, "KEY")))(t)
	named := func(name string) *tls.Config {
		config := mutual.Clone()
		config.ServerName = name
		return config
	}
	for name, test := range map[string]struct {
		config *tls.Config
		token  string
		want   codes.Code
	}{
		"all is right":          {mutual, token, codes.OK},
		"a name it has":         {named("localhost"), token, codes.OK},
		"a name it lacks":       {named("other.example.com"), token, codes.Unavailable},
		"a wrong token":         {mutual, "wrong", codes.Unauthenticated},
		"no client certificate": {must(moorage.LoadTLS(setting(t, "CA"), "", ""))(t), token, codes.Unavailable},
		"an unknown authority":  {must(moorage.LoadTLS("", setting(t, "CERT"), setting(t, "KEY")))(t), token, codes.Unavailable},
	} {
		t.Run(name, func(t *testing.T) {
			for _, address := range []string{worker, list} {
				client := dial(t, address, moorage.Options{TLS: test.config, Token: test.token, Attempts: 2})
				hasCode(t, listClusters(t, client), test.want)
				_, err := client.Snapshot(t.Context(), &mooragev1.SnapshotRequest{Cluster: "default"})
				hasCode(t, err, test.want)
			}
		})
	}
}

func TestLoadTLSRefusesBadFiles(t *testing.T) {
	for want, files := range map[string][3]string{
		"reading the authorities":        {"absent.pem", "", ""},
		"holds no certificate":           {"go.mod", "", ""},
		"give both":                      {"", setting(t, "CERT"), ""},
		"reading the client certificate": {"", setting(t, "CERT"), "go.mod"},
	} {
		_, err := moorage.LoadTLS(files[0], files[1], files[2])
		failsWith(t, err, want)
	}
}
