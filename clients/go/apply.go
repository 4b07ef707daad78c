package moorage

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"

	mooragev1 "moorage/v1"
)

type load struct{ bytes, objects int }

var (
	largestAtomic = load{bytes: 16 << 20, objects: 100_000}
	largestBatch  = load{bytes: 4 << 20, objects: 20_000}
)

func (l load) with(manifest *mooragev1.Manifest) load {
	return load{l.bytes + len(manifest.GetText()), l.objects + 1}
}

func (l load) within(limit load) bool { return l.bytes <= limit.bytes && l.objects <= limit.objects }

// Apply tells Moorage that the objects exist. It takes what [Manifests] takes.
//
// Up to 16 MiB and 100,000 objects are one atomic request. More go in order, in requests of 4 MiB, and an error says how
// many were applied. Applying everything again is safe.
func (c *Client) Apply(ctx context.Context, objects ...runtime.Object) (*mooragev1.ApplyResponse, error) {
	manifests, err := Manifests(objects...)
	if err != nil {
		return nil, err
	}
	total, done := &mooragev1.ApplyResponse{}, 0
	for _, batch := range batches(manifests) {
		response, err := c.Cluster.Apply(ctx, &mooragev1.ApplyRequest{Manifests: batch})
		if err != nil && done > 0 {
			return nil, fmt.Errorf("%w (the first %d of %d objects were applied)", err, done, len(manifests))
		}
		if err != nil {
			return nil, err
		}
		total.Revision, total.History = response.Revision, response.History
		total.Written += response.Written
		total.Unchanged += response.Unchanged
		total.Skipped = append(total.Skipped, response.Skipped...)
		done += len(batch)
	}
	return total, nil
}

func batches(manifests []*mooragev1.Manifest) [][]*mooragev1.Manifest {
	var all, batch load
	var cut [][]*mooragev1.Manifest
	start := 0
	for i, manifest := range manifests {
		if i > start && !batch.with(manifest).within(largestBatch) {
			cut, start, batch = append(cut, manifests[start:i]), i, load{}
		}
		all, batch = all.with(manifest), batch.with(manifest)
	}
	if all.within(largestAtomic) {
		return [][]*mooragev1.Manifest{manifests}
	}
	return append(cut, manifests[start:])
}
