package moorage

import (
	"context"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	mooragev1 "moorage/v1"
)

const (
	firstPause   = 50 * time.Millisecond
	longestPause = 2 * time.Second
)

// ReserveError is a Reserve that failed, which may have held pods all the same. Sending the request again with RequestID
// tells what happened. status.Code sees through it.
type ReserveError struct {
	RequestID string
	Err       error
}

func (e *ReserveError) Error() string { return fmt.Sprintf("%v (request id %q)", e.Err, e.RequestID) }

func (e *ReserveError) Unwrap() error { return e.Err }

// caller is what every call passes through.
type caller struct {
	cluster  string
	timeout  time.Duration
	attempts int
	// open ends when the client is closed.
	open  context.Context
	close context.CancelFunc
}

// unary retries every method: all are idempotent, Reserve by its request id.
func (c *caller) unary(
	ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	request = c.addressed(request)
	reserve, reserving := request.(*mooragev1.ReserveRequest)
	if reserving && reserve.GetRequestId() == "" {
		reserve = shallowCopy(reserve)
		reserve.RequestId = rand.Text()
		request = reserve
	}
	err := c.retry(ctx, func(ctx context.Context) error { return invoke(ctx, method, request, reply, conn, options...) })
	if err != nil && reserving {
		return &ReserveError{RequestID: reserve.RequestId, Err: err}
	}
	return err
}

func (c *caller) stream(
	ctx context.Context, description *grpc.StreamDesc, conn *grpc.ClientConn,
	method string, open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, description, conn, method, options...)
	if err != nil {
		return nil, err
	}
	return addressedStream{stream, c}, nil
}

type addressedStream struct {
	grpc.ClientStream
	caller *caller
}

func (s addressedStream) SendMsg(request any) error {
	return s.ClientStream.SendMsg(s.caller.addressed(request))
}

// addressed gives the request with the client's cluster, unless it names one itself.
func (c *caller) addressed(request any) any {
	if step, ok := request.(*mooragev1.SyncRequest); ok && step.GetBegin() != nil {
		begin := c.addressed(step.GetBegin()).(*mooragev1.SyncBegin)
		return &mooragev1.SyncRequest{Step: &mooragev1.SyncRequest_Begin{Begin: begin}}
	}
	message, ok := request.(interface {
		proto.Message
		GetCluster() string
	})
	if !ok || c.cluster == "" || message.GetCluster() != "" {
		return request
	}
	named := shallowCopy(message).ProtoReflect()
	named.Set(named.Descriptor().Fields().ByName("cluster"), protoreflect.ValueOfString(c.cluster))
	return named.Interface()
}

// shallowCopy spares the caller's message, which other goroutines may be reading, without copying its manifests.
func shallowCopy[M proto.Message](message M) M {
	copied := message.ProtoReflect().New()
	for field, value := range message.ProtoReflect().Range {
		copied.Set(field, value)
	}
	copied.SetUnknown(message.ProtoReflect().GetUnknown())
	return copied.Interface().(M)
}

func (c *caller) retry(ctx context.Context, try func(context.Context) error) error {
	if _, limited := ctx.Deadline(); !limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	pause := firstPause
	for attempt := 1; ; attempt++ {
		err := try(ctx)
		if attempt == c.attempts || !worthRetrying(err) || ctx.Err() != nil {
			return err
		}
		select {
		case <-time.After(pause - mathrand.N(pause/2)):
			pause = min(2*pause, longestPause)
		case <-c.open.Done():
			return status.Error(codes.Canceled, "the client is closed")
		case <-ctx.Done():
			code := status.FromContextError(ctx.Err()).Code()
			return status.Errorf(code, "%v, after: %s", ctx.Err(), status.Convert(err).Message())
		}
	}
}

// worthRetrying includes Canceled, which is what a worker answers to a call that arrives just as it stops.
func worthRetrying(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.Aborted || code == codes.Canceled
}
