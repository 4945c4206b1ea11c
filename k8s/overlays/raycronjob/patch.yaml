# Written by `mmpipe k8s --kustomize`, which overwrites it. Put changes in an overlay of your own.
- op: add
  path: /metadata/annotations/mmpipe~1tick-flag
  value: --skip-if-busy
- op: remove
  path: /spec/shutdownAfterJobFinishes
- op: remove
  path: /spec/ttlSecondsAfterFinished
- op: add
  path: /spec/deletionStrategy
  value:
    deletionRules:
    - policy: DeleteCluster
      condition:
        jobStatus: SUCCEEDED
        ttlSeconds: 30
    - policy: DeleteSelf
      condition:
        jobStatus: SUCCEEDED
        ttlSeconds: 86400
    - policy: DeleteCluster
      condition:
        jobDeploymentStatus: Failed
        ttlSeconds: 30
    - policy: DeleteSelf
      condition:
        jobDeploymentStatus: Failed
        ttlSeconds: 604800
- op: move
  from: /spec
  path: /jobTemplate
- op: add
  path: /spec
  value:
    schedule: 0 2 * * *
    timeZone: UTC
- op: move
  from: /jobTemplate
  path: /spec/jobTemplate
- op: replace
  path: /kind
  value: RayCronJob
