# Written by `mmpipe k8s --kustomize`, which overwrites it. Put changes in an overlay of your own.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mmpipe
spec:
  entrypoint: >-
    mmpipe run --set 'input={"uri": "s3://my-bucket/photos/*.parquet"}' --set 'output={"uri": "s3://my-bucket/labels/qwen3_5/"}'
    --set 'model={"name": "Qwen/Qwen3.5-35B-A3B", "max_pixels": 1048576, "chat_template_kwargs": {"enable_thinking":
    false}}' --set 'encoder={"replicas": 2}' --set 'engine={"backend": "vllm", "replicas": 3, "tensor_parallel":
    2}' --set 'tasks={"caption": {"prompt": "Describe the photo in one sentence.", "max_tokens": 64}, "indoors":
    {"prompt": "Was this photo taken indoors? Answer yes or no.", "choices": ["yes", "no"]}}'
  backoffLimit: 2
  activeDeadlineSeconds: 86400
  preRunningDeadlineSeconds: 3600
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 30
  submitterPodTemplate:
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
      - name: ray-job-submitter
        image: registry.example.com/mmpipe:1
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
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      args:
      - python -c 'import urllib3.util.ssl_ as tls; tls.VERIFY_X509_STRICT = 0; from ray.scripts.scripts import
        main; main()' ${KUBERAY_GEN_AUTOSCALER_START_CMD#ray}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
    headGroupSpec:
      labels:
        mmpipe/role: head
      rayStartParams:
        num-cpus: '0'
        num-gpus: '0'
      template:
        metadata:
          labels:
            mmpipe/job: mmpipe
          annotations:
            prometheus.io/scrape: 'true'
            prometheus.io/port: '8080'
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
          - name: ray-head
            image: registry.example.com/mmpipe:1
            env:
            - name: XDG_CACHE_HOME
              value: /cache
            - name: HF_HOME
              value: /cache/huggingface
            - name: MMPIPE_GPU_NODES
              value: 3x2,2x1
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: '60'
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
            envFrom:
            - secretRef:
                name: mmpipe-credentials
                optional: true
            resources:
              requests:
                cpu: '2'
                memory: 8Gi
                ephemeral-storage: 1Gi
              limits:
                cpu: '2'
                memory: 8Gi
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: model-cache
              mountPath: /cache
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 4Gi
          - name: model-cache
            emptyDir: {}
          automountServiceAccountToken: true
    workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        num-gpus: '0'
      template:
        metadata:
          labels:
            mmpipe/job: mmpipe
          annotations:
            prometheus.io/scrape: 'true'
            prometheus.io/port: '8080'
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
          - name: ray-worker
            image: registry.example.com/mmpipe:1
            env:
            - name: XDG_CACHE_HOME
              value: /cache
            - name: HF_HOME
              value: /cache/huggingface
            - name: RAY_idle_worker_killing_time_threshold_ms
              value: '30000'
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
            envFrom:
            - secretRef:
                name: mmpipe-credentials
                optional: true
            resources:
              requests:
                cpu: '8'
                memory: 24Gi
                ephemeral-storage: 1Gi
              limits:
                cpu: '8'
                memory: 24Gi
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: model-cache
              mountPath: /cache
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 12Gi
          - name: model-cache
            emptyDir: {}
    - groupName: engine
      replicas: 0
      minReplicas: 0
      maxReplicas: 3
      labels:
        mmpipe/role: engine
      rayStartParams:
        num-cpus: '0'
      template:
        metadata:
          labels:
            mmpipe/job: mmpipe
          annotations:
            prometheus.io/scrape: 'true'
            prometheus.io/port: '8080'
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
          - name: ray-worker
            image: registry.example.com/mmpipe:1
            env:
            - name: XDG_CACHE_HOME
              value: /cache
            - name: HF_HOME
              value: /cache/huggingface
            envFrom:
            - secretRef:
                name: mmpipe-credentials
                optional: true
            resources:
              requests:
                cpu: '12'
                memory: 80Gi
                nvidia.com/gpu: '2'
                ephemeral-storage: 40Gi
              limits:
                cpu: '12'
                memory: 80Gi
                nvidia.com/gpu: '2'
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: model-cache
              mountPath: /cache
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 40Gi
          - name: model-cache
            emptyDir: {}
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
    - groupName: encoder
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      labels:
        mmpipe/role: encoder
      rayStartParams:
        num-cpus: '0'
      template:
        metadata:
          labels:
            mmpipe/job: mmpipe
          annotations:
            prometheus.io/scrape: 'true'
            prometheus.io/port: '8080'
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
          - name: ray-worker
            image: registry.example.com/mmpipe:1
            env:
            - name: XDG_CACHE_HOME
              value: /cache
            - name: HF_HOME
              value: /cache/huggingface
            envFrom:
            - secretRef:
                name: mmpipe-credentials
                optional: true
            resources:
              requests:
                cpu: '6'
                memory: 24Gi
                nvidia.com/gpu: '1'
                ephemeral-storage: 10Gi
              limits:
                cpu: '6'
                memory: 24Gi
                nvidia.com/gpu: '1'
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: model-cache
              mountPath: /cache
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 12Gi
          - name: model-cache
            emptyDir: {}
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
