# Written by `mmpipe k8s --kustomize`, which overwrites it. Put changes in an overlay of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- rayjob.yaml
