package moorage_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"moorage"
	mooragev1 "moorage/v1"
)

func TestManifestsSayTheirKind(t *testing.T) {
	custom := unstructured.Unstructured{Object: map[string]any{"apiVersion": "example.com/v2", "kind": "Thing"}}
	raw := runtime.RawExtension{Raw: []byte(`{"apiVersion": "v1", "kind": "Node"}`)}
	for name, test := range map[string]struct {
		object runtime.Object
		want   string
	}{
		"the core group":       {pod("a"), "v1 Pod"},
		"a group under k8s.io": {gpuClass(), "resource.k8s.io/v1 DeviceClass"},
		"a short group":        {&appsv1.Deployment{}, "apps/v1 Deployment"},
		"only a kind":          {&corev1.Pod{TypeMeta: metav1.TypeMeta{Kind: "Pod"}}, "v1 Pod"},
		"a typed list":         {&corev1.NodeList{Items: make([]corev1.Node, 2)}, "v1 Node,v1 Node"},
		"an empty list":        {&corev1.NodeList{}, ""},
		"a list of raw items":  {&corev1.List{Items: []runtime.RawExtension{raw}}, "v1 Node"},
		"unstructured":         {&custom, "example.com/v2 Thing"},
		"an unstructured list": {&unstructured.UnstructuredList{Items: []unstructured.Unstructured{custom}}, "example.com/v2 Thing"},
	} {
		t.Run(name, func(t *testing.T) {
			var kinds []string
			for _, manifest := range must(moorage.Manifests(test.object))(t) {
				var kind metav1.TypeMeta
				succeed(t, json.Unmarshal([]byte(manifest.GetText()), &kind))
				kinds = append(kinds, kind.APIVersion+" "+kind.Kind)
			}
			equal(t, strings.Join(kinds, ","), test.want)
		})
	}
}

func TestManifestsLeaveObjectsUnchanged(t *testing.T) {
	single, list := pod("a"), gpuSlices(1, 1)
	must(moorage.Manifests(single, list))(t)
	equal(t, single.TypeMeta, metav1.TypeMeta{})
	equal(t, list.Items[0].TypeMeta, metav1.TypeMeta{})
}

func TestManifestsNameTheObjectAtFault(t *testing.T) {
	for want, object := range map[string]runtime.Object{
		"objects[1]: is a nil <nil>":               nil,
		"objects[1]: is a nil *v1.Pod":             (*corev1.Pod)(nil),
		"objects[1]: a *unstructured.Unstructured": &unstructured.Unstructured{},
	} {
		_, err := moorage.Manifests(pod("a"), object)
		failsWith(t, err, want)
	}
}

func TestAllocationComesBackAsKubernetesTypeInEitherForm(t *testing.T) {
	client := withNode(t, moorage.Options{})
	must(client.Apply(t.Context(), gpuClass(), gpuSlices(1, 2)))(t)
	for _, asJSON := range []bool{true, false} {
		demand := asking(t, pod("a", "c"), gpuClaim("c")).Demand
		demand.AllocationAsJson = asJSON
		decision := must(client.Allocate(t.Context(), &mooragev1.AllocateRequest{Demand: demand}))(t).Decisions[0]
		allocation := must(moorage.Allocation(decision.Claims[0]))(t)
		result := allocation.Devices.Results[0]
		equal(t, [4]string{result.Request, result.Driver, result.Pool, result.Device}, [4]string{"gpu", "gpu.example.com", "n1", "gpu-0"})
		equal(t, allocation.NodeSelector.NodeSelectorTerms[0].MatchFields[0].Values[0], "n1")
	}
}

func TestLargeIntegersSurviveTheRoundTrip(t *testing.T) {
	client := withNode(t, moorage.Options{})
	claim := gpuClaim("c")
	opaque := &resourcev1.OpaqueDeviceConfiguration{
		Driver: "gpu.example.com", Parameters: runtime.RawExtension{Raw: []byte(`{"seed":9007199254740993}`)},
	}
	claim.Spec.Devices.Config = []resourcev1.DeviceClaimConfiguration{
		{DeviceConfiguration: resourcev1.DeviceConfiguration{Opaque: opaque}},
	}
	must(client.Apply(t.Context(), gpuClass(), gpuSlices(1, 1), claim))(t)
	decision := must(client.Reserve(t.Context(), asking(t, pod("a", "c"))))(t).Decisions[0]
	config := must(moorage.Allocation(decision.Claims[0]))(t).Devices.Config[0]
	equal(t, string(config.Opaque.Parameters.Raw), `{"seed":9007199254740993}`)
}

func TestAllocationNeverDropsAField(t *testing.T) {
	_, err := moorage.Allocation(&mooragev1.ClaimAllocation{Name: "c", AllocationJson: `{"devices": {"novel": 1}}`})
	failsWith(t, err, `unknown field "novel"`)
	_, err = moorage.Allocation(&mooragev1.ClaimAllocation{Name: "c"})
	failsWith(t, err, `claim "c" has no allocation`)
}

func TestAWorkloadStandsForItsPods(t *testing.T) {
	deployment := &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec:       appsv1.DeploymentSpec{Replicas: new(int32(3)), Template: corev1.PodTemplateSpec{Spec: pod("").Spec}},
	}
	client := withNode(t, moorage.Options{})
	must(client.Reserve(t.Context(), asking(t, deployment)))(t)
	equal(t, strings.Count(holds(t, client), "LEASED"), 3)
}

// paddedNodes are 200 kB each, so that 20 fit in one request of a split load.
func paddedNodes(count int) *corev1.NodeList {
	list := &corev1.NodeList{}
	for i := range count {
		padded := node(fmt.Sprint("n", i), 1)
		padded.Annotations = map[string]string{"padding": strings.Repeat("x", 200_000)}
		list.Items = append(list.Items, *padded)
	}
	return list
}

func TestApplySplitsOnlyALargeLoad(t *testing.T) {
	for nodes, want := range map[int]int{0: 1, 30: 1, 90: 5} {
		requests := 0
		client := dial(t, setting(t, "WORKER"), intercepting("Apply", func(send func(...grpc.CallOption) error) error {
			requests++
			return send()
		}))
		response := must(client.Apply(t.Context(), paddedNodes(nodes)))(t)
		snapshot := must(client.Snapshot(t.Context(), nil))(t)
		equal(t, requests, want)
		equal(t, int(response.Written), nodes)
		equal(t, len(snapshot.Nodes), nodes)
		equal(t, response.Revision, snapshot.Revision)
	}
}

func TestASplitApplySaysHowFarItGot(t *testing.T) {
	nodes := paddedNodes(90)
	nodes.Items[25].Name = ""
	client := dial(t, setting(t, "WORKER"), moorage.Options{})
	_, err := client.Apply(t.Context(), nodes)
	hasCode(t, err, codes.InvalidArgument)
	failsWith(t, err, "the first 20 of 90 objects were applied")
	equal(t, len(must(client.Snapshot(t.Context(), nil))(t).Nodes), 20)
}
