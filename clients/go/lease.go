package moorage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	mooragev1 "moorage/v1"
)

const (
	defaultTTL     = 5 * time.Minute
	releaseTimeout = 10 * time.Second
)

// The causes with which a lease's context ends, other than the end of its parent.
var (
	// ErrLeaseLost means that a worker said the lease has ended or is displaced, or that no renewal got through in time.
	ErrLeaseLost = errors.New("moorage: the lease is lost")
	// ErrNothingHeld means that no pod was placed, all were released, or the lease is closed.
	ErrNothingHeld = errors.New("moorage: the lease holds nothing")
)

// Lease is a reservation that renews itself. Goroutines may share it. Confirm and release through its own methods, so
// that Close knows what is left.
type Lease struct {
	// Response is Reserve's answer. Some pods may not be placed.
	Response *mooragev1.ReserveResponse

	placement mooragev1.PlacementServiceClient
	cluster   string
	ttl       time.Duration
	ctx       context.Context
	end       context.CancelCauseFunc

	mu sync.Mutex
	// since is from before the last successful request was sent, so clocks need not agree.
	since     time.Time
	expiry    *time.Timer
	leased    map[podKey]*leasedPod
	confirmed map[podKey]bool
}

type podKey struct{ namespace, name string }

type leasedPod struct {
	ref *mooragev1.ObjectRef
	// confirming counts the Confirms that were sent and not refused. The pod is bound even if they got no answer.
	confirming int
}

func keyOf(pod *mooragev1.ObjectRef) podKey {
	return podKey{cmp.Or(pod.GetNamespace(), "default"), pod.GetName()}
}

// Lease reserves, and renews a third of the way through each ttl until ctx ends. Always Close the lease.
func (c *Client) Lease(ctx context.Context, request *mooragev1.ReserveRequest) (*Lease, error) {
	sent := time.Now()
	response, err := c.Reserve(ctx, request)
	if err != nil {
		return nil, err
	}
	l := &Lease{
		Response:  response,
		placement: c.Placement,
		cluster:   request.GetCluster(),
		ttl:       cmp.Or(request.GetTtl().AsDuration(), defaultTTL),
		since:     sent,
		leased:    map[podKey]*leasedPod{},
		confirmed: map[podKey]bool{},
	}
	l.ctx, l.end = context.WithCancelCause(ctx)
	for _, decision := range response.Decisions {
		if decision.Outcome == mooragev1.Outcome_OUTCOME_PLACED {
			l.leased[keyOf(decision.Pod)] = &leasedPod{ref: decision.Pod}
		}
	}
	if len(l.leased) == 0 {
		l.end(ErrNothingHeld)
		return l, nil
	}
	if request.GetRequestId() != "" {
		if err := l.catchUp(ctx); err != nil {
			l.end(err)
			return nil, &ReserveError{RequestID: request.RequestId, Err: err}
		}
	} else if time.Since(sent) > l.ttl/3 {
		// A slow Reserve used up the time that can be counted on. If this fails, the context soon says so.
		_ = l.Renew(ctx)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.expiry = time.AfterFunc(l.remaining(), l.expire)
	go l.keep()
	return l, nil
}

// catchUp is for an answer that may be an earlier request's, whose lease is older and whose pods may be confirmed.
func (l *Lease) catchUp(ctx context.Context) error {
	if err := l.Renew(ctx); err != nil {
		return err
	}
	listed, err := l.placement.ListReservations(
		ctx, &mooragev1.ListReservationsRequest{Cluster: l.cluster, ReservationId: l.Response.ReservationId},
	)
	if err != nil {
		return err
	}
	for _, reservation := range listed.Reservations {
		for _, hold := range reservation.Holds {
			if hold.Phase != mooragev1.HoldPhase_HOLD_PHASE_LEASED {
				delete(l.leased, keyOf(hold.Pod))
				l.confirmed[keyOf(hold.Pod)] = true
			}
		}
	}
	return nil
}

// Context ends, for good, when the holds can no longer be trusted. context.Cause says why. Use it for every write that
// relies on them.
func (l *Lease) Context() context.Context { return l.ctx }

// Remaining is how long the lease lasts even if no renewal gets through. It is zero once the context has ended, and the
// largest Duration once every pod is confirmed.
func (l *Lease) Remaining() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.remaining()
}

func (l *Lease) remaining() time.Duration {
	if l.ctx.Err() != nil {
		return 0
	}
	if len(l.leased) == 0 {
		return math.MaxInt64
	}
	// The monotonic clock stands still while the machine sleeps, and the wall clock can be set back.
	elapsed := max(time.Since(l.since), time.Since(l.since.Round(0)))
	// The store's clock may run a little faster than this machine's.
	return max(0, l.ttl-l.ttl/20-elapsed)
}

