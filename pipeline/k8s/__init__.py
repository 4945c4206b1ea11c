"""KubeRay manifests for a job. `mmpipe k8s` prints them, and writes the Kustomize tree in k8s/."""
