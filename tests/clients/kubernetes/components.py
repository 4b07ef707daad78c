"""Renders the manifests with their optional components."""

import shutil

import yaml

from tests.clients.kubernetes.helpers import DEPLOY


def rendered(plane, folder, *components):
    """The manifests, by kind and name, with these components uncommented as a user would."""
    copy = shutil.copytree(DEPLOY, folder / "-".join(components))
    certificates = plane.certificates
    for name, path in (("tls.crt", certificates.server_cert), ("tls.key", certificates.server_key)):
        shutil.copy(path, copy / "components/webhook" / name)
    shutil.copy(certificates.ca, copy / "components/webhook/ca.crt")
    text = (copy / "kustomization.yaml").read_text()
    for name in components:
        assert f"# - components/{name}\n" in text
        text = text.replace(f"# - components/{name}\n", f"- components/{name}\n")
    (copy / "kustomization.yaml").write_text(text)
    found = yaml.safe_load_all(plane.kubectl("kustomize", copy).stdout)
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in found}