func (l *Lease) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if left := l.remaining(); left == 0 {
		l.end(fmt.Errorf("%w: no renewal got through in time", ErrLeaseLost))
	} else if len(l.leased) > 0 {
		l.expiry.Reset(left)
	}
}

func (l *Lease) keep() {
	defer l.expiry.Stop()
	for {
		l.mu.Lock()
		pause := max(l.ttl/3-time.Since(l.since), min(l.ttl/20, time.Second))
		l.mu.Unlock()
		select {
		case <-l.ctx.Done():
			return
		case <-time.After(pause):
		}
		if l.Remaining() == math.MaxInt64 {
			return
		}
		// Short enough to leave time for another worker, if this one hangs.
		ctx, cancel := context.WithTimeout(l.ctx, l.ttl/4)
		_ = l.Renew(ctx)
		cancel()
	}
}

// Renew renews now, and so checks that nothing has displaced the holds. Do it before a write that relies on them.
func (l *Lease) Renew(ctx context.Context) error {
	if err := context.Cause(l.ctx); err != nil {
		return err
	}
	sent := time.Now()
	_, err := l.placement.Renew(ctx, &mooragev1.RenewRequest{
		Cluster: l.cluster, ReservationId: l.Response.ReservationId, Ttl: durationpb.New(l.ttl),
	})
	if code := status.Code(err); code == codes.FailedPrecondition || code == codes.NotFound {
		err = fmt.Errorf("%w: %w", ErrLeaseLost, err)
		l.end(err)
	}
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if sent.After(l.since) {
		l.since = sent
	}
	return context.Cause(l.ctx)
}

// Confirm says that all the pods still held are bound. Close no longer releases them, even if this gets no answer.
func (l *Lease) Confirm(ctx context.Context) error {
	if l.Response.ReservationId == "" {
		return ErrNothingHeld
	}
	return l.confirm(ctx, nil)
}

// ConfirmPods confirms only these pods. Naming none is an error.
func (l *Lease) ConfirmPods(ctx context.Context, pods ...*mooragev1.ObjectRef) error {
	if len(pods) == 0 {
		return errNoPods
	}
	return l.confirm(ctx, pods)
}

func (l *Lease) confirm(ctx context.Context, pods []*mooragev1.ObjectRef) error {
	l.change(pods, func(_ podKey, pod *leasedPod) { pod.confirming++ })
	_, err := l.placement.Confirm(
		ctx, &mooragev1.ConfirmRequest{Cluster: l.cluster, ReservationId: l.Response.ReservationId, Pods: pods},
	)
	switch status.Code(err) {
	case codes.OK:
		l.change(pods, func(key podKey, _ *leasedPod) {
			delete(l.leased, key)
			l.confirmed[key] = true
		})
	case codes.FailedPrecondition, codes.InvalidArgument, codes.NotFound:
		l.change(pods, func(_ podKey, pod *leasedPod) { pod.confirming-- })
		// A hold that only waits for its victims is refused too. Renewing tells that from a lost one.
		_ = l.Renew(ctx)
	}
	return err
}

// change visits those of the pods that are leased, or all that are if none is named.
func (l *Lease) change(pods []*mooragev1.ObjectRef, visit func(podKey, *leasedPod)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(pods) == 0 {
		for key, pod := range l.leased {
			visit(key, pod)
		}
	}
	for _, ref := range pods {
		if pod := l.leased[keyOf(ref)]; pod != nil {
			visit(keyOf(ref), pod)
		}
	}
}

// ReleasePods ends the holds of these pods now, confirmed or not. Naming none is an error.
func (l *Lease) ReleasePods(ctx context.Context, pods ...*mooragev1.ObjectRef) error {
	if len(pods) == 0 {
		return errNoPods
	}
	_, err := l.placement.Release(
		ctx, &mooragev1.ReleaseRequest{Cluster: l.cluster, ReservationId: l.Response.ReservationId, Pods: pods},
	)
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, pod := range pods {
		delete(l.leased, keyOf(pod))
		delete(l.confirmed, keyOf(pod))
	}
	if len(l.leased)+len(l.confirmed) == 0 {
		l.end(ErrNothingHeld)
	}
	return nil
}

// Close ends the context, stops renewing, and releases the pods that were not confirmed. It works after the parent
// context has ended, and waits ten seconds at most. If it fails, the holds expire by themselves.
func (l *Lease) Close() error {
	l.end(ErrNothingHeld)
	var pods []*mooragev1.ObjectRef
	l.change(nil, func(_ podKey, pod *leasedPod) {
		if pod.confirming == 0 {
			pods = append(pods, pod.ref)
		}
	})
	if len(pods) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(l.ctx), releaseTimeout)
	defer cancel()
	return l.ReleasePods(ctx, pods...)
}
