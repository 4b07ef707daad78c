"""The messages and stubs of the moorage.v1 API, generated from the protos."""
