package moorage_test

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"moorage"
	mooragev1 "moorage/v1"
)

func endedBy(t *testing.T, lease *moorage.Lease, want error) {
	t.Helper()
	if cause := context.Cause(lease.Context()); !errors.Is(cause, want) {
		t.Fatalf("the context's cause is %v, want %v", cause, want)
	}
}

func TestClosingReleasesWhatWasNotConfirmed(t *testing.T) {
	client := withNode(t, moorage.Options{})
	ctx, cancel := context.WithCancel(t.Context())
	lease := must(client.Lease(ctx, asking(t, pod("a"), pod("b"), pod("c"))))(t)
	succeed(t, lease.ConfirmPods(ctx, moorage.PodRef(pod("a"))))
	succeed(t, lease.ReleasePods(ctx, moorage.PodRef(pod("b"))))
	failsWith(t, lease.ConfirmPods(ctx), "no pods are named")
	failsWith(t, lease.ReleasePods(ctx), "no pods are named")
	equal(t, holds(t, client), "a:CONFIRMED c:LEASED")

	cancel()
	endedBy(t, lease, context.Canceled)
	succeed(t, lease.Close())
	succeed(t, lease.Close())
	equal(t, holds(t, client), "a:CONFIRMED")
}

func TestALeaseStaysWithItsRequestsCluster(t *testing.T) {
	client, request := withNode(t, moorage.Options{}), asking(t, pod("a"), pod("b"))
	request.Cluster, request.RequestId = "go-elsewhere", "mine"
	nodes := must(moorage.Manifests(node("n1", 4)))(t)
	must(client.Cluster.Apply(t.Context(), &mooragev1.ApplyRequest{Cluster: request.Cluster, Manifests: nodes}))(t)
	lease := must(client.Lease(t.Context(), request))(t)
	succeed(t, lease.ConfirmPods(t.Context(), moorage.PodRef(pod("a"))))
	succeed(t, lease.Close())
	equal(t, len(must(client.Snapshot(t.Context(), &mooragev1.SnapshotRequest{Cluster: request.Cluster}))(t).Holds), 1)
}

func TestALeaseThatHoldsNothingHasEnded(t *testing.T) {
	client := withNode(t, moorage.Options{})
	refused := must(client.Lease(t.Context(), asking(t, pod("a", "absent"))))(t)
	endedBy(t, refused, moorage.ErrNothingHeld)
	equal(t, refused.Remaining(), 0)
	equal(t, refused.Confirm(t.Context()), moorage.ErrNothingHeld)
	succeed(t, refused.Close())

	released := must(client.Lease(t.Context(), asking(t, pod("b"))))(t)
	succeed(t, released.ReleasePods(t.Context(), moorage.PodRef(pod("b"))))
	endedBy(t, released, moorage.ErrNothingHeld)
}

func TestADisplacedLeaseIsLostAndReleased(t *testing.T) {
	for name, notice := range map[string]func(*moorage.Lease, context.Context) error{
		"Renew": (*moorage.Lease).Renew, "Confirm": (*moorage.Lease).Confirm,
	} {
		t.Run(name, func(t *testing.T) {
			client := withNode(t, moorage.Options{})
			lease := must(client.Lease(t.Context(), asking(t, pod("a"))))(t)
			intruder := pod("intruder")
			intruder.Spec.NodeName = "n1"
			must(client.Apply(t.Context(), node("n1", 1), intruder))(t)
			hasCode(t, notice(lease, t.Context()), codes.FailedPrecondition)
			endedBy(t, lease, moorage.ErrLeaseLost)
			succeed(t, lease.Close())
			equal(t, holds(t, client), "")
		})
	}
}

func TestALeaseThatWaitsForItsVictimsIsNotLost(t *testing.T) {
	client, victim, request := withNode(t, moorage.Options{}), pod("victim"), asking(t, pod("a"))
	victim.Spec.NodeName = "n1"
	must(client.Apply(t.Context(), node("n1", 1), victim))(t)
	request.Victims = []*mooragev1.ObjectRef{moorage.PodRef(victim)}
	lease := must(client.Lease(t.Context(), request))(t)
	defer lease.Close()
	hasCode(t, lease.Confirm(t.Context()), codes.FailedPrecondition)
	endedBy(t, lease, nil)
	must(client.Cluster.Delete(t.Context(), &mooragev1.DeleteRequest{Objects: request.Victims}))(t)
	succeed(t, lease.Confirm(t.Context()))
}

