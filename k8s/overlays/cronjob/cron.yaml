# Written by `mmpipe k8s --kustomize`, which overwrites it. Put changes in an overlay of your own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mmpipe-tick
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mmpipe-tick
rules:
- apiGroups:
  - ray.io
  resources:
  - rayjobs
  verbs:
  - get
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mmpipe-tick
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mmpipe-tick
subjects:
- kind: ServiceAccount
  name: mmpipe-tick
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: mmpipe
spec:
  schedule: 0 2 * * *
  timeZone: UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      backoffLimit: 3
      ttlSecondsAfterFinished: 604800
      template:
        metadata:
          labels:
            mmpipe/job: mmpipe
        spec:
          restartPolicy: Never
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 2000
            fsGroup: 2000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: tick
            image: registry.example.com/mmpipe:1
            command:
            - python
            - -m
            - pipeline.k8s.tick
            - mmpipe
            env:
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            resources:
              requests:
                cpu: 100m
                memory: 256Mi
              limits:
                memory: 1Gi
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          serviceAccountName: mmpipe-tick
