package moorage_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"moorage"
	mooragev1 "moorage/v1"
)

func TestAReservationsLife(t *testing.T) {
	client, ctx := withNode(t, moorage.Options{}), t.Context()
	reserved := must(client.Reserve(ctx, asking(t, pod("a"), pod("b"), pod("c"))))(t)
	id := reserved.ReservationId

	renewed := must(client.Renew(ctx, id, time.Hour))(t)
	equal(t, renewed.ExpireTime.AsTime().Sub(reserved.ExpireTime.AsTime()) > 50*time.Minute, true)
	must(client.ConfirmPods(ctx, id, moorage.PodRef(pod("a"))))(t)
	must(client.ReleasePods(ctx, id, moorage.PodRef(pod("b"))))(t)

	_, err := client.ConfirmPods(ctx, id)
	failsWith(t, err, "no pods are named")
	_, err = client.ReleasePods(ctx, id)
	failsWith(t, err, "no pods are named")
	equal(t, holds(t, client), "a:CONFIRMED c:LEASED")

	must(client.Confirm(ctx, id))(t)
	equal(t, holds(t, client), "a:CONFIRMED c:CONFIRMED")
	must(client.Release(ctx, id))(t)
	equal(t, holds(t, client), "")
}

func TestARetriedReserveHoldsOnce(t *testing.T) {
	for _, code := range []codes.Code{codes.Unavailable, codes.Aborted, codes.Canceled} {
		t.Run(code.String(), func(t *testing.T) {
			calls := 0
			client := withNode(t, losingReplies("Reserve", code, 2, &calls))
			request := asking(t, pod("a"))
			before := proto.Clone(request)
			response := must(client.Reserve(t.Context(), request))(t)
			equal(t, calls, 3)
			// Without the first attempt's id, this would be OUTCOME_ALREADY_PLACED.
			equal(t, response.Decisions[0].Outcome, mooragev1.Outcome_OUTCOME_PLACED)
			equal(t, proto.Equal(request, before), true)
		})
	}
}

func TestAFailedReserveGivesTheIdThatFindsItsHolds(t *testing.T) {
	calls := 0
	options := losingReplies("Reserve", codes.Unavailable, 2, &calls)
	options.Attempts = 2
	client, request := withNode(t, options), asking(t, pod("a"))
	_, err := client.Placement.Reserve(t.Context(), request)
	hasCode(t, err, codes.Unavailable)
	failure, _ := errors.AsType[*moorage.ReserveError](err)
	request.RequestId = failure.RequestID
	equal(t, must(client.Reserve(t.Context(), request))(t).Decisions[0].Outcome, mooragev1.Outcome_OUTCOME_PLACED)
}

func TestOtherErrorsAreNotRetried(t *testing.T) {
	for _, code := range []codes.Code{
		codes.InvalidArgument, codes.FailedPrecondition, codes.DeadlineExceeded, codes.ResourceExhausted, codes.Internal,
	} {
		calls := 0
		_, err := withNode(t, losingReplies("Reserve", code, 1, &calls)).Reserve(t.Context(), asking(t, pod("a")))
		hasCode(t, err, code)
		equal(t, calls, 1)
	}
}

func TestRetriesEndWithTheContextTheTimeoutOrTheClient(t *testing.T) {
	for name, want := range map[string]codes.Code{
		"context": codes.Canceled, "client": codes.Canceled, "timeout": codes.DeadlineExceeded,
	} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var client *moorage.Client
			options := intercepting("Describe", func(send func(...grpc.CallOption) error) error {
				switch name {
				case "context":
					cancel()
				case "client":
					client.Close()
				default:
					// Where the time runs out during an attempt, gRPC itself says so.
					if err := send(); status.Code(err) == codes.DeadlineExceeded {
						return err
					}
					return status.Error(codes.Unavailable, "down")
				}
				return send()
			})
			options.Attempts = 1 << 30
			if name == "timeout" {
				options.Timeout = 200 * time.Millisecond
			}
			client = dial(t, setting(t, "WORKER"), options)
			_, err := client.Cluster.Describe(ctx, &mooragev1.DescribeRequest{})
			hasCode(t, err, want)
		})
	}
}

