# Written by `mmpipe k8s --kustomize`, which overwrites it. Put changes in an overlay of your own.
- op: add
  path: /metadata/annotations/mmpipe~1tick-flag
  value: --skip-if-busy
- op: add
  path: /spec/suspend
  value: true
