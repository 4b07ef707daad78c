# `go generate` runs this. The plugins' versions are pinned in go.mod.
version: v2
inputs:
  - directory: ../../protos
clean: true
managed:
  enabled: true
  override:
    - file_option: go_package
      value: moorage/v1;mooragev1
  # Other languages' options would only bloat the embedded descriptors.
  disable:
    - file_option: csharp_namespace
    - file_option: java_multiple_files
    - file_option: java_outer_classname
    - file_option: java_package
    - file_option: objc_class_prefix
    - file_option: php_metadata_namespace
    - file_option: php_namespace
    - file_option: ruby_package
plugins:
  - local: [go, tool, protoc-gen-go]
    out: v1
    opt: module=moorage/v1
  - local: [go, tool, protoc-gen-go-grpc]
    out: v1
    opt: module=moorage/v1
