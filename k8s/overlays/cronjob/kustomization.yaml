# Written by `mmpipe k8s --kustomize`, which overwrites it. Put changes in an overlay of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../base
- cron.yaml
patches:
- path: patch.yaml
  target:
    kind: RayJob
  options:
    allowKindChange: true
replacements:
- source:
    group: ray.io
    fieldPath: metadata.annotations.mmpipe/tick-flag
  targets:
  - select:
      group: ray.io
    fieldPaths:
    - spec.entrypoint
    options:
      delimiter: ' '
      index: 1000000