func TestTheStubsUseTheClientsClusterUnlessARequestNamesOne(t *testing.T) {
	client, ctx := withNode(t, moorage.Options{}), t.Context()
	equal(t, len(must(client.Snapshot(ctx, nil))(t).Nodes), 1)
	equal(t, len(must(client.Snapshot(ctx, &mooragev1.SnapshotRequest{Cluster: "default"}))(t).Nodes), 0)

	sync := must(client.Cluster.Sync(ctx))(t)
	begin := &mooragev1.SyncBegin{Kinds: []string{"Node"}}
	succeed(t, sync.Send(&mooragev1.SyncRequest{Step: &mooragev1.SyncRequest_Begin{Begin: begin}}))
	must(sync.Recv())(t)
	succeed(t, sync.Send(&mooragev1.SyncRequest{Step: &mooragev1.SyncRequest_Finish{Finish: &mooragev1.SyncFinish{}}}))
	equal(t, must(sync.Recv())(t).Deleted, 1)
	equal(t, len(must(client.Snapshot(ctx, nil))(t).Nodes), 0)
}

func TestAReplyMayPassGRPCsUsualLimit(t *testing.T) {
	client := withNode(t, moorage.Options{})
	opaque := &resourcev1.OpaqueDeviceConfiguration{
		Driver:     "gpu.example.com",
		Parameters: runtime.RawExtension{Raw: fmt.Appendf(nil, `{"padding":%q}`, strings.Repeat("x", 10_000))},
	}
	class := gpuClass()
	for range 30 {
		class.Spec.Config = append(class.Spec.Config, resourcev1.DeviceClassConfiguration{
			DeviceConfiguration: resourcev1.DeviceConfiguration{Opaque: opaque},
		})
	}
	must(client.Apply(t.Context(), node("n1", 16), class, gpuSlices(1, 16)))(t)
	var objects []runtime.Object
	for i := range 16 {
		name := fmt.Sprint("p", i)
		objects = append(objects, pod(name, name), gpuClaim(name))
	}
	response := must(client.Allocate(t.Context(), &mooragev1.AllocateRequest{Demand: asking(t, objects...).Demand}))(t)
	equal(t, proto.Size(response) > 4<<20, true)
}

// cutStream fails once, after its first part.
type cutStream struct {
	grpc.ClientStream
	parts *int
}

func (s cutStream) RecvMsg(part any) error {
	if *s.parts++; *s.parts == 2 {
		return status.Error(codes.Unavailable, "cut")
	}
	return s.ClientStream.RecvMsg(part)
}

func TestSnapshotIsWholeAfterItsStreamWasCut(t *testing.T) {
	parts := 0
	cut := func(
		ctx context.Context, description *grpc.StreamDesc, conn *grpc.ClientConn,
		method string, open grpc.Streamer, options ...grpc.CallOption,
	) (grpc.ClientStream, error) {
		stream, err := open(ctx, description, conn, method, options...)
		return cutStream{stream, &parts}, err
	}
	client := withNode(t, moorage.Options{DialOptions: []grpc.DialOption{grpc.WithChainStreamInterceptor(cut)}})
	nodes, labels := &corev1.NodeList{}, map[string]string{}
	for i := range 100 {
		labels[fmt.Sprintf("label-%057d", i)] = strings.Repeat("x", 63)
	}
	for i := range 200 {
		labelled := node(fmt.Sprint("n", i), 1)
		labelled.Labels = labels
		nodes.Items = append(nodes.Items, *labelled)
	}
	must(client.Apply(t.Context(), nodes, gpuSlices(11, 100)))(t)

	sections := []mooragev1.Section{mooragev1.Section_SECTION_NODES, mooragev1.Section_SECTION_DEVICES}
	snapshot := must(client.Snapshot(t.Context(), &mooragev1.SnapshotRequest{Sections: sections}))(t)
	// One part and the cut; then at least two parts and the end.
	equal(t, parts >= 5, true)
	equal(t, len(snapshot.Nodes), 200)
	equal(t, len(snapshot.Pools), 1)
	equal(t, len(snapshot.Pools[0].Devices), 1100)
}
