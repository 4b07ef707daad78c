// Example tells Moorage of a node with two GPUs, then places pods that want one each until they are gone.
//
//	moorage serve &
//	go run ./example
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"moorage"
	mooragev1 "moorage/v1"
)

func main() {
	address := flag.String("address", "127.0.0.1:50051", "the workers, with commas")
	flag.Parse()
	if err := run(context.Background(), *address); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, address string) error {
	client, err := moorage.Dial(address, moorage.Options{Cluster: "go-example"})
	if err != nil {
		return err
	}
	defer client.Close()

	if _, err := client.Apply(ctx, cluster()...); err != nil {
		return err
	}
	for _, name := range []string{"first", "second", "third"} {
		if err := schedule(ctx, client, gpuPod(name)); err != nil {
			return err
		}
	}
	return nil
}

func schedule(ctx context.Context, client *moorage.Client, pod *corev1.Pod) error {
	demand, err := moorage.NewDemand(pod)
	if err != nil {
		return err
	}
	lease, err := client.Lease(ctx, &mooragev1.ReserveRequest{Demand: demand, Ttl: durationpb.New(30 * time.Second)})
	if err != nil {
		return err
	}
	defer lease.Close()

	decision := lease.Response.Decisions[0]
	if decision.Outcome != mooragev1.Outcome_OUTCOME_PLACED {
		fmt.Printf("%s: %v: %s\n", pod.Name, decision.Outcome, decision.Message)
		return nil
	}
	for _, claim := range decision.Claims {
		allocation, err := moorage.Allocation(claim)
		if err != nil {
			return err
		}
		// A scheduler writes this to the claim's status, and then binds the pod, both under lease.Context().
		fmt.Printf("%s: %s on %s\n", pod.Name, allocation.Devices.Results[0].Device, decision.Node)
	}
	return lease.Confirm(ctx)
}

func cluster() []runtime.Object {
	room := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("16"), corev1.ResourcePods: resource.MustParse("110")}
	return []runtime.Object{
		&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}, Status: corev1.NodeStatus{Allocatable: room}},
		&resourcev1.DeviceClass{ObjectMeta: metav1.ObjectMeta{Name: "gpu.example.com"}},
		&resourcev1.ResourceSlice{
			ObjectMeta: metav1.ObjectMeta{Name: "node-1-gpus"},
			Spec: resourcev1.ResourceSliceSpec{
				Driver:   "gpu.example.com",
				NodeName: new("node-1"),
				Pool:     resourcev1.ResourcePool{Name: "node-1", ResourceSliceCount: 1},
				Devices:  []resourcev1.Device{{Name: "gpu-0"}, {Name: "gpu-1"}},
			},
		},
		&resourcev1.ResourceClaimTemplate{
			ObjectMeta: metav1.ObjectMeta{Name: "one-gpu"},
			Spec: resourcev1.ResourceClaimTemplateSpec{Spec: resourcev1.ResourceClaimSpec{
				Devices: resourcev1.DeviceClaim{Requests: []resourcev1.DeviceRequest{
					{Name: "gpu", Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: "gpu.example.com"}},
				}},
			}},
		},
	}
}

func gpuPod(name string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PodSpec{
			Containers:     []corev1.Container{{Name: "main", Image: "example.com/trainer:1.0"}},
			ResourceClaims: []corev1.PodResourceClaim{{Name: "gpu", ResourceClaimTemplateName: new("one-gpu")}},
		},
	}
}
