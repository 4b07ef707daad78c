package moorage_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"moorage"
	mooragev1 "moorage/v1"
)

// setting is something that tests/clients/go/test_go_client.py started or made.
func setting(t *testing.T, name string) string {
	t.Helper()
	value := os.Getenv("MOORAGE_TEST_" + name)
	if value == "" {
		t.Fatal("this test needs workers: run `pytest tests/clients/go` in the checkout")
	}
	return value
}

// must is called as must(f())(t).
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		succeed(t, err)
		return value
	}
}

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func failsWith(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func hasCode(t *testing.T, err error, code codes.Code) {
	t.Helper()
	if status.Code(err) != code {
		t.Fatalf("got %v, want %v", err, code)
	}
}

// dial gives a client of a new cluster.
func dial(t *testing.T, address string, options moorage.Options) *moorage.Client {
	t.Helper()
	options.Cluster = "go-" + strings.ToLower(rand.Text())
	client := must(moorage.Dial(address, options))(t)
	t.Cleanup(func() { client.Close() })
	return client
}

// withNode gives a client of a new cluster whose one node, n1, has room for four pods.
func withNode(t *testing.T, options moorage.Options) *moorage.Client {
	t.Helper()
	client := dial(t, setting(t, "WORKER"), options)
	must(client.Apply(t.Context(), node("n1", 4)))(t)
	return client
}

// intercepting stands between the client's retries and the worker, for one method.
func intercepting(method string, around func(send func(...grpc.CallOption) error) error) moorage.Options {
	intercept := func(
		ctx context.Context, called string, request, reply any,
		conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
	) error {
		send := func(more ...grpc.CallOption) error {
			return invoke(ctx, called, request, reply, conn, append(options, more...)...)
		}
		if !strings.HasSuffix(called, "/"+method) {
			return send()
		}
		return around(send)
	}
	return moorage.Options{DialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(intercept)}}
}

// losingReplies lets the worker do the first calls of a method, and answers them with the code instead.
func losingReplies(method string, code codes.Code, lost int, calls *int) moorage.Options {
	return intercepting(method, func(send func(...grpc.CallOption) error) error {
		*calls++
		if err := send(); err != nil || *calls > lost {
			return err
		}
		return status.Error(code, "the reply was lost")
	})
}

func node(name string, cpus int64) *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Status: corev1.NodeStatus{Allocatable: corev1.ResourceList{
			corev1.ResourceCPU:  *resource.NewQuantity(cpus, resource.DecimalSI),
			corev1.ResourcePods: resource.MustParse("1000"),
		}},
	}
}

// pod takes one CPU, and a claim of each name.
func pod(name string, claims ...string) *corev1.Pod {
	requests := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1")}
	made := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PodSpec{Containers: []corev1.Container{
			{Name: "main", Image: "example.com/app", Resources: corev1.ResourceRequirements{Requests: requests}},
		}},
	}
	for _, claim := range claims {
		made.Spec.ResourceClaims = append(
			made.Spec.ResourceClaims, corev1.PodResourceClaim{Name: claim, ResourceClaimName: &claim},
		)
	}
	return made
}

func gpuClass() *resourcev1.DeviceClass {
	return &resourcev1.DeviceClass{ObjectMeta: metav1.ObjectMeta{Name: "gpu"}}
}

// gpuSlices is one pool on n1.
func gpuSlices(slices, devices int) *resourcev1.ResourceSliceList {
	list := &resourcev1.ResourceSliceList{}
	for i := range slices {
		spec := resourcev1.ResourceSliceSpec{
			Driver:   "gpu.example.com",
			NodeName: new("n1"),
			Pool:     resourcev1.ResourcePool{Name: "n1", ResourceSliceCount: int64(slices)},
		}
		for j := range devices {
			spec.Devices = append(spec.Devices, resourcev1.Device{Name: fmt.Sprint("gpu-", i*devices+j)})
		}
		name := metav1.ObjectMeta{Name: fmt.Sprint("slice-", i)}
		list.Items = append(list.Items, resourcev1.ResourceSlice{ObjectMeta: name, Spec: spec})
	}
	return list
}

func gpuClaim(name string) *resourcev1.ResourceClaim {
	request := resourcev1.DeviceRequest{Name: "gpu", Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: "gpu"}}
	return &resourcev1.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       resourcev1.ResourceClaimSpec{Devices: resourcev1.DeviceClaim{Requests: []resourcev1.DeviceRequest{request}}},
	}
}

func asking(t *testing.T, objects ...runtime.Object) *mooragev1.ReserveRequest {
	t.Helper()
	return &mooragev1.ReserveRequest{Demand: must(moorage.NewDemand(objects...))(t)}
}

// holds reads "a:LEASED b:CONFIRMED".
func holds(t *testing.T, client *moorage.Client) string {
	t.Helper()
	var all []string
	for _, hold := range must(client.Snapshot(t.Context(), nil))(t).Holds {
		all = append(all, hold.Pod.Name+":"+strings.TrimPrefix(hold.Phase.String(), "HOLD_PHASE_"))
	}
	return strings.Join(all, " ")
}