func TestAPodWhoseConfirmGotNoAnswerIsNotReleased(t *testing.T) {
	client := withNode(t, losingReplies("Confirm", codes.DeadlineExceeded, 1, new(int)))
	lease := must(client.Lease(t.Context(), asking(t, pod("a"), pod("b"))))(t)
	hasCode(t, lease.ConfirmPods(t.Context(), moorage.PodRef(pod("a"))), codes.DeadlineExceeded)
	succeed(t, lease.Close())
	equal(t, holds(t, client), "a:CONFIRMED")
}

func TestALeaseTakenUpAgainKeepsWhatWasConfirmedBefore(t *testing.T) {
	client, request := withNode(t, moorage.Options{}), asking(t, pod("a"), pod("b"))
	request.RequestId = "mine"
	id := must(client.Reserve(t.Context(), request))(t).ReservationId
	must(client.ConfirmPods(t.Context(), id, moorage.PodRef(pod("a"))))(t)
	succeed(t, must(client.Lease(t.Context(), request))(t).Close())
	equal(t, holds(t, client), "a:CONFIRMED")
}

// scripted answers for a worker, so that the tests of timing can run on synctest's clock.
type scripted struct {
	mooragev1.PlacementServiceClient
	reserving time.Duration
	renew     func(ctx context.Context, call int32) error
	renewals  atomic.Int32
}

func (s *scripted) Reserve(context.Context, *mooragev1.ReserveRequest, ...grpc.CallOption) (*mooragev1.ReserveResponse, error) {
	time.Sleep(s.reserving)
	placed := &mooragev1.Decision{Pod: moorage.PodRef(pod("a")), Outcome: mooragev1.Outcome_OUTCOME_PLACED}
	return &mooragev1.ReserveResponse{ReservationId: "r", Decisions: []*mooragev1.Decision{placed}}, nil
}

func (s *scripted) Renew(ctx context.Context, _ *mooragev1.RenewRequest, _ ...grpc.CallOption) (*mooragev1.RenewResponse, error) {
	return &mooragev1.RenewResponse{}, s.renew(ctx, s.renewals.Add(1))
}

func (*scripted) Confirm(context.Context, *mooragev1.ConfirmRequest, ...grpc.CallOption) (*mooragev1.ConfirmResponse, error) {
	return &mooragev1.ConfirmResponse{}, nil
}

func (s *scripted) leaseAMinute(t *testing.T) *moorage.Lease {
	client := &moorage.Client{Placement: s}
	return must(client.Lease(t.Context(), &mooragev1.ReserveRequest{Ttl: durationpb.New(time.Minute)}))(t)
}

// hanging answers only the renewals that it is told to, each after a second.
func hanging(answers func(call int32) bool) func(context.Context, int32) error {
	return func(ctx context.Context, call int32) error {
		if answers(call) {
			time.Sleep(time.Second)
			return nil
		}
		<-ctx.Done()
		return status.FromContextError(ctx.Err()).Err()
	}
}

func TestWhenALeasesContextEnds(t *testing.T) {
	gone := func(context.Context, int32) error { return status.Error(codes.FailedPrecondition, "displaced") }
	never := hanging(func(int32) bool { return false })
	for name, test := range map[string]struct {
		worker *scripted
		want   time.Duration
	}{
		"no renewal gets through":        {&scripted{renew: never}, 57 * time.Second},
		"Reserve's own time counts":      {&scripted{renew: never, reserving: 10 * time.Second}, 57 * time.Second},
		"a renewal counts from its send": {&scripted{renew: hanging(func(call int32) bool { return call == 1 })}, 77 * time.Second},
		"a worker says that it is over":  {&scripted{renew: gone}, 20 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start := time.Now()
				lease := test.worker.leaseAMinute(t)
				<-lease.Context().Done()
				equal(t, time.Since(start), test.want)
				endedBy(t, lease, moorage.ErrLeaseLost)
				equal(t, lease.Remaining(), 0)
				equal(t, errors.Is(lease.Renew(t.Context()), moorage.ErrLeaseLost), true)
			})
		})
	}
}

func TestALeaseLastsUntilConfirmedAndThenNeedsNoRenewal(t *testing.T) {
	for name, worker := range map[string]*scripted{
		"one of two workers hangs":         {renew: hanging(func(call int32) bool { return call%2 == 0 })},
		"Reserve took longer than the ttl": {renew: hanging(func(int32) bool { return true }), reserving: 2 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				lease := worker.leaseAMinute(t)
				time.Sleep(time.Hour)
				endedBy(t, lease, nil)
				succeed(t, lease.Confirm(t.Context()))
				synctest.Wait()
				renewals := worker.renewals.Load()
				time.Sleep(time.Hour)
				equal(t, worker.renewals.Load(), renewals)
				equal(t, lease.Remaining(), math.MaxInt64)
				succeed(t, lease.Close())
				endedBy(t, lease, moorage.ErrNothingHeld)
			})
		})
	}
}
