package moorage

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	mooragev1 "moorage/v1"
)

// The folders of k8s.io/api whose group is not the folder's name with ".k8s.io".
var irregularGroups = map[string]string{
	"apiserverinternal": "internal.apiserver.k8s.io",
	"apps":              "apps",
	"autoscaling":       "autoscaling",
	"batch":             "batch",
	"core":              "",
	"extensions":        "extensions",
	"flowcontrol":       "flowcontrol.apiserver.k8s.io",
	"policy":            "policy",
	"rbac":              "rbac.authorization.k8s.io",
}

// Manifests gives one manifest for each object, and for each item of a list. It supplies the apiVersion and kind that
// client-go leaves empty, for any type of k8s.io/api. It never changes an object, so an informer's are safe to pass.
func Manifests(objects ...runtime.Object) ([]*mooragev1.Manifest, error) {
	manifests := make([]*mooragev1.Manifest, 0, len(objects))
	for i, object := range objects {
		var err error
		if manifests, err = appendManifests(manifests, object); err != nil {
			return nil, fmt.Errorf("moorage: objects[%d]: %w", i, err)
		}
	}
	return manifests, nil
}

// NewDemand makes the question of an Allocate or Reserve: pods or workloads, with any claims, templates and PodGroups
// that the cluster does not hold yet. Set its other fields as needed.
func NewDemand(objects ...runtime.Object) (*mooragev1.Demand, error) {
	manifests, err := Manifests(objects...)
	if err != nil {
		return nil, err
	}
	return &mooragev1.Demand{Manifests: manifests, AllocationAsJson: true}, nil
}

// PodRef names a pod, for ConfirmPods, ReleasePods, Delete or a list of victims.
func PodRef(pod metav1.Object) *mooragev1.ObjectRef {
	return &mooragev1.ObjectRef{Kind: "Pod", Namespace: pod.GetNamespace(), Name: pod.GetName(), Uid: string(pod.GetUID())}
}

// Allocation gives the value for a claim's status.allocation. A field that this build's k8s.io/api does not know is an
// error, since an allocation without it could promise something else than what is held.
func Allocation(claim *mooragev1.ClaimAllocation) (*resourcev1.AllocationResult, error) {
	text := claim.GetAllocationJson()
	if text == "" && claim.GetAllocation() == nil {
		return nil, fmt.Errorf("moorage: claim %q has no allocation", claim.GetName())
	}
	if text == "" {
		// Unlike protojson, this writes whole numbers without an exponent, as integer fields need.
		encoded, err := json.Marshal(claim.GetAllocation().AsMap())
		if err != nil {
			return nil, fmt.Errorf("moorage: the allocation of claim %q: %w", claim.GetName(), err)
		}
		text = string(encoded)
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	result := &resourcev1.AllocationResult{}
	if err := decoder.Decode(result); err != nil {
		return nil, fmt.Errorf("moorage: the allocation of claim %q: %w; try a newer k8s.io/api", claim.GetName(), err)
	}
	return result, nil
}

func appendManifests(manifests []*mooragev1.Manifest, object runtime.Object) ([]*mooragev1.Manifest, error) {
	if value := reflect.ValueOf(object); !value.IsValid() || value.Kind() == reflect.Pointer && value.IsNil() {
		return nil, fmt.Errorf("is a nil %T; leave it out", object)
	}
	if meta.IsListType(object) {
		err := eachItem(object, func(item runtime.Object) (err error) {
			manifests, err = appendManifests(manifests, item)
			return err
		})
		return manifests, err
	}
	object, err := withTypeMeta(object)
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(object)
	if err != nil {
		return nil, err
	}
	return append(manifests, &mooragev1.Manifest{Form: &mooragev1.Manifest_Text{Text: string(text)}}), nil
}

// eachItem covers what each of apimachinery's two ways misses: an Unstructured that is a list, and a List's raw items.
func eachItem(list runtime.Object, visit func(runtime.Object) error) error {
	if loose, ok := list.(runtime.Unstructured); ok {
		return loose.EachListItem(visit)
	}
	items, err := meta.ExtractList(list)
	if err != nil {
		return err
	}
	for _, item := range items {
		if err := visit(item); err != nil {
			return err
		}
	}
	return nil
}

// withTypeMeta reads the kind from the Go type. A scheme would do so too, but only by importing every API group.
func withTypeMeta(object runtime.Object) (runtime.Object, error) {
	// A List's raw items carry their kind in their text.
	if _, raw := object.(*runtime.Unknown); raw {
		return object, nil
	}
	if kind := object.GetObjectKind().GroupVersionKind(); kind.Kind != "" && kind.Version != "" {
		return object, nil
	}
	value := reflect.Indirect(reflect.ValueOf(object))
	path, builtIn := strings.CutPrefix(value.Type().PkgPath(), "k8s.io/api/")
	if !builtIn {
		return nil, fmt.Errorf("a %T is not a type of k8s.io/api; set its apiVersion and kind", object)
	}
	folder, version, _ := strings.Cut(path, "/")
	group, irregular := irregularGroups[folder]
	if !irregular {
		group = folder + ".k8s.io"
	}
	copied := reflect.New(value.Type())
	copied.Elem().Set(value)
	object = copied.Interface().(runtime.Object)
	object.GetObjectKind().SetGroupVersionKind(
		schema.GroupVersionKind{Group: group, Version: version, Kind: value.Type().Name()},
	)
	return object, nil
}
