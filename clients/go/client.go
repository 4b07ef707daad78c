// Package moorage is the Go client of Moorage, which places Kubernetes pods and allocates their devices.
//
// Requests and responses are the generated messages of moorage/v1. Errors from a worker are gRPC statuses: read them
// with status.Code. "It does not fit" is an answer, never an error.
package moorage

//go:generate buf generate

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	mooragev1 "moorage/v1"
)

// Client talks to the workers of one Moorage. Goroutines may share it.
//
// Its stubs reach every RPC. They too fill in an empty cluster name, give Reserve a request id, and retry unary calls.
// No call changes the request that it is given.
type Client struct {
	Placement mooragev1.PlacementServiceClient
	Cluster   mooragev1.ClusterServiceClient
	Planning  mooragev1.PlanningServiceClient
	Queues    mooragev1.QueueServiceClient

	conn   *grpc.ClientConn
	caller *caller
}

// On the wire no pods means all of them, which a caller whose filter matched nothing does not mean.
var errNoPods = errors.New("moorage: no pods are named; name some, or use the method for the whole reservation")

// Close ends the connections, and the calls in progress.
func (c *Client) Close() error {
	c.caller.close()
	return c.conn.Close()
}

// Allocate says where the pods would go, and changes nothing.
func (c *Client) Allocate(ctx context.Context, request *mooragev1.AllocateRequest) (*mooragev1.AllocateResponse, error) {
	return c.Placement.Allocate(ctx, request)
}

// Reserve places the pods and holds what they need, under a lease. A request without an id is sent with a random one,
// so a retry never holds twice. An error is a [*ReserveError].
func (c *Client) Reserve(ctx context.Context, request *mooragev1.ReserveRequest) (*mooragev1.ReserveResponse, error) {
	return c.Placement.Reserve(ctx, request)
}

// Confirm says that all the reservation's pods are bound. Their holds no longer expire.
func (c *Client) Confirm(ctx context.Context, reservationID string) (*mooragev1.ConfirmResponse, error) {
	return c.Placement.Confirm(ctx, &mooragev1.ConfirmRequest{ReservationId: reservationID})
}

// ConfirmPods confirms only these pods. Naming none is an error.
func (c *Client) ConfirmPods(
	ctx context.Context, reservationID string, pods ...*mooragev1.ObjectRef,
) (*mooragev1.ConfirmResponse, error) {
	if len(pods) == 0 {
		return nil, errNoPods
	}
	return c.Placement.Confirm(ctx, &mooragev1.ConfirmRequest{ReservationId: reservationID, Pods: pods})
}

// Release ends all the reservation's holds.
func (c *Client) Release(ctx context.Context, reservationID string) (*mooragev1.ReleaseResponse, error) {
	return c.Placement.Release(ctx, &mooragev1.ReleaseRequest{ReservationId: reservationID})
}

// ReleasePods ends the holds of only these pods. Naming none is an error.
func (c *Client) ReleasePods(
	ctx context.Context, reservationID string, pods ...*mooragev1.ObjectRef,
) (*mooragev1.ReleaseResponse, error) {
	if len(pods) == 0 {
		return nil, errNoPods
	}
	return c.Placement.Release(ctx, &mooragev1.ReleaseRequest{ReservationId: reservationID, Pods: pods})
}

// Renew makes the lease last for at least ttl from now.
func (c *Client) Renew(ctx context.Context, reservationID string, ttl time.Duration) (*mooragev1.RenewResponse, error) {
	return c.Placement.Renew(ctx, &mooragev1.RenewRequest{ReservationId: reservationID, Ttl: durationpb.New(ttl)})
}

// Snapshot gives the cluster as of one revision, in one message that lists each pool once. A nil request has no filters.
func (c *Client) Snapshot(ctx context.Context, request *mooragev1.SnapshotRequest) (*mooragev1.SnapshotResponse, error) {
	if request == nil {
		request = &mooragev1.SnapshotRequest{}
	}
	var whole *mooragev1.SnapshotResponse
	err := c.caller.retry(ctx, func(ctx context.Context) error {
		stream, err := c.Cluster.Snapshot(ctx, request)
		if err != nil {
			return err
		}
		whole, err = merged(stream)
		return err
	})
	return whole, err
}

func merged(stream grpc.ServerStreamingClient[mooragev1.SnapshotResponse]) (*mooragev1.SnapshotResponse, error) {
	whole := &mooragev1.SnapshotResponse{}
	for {
		part, err := stream.Recv()
		if err == io.EOF {
			whole.Pools = joined(whole.Pools)
			return whole, nil
		}
		if err != nil {
			return nil, err
		}
		proto.Merge(whole, part)
	}
}

// joined puts back together the pools that came a thousand devices at a time.
func joined(pieces []*mooragev1.PoolState) []*mooragev1.PoolState {
	var pools []*mooragev1.PoolState
	var last *mooragev1.PoolState
	for _, piece := range pieces {
		if last != nil && last.Driver == piece.Driver && last.Name == piece.Name {
			last.Devices = append(last.Devices, piece.Devices...)
			continue
		}
		pools, last = append(pools, piece), piece
	}
	return pools
}
